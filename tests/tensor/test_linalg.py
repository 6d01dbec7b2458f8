"""Norms, factorisations and least squares give NumPy's results on any layout."""

import tracemalloc

import numpy as np
import pytest
from differential import assert_like_numpy, lines
from random_tensors import assert_matches, sampled, spread

import hpcparallel as hp
from hpcparallel.tensor.primitives import operands, stacks, tsqr

pytestmark = pytest.mark.mpi


def matrices(rng):
    """Return well-conditioned matrices, with singular values that are well apart.

    r, R   a matrix, often tall or wide     x, X   a stack of them      y, Y   right-hand sides for r
    q, Q   a square matrix or stack         h      a positive one       z, Z   right-hand sides for q
    """
    draw, dtype = (
        np.random.default_rng(rng.getrandbits(32)),
        np.dtype(rng.choice(["f4", "f8", "f8", "c8", "c16"])),
    )

    def normal(*shape):
        return draw.normal(size=shape) + (1j * draw.normal(size=shape) if dtype.kind == "c" else 0)

    def conditioned(*shape):
        u, s, vh = np.linalg.svd(normal(*shape), full_matrices=False)
        return u * np.linspace(3, 1, s.shape[-1]) @ vh

    n, stack = rng.choice([0, 1, 2, 3, 3, 4, 4, 5]), rng.choice([(1,), (2,), (5,), (3, 2), (0,)])
    shape, some = (rng.choice([4, 9, 11, 23, 90]), n)[:: rng.choice([1, 1, -1])], rng.choice([(), stack])
    square = conditioned(*some, n, n)
    made = {
        "r": conditioned(*shape),
        "x": conditioned(*stack, *shape),
        "q": square,
        "h": square @ square.conj().mT,
    }
    made["y"] = normal(shape[0], *rng.choice([(), (1,), (3,)]))
    made["z"] = normal(*rng.choice([(n,), (n, 1), (n, 17), (*some, n, 2), (4, *[1] * len(some), n, 9)]))
    return {key: value.astype(dtype) for name, value in made.items() for key in (name, name.upper())}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Give small matrices several levels of blocks within a rank."""
    monkeypatch.setattr(tsqr, "_BLOCK_ELEMENTS", 0)
    monkeypatch.setattr(tsqr, "_LEAST_ASPECT", 2)


@lines("""
    np.linalg.vector_norm(a, axis=axes, keepdims=pick(True, False), ord=pick(0, 1, 2, 3, np.inf, -np.inf))
    np.linalg.matrix_norm(pick(r, x), keepdims=pick(True, False), ord=pick("fro", "nuc", 1, 2, -2))
    np.linalg.norm(x, pick(2, -2, "nuc"), pick((0, -1), (-1, -2)), pick(True, False)), np.linalg.norm(m, 2)
    np.linalg.qr(r), np.linalg.qr(r, pick("r", "complete", "raw"))
    np.linalg.qr(x, pick("reduced", "r")), np.linalg.qr(q)
    np.linalg.svd(r, False), np.linalg.svd(r).S, np.linalg.svdvals(m)
    u, s, vh = np.linalg.svd(x, False); u * s[..., None, :] @ vh
    np.linalg.svd(h, compute_uv=False, hermitian=True)
    np.linalg.lstsq(r, Y), np.linalg.lstsq(R, y, pick(0.6, -1))
    np.linalg.lstsq(np.hstack([r, r]), Y)
    np.linalg.pinv(r), np.linalg.pinv(x, rtol=pick(None, 0.6)), np.linalg.pinv(h, hermitian=True)
    np.linalg.matrix_rank(m), np.linalg.matrix_rank(x, pick(None, 1.9)), np.linalg.matrix_rank(v)
    np.linalg.matrix_rank(r, rtol=0.6)
    np.linalg.cond(pick(r, x), pick(None, -2)), np.linalg.cond(q, pick(1, "fro")), np.linalg.cond(r * 0)
    t = np.linspace(-1, 1, len(y)); np.polyfit(t, y, 2, full=pick(True, False), w=pick(None, t + 2))
    np.polyfit(np.linspace(-1, 1, len(y)), y.astype("c16"), 1, cov=pick(True, "unscaled"))
    np.linalg.cholesky(h, upper=pick(True, False)), np.linalg.inv(q), np.linalg.matrix_power(q, pick(-1, -2))
    np.linalg.det(q), np.linalg.slogdet(q), np.linalg.eigh(h, pick("L", "U")), np.linalg.eigvalsh(h)
    np.linalg.eig(pick(q, h)), np.linalg.eigvals(pick(q, h))
    np.linalg.solve(q, Z), np.linalg.solve(Q, z)
    u = np.kron(q[(0,) * (q.ndim - 2)], np.eye(2, dtype="f4")); np.linalg.tensorinv(u.reshape(2, -1, len(u)))
    u = q[(0,) * (q.ndim - 2)][:, None]; np.linalg.tensorsolve(u, u[:, 0, 0], pick(None, (1,)))
    pick(np.linalg.inv, np.linalg.det, np.linalg.qr)(pick(v, np.diag(abs(i) + 1)))
""")
def test_like_numpy(line, world, monkeypatch):
    assert_like_numpy(line, world, monkeypatch, extra=matrices)


def test_ill_conditioned_and_rank_deficient_input(world, monkeypatch):
    monkeypatch.setattr(operands, "SMALL_BYTES", 0)
    for rng in sampled(12):
        draw = np.random.default_rng(rng.getrandbits(32))
        u, _, vh = np.linalg.svd(draw.normal(size=(rng.choice([16, 21, 150]), 8)), full_matrices=False)
        whole = u * np.logspace(0, rng.choice([-12, -30]), 8) @ vh
        whole[:, rng.randrange(8)] *= rng.choice([0, 1])
        q, r = (each.gather() for each in np.linalg.qr(spread(rng, whole, world)))
        assert abs(q.T @ q - np.eye(8)).max() < 1e-14
        assert abs(q @ r - whole).max() < 1e-14
        assert not np.tril(r, -1).any()


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("flaw", [None, "condition", "scale", "outliers", "zeros", "repeat"])
def test_r_alone_is_as_accurate_as_lapacks(world, monkeypatch, dtype, flaw):
    monkeypatch.setattr(tsqr, "_LEAST_ASPECT", 16)
    monkeypatch.setattr(tsqr, "_MOST_IN_A_SLAB", 20)
    draw, found, by_cholesky = np.random.default_rng(0), [], tsqr.r_by_cholesky
    monkeypatch.setattr(tsqr, "r_by_cholesky", lambda *given: found.append(by_cholesky(*given)) or found[-1])
    whole = draw.normal(size=(3001 * world.size, 6 * np.dtype(dtype).itemsize // 8)).view(dtype)
    if flaw == "condition":
        whole = whole * np.logspace(0, -13, 6) @ np.linalg.qr(whole[:6]).Q
    elif flaw == "scale":
        whole *= np.logspace(200, -200, 6)
    elif flaw == "outliers":  # Samples miss them.
        whole[103::701] *= 1e7
    elif flaw:
        whole[:, 3] = whole[:, 1] * (flaw == "repeat")
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    r, expected = np.linalg.qr(t, "r").gather(), np.linalg.qr(whole, "r")
    if flaw != "repeat":
        assert any(each is None for each in found) == (flaw in ("outliers", "zeros"))
    if flaw in (None, "scale"):
        assert (abs(r - expected) <= 1e-14 * abs(expected).max(0)).all()
    values, reference = np.linalg.svdvals(r), np.linalg.svdvals(whole)
    assert abs(values - reference).max() < 3e-15 * reference[0]
    assert not np.tril(r, -1).any()


def test_small_factors_are_replicated_bit_for_bit(world):
    whole = np.random.default_rng(0).normal(size=(900, 12))
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    (q, r), (u, s, vh) = np.linalg.qr(t), np.linalg.svd(t, full_matrices=False)
    assert q.local.shape == u.local.shape == t.local.shape
    for factor in (r, s, vh, np.linalg.lstsq(t, t[:, 0])[0], np.linalg.inv(t[:12])):
        assert factor.local.shape == factor.shape
        assert (world.allgather(factor.local[None]) == factor.local).all()


def test_qr_holds_a_few_shards(world, monkeypatch):
    monkeypatch.undo()
    t = hp.random.default_rng(0).random((8192 * world.size, 32), layout=hp.Layout(world.mesh("x"), "x"))
    np.linalg.qr(t)  # so that imports and plans aren't counted
    for mode, shards in (("reduced", 3), ("r", 1)):
        tracemalloc.start()
        np.linalg.qr(t, mode)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < shards * t.local.nbytes


def test_many_right_hand_sides_stay_cut(world):
    a, b = np.array([[2.0, 1], [1, 3]]), np.arange(20000.0).reshape(2, -1)
    sides = hp.distribute(b, hp.Layout(world.mesh("x"), None, "x"))
    x = np.linalg.solve(a, sides)
    assert x.local.shape == sides.local.shape
    assert_matches(x, np.linalg.solve(a, b), 1e-14)


def test_one_matrix_of_a_stack_decides_for_all_ranks(world):
    whole = np.tile(np.eye(2), (9, 1, 1))
    whole[-1] = [[0, 1], [-1, 0]]
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    assert_matches(np.linalg.eigvals(t), np.linalg.eigvals(whole))
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        np.linalg.cholesky(t)
    t[-1] = 0
    for call in (np.linalg.inv, lambda t: np.linalg.solve(t, np.ones(2)), lambda t: np.linalg.inv(t[-1])):
        with pytest.raises(np.linalg.LinAlgError, match="Singular"):
            call(t)
    assert t.sum() == 16


def test_large_matrices_are_refused(world, monkeypatch):
    rows = hp.Layout(world.mesh("x"), "x")
    square = np.broadcast_to(hp.zeros((4100, 1), rows), (4100, 4100))
    for call in (np.linalg.inv, np.linalg.eigh, np.linalg.qr, np.linalg.svd, lambda t: np.linalg.solve(t, t)):
        with pytest.raises(hp.UnsupportedError, match="limit of 128 MiB"):
            call(square)
    tall = hp.ones((5000, 2), rows)
    with pytest.raises(hp.UnsupportedError, match="full_matrices=False"):
        np.linalg.svd(tall)
    with pytest.raises(hp.UnsupportedError, match='mode="reduced"'):
        np.linalg.qr(tall, "complete")
    monkeypatch.setattr(stacks, "GATHER_BYTES", 6 * 6 * 8)
    whole = np.random.default_rng(0).normal(size=(7, 6))
    assert_matches(np.linalg.qr(hp.distribute(whole, rows)).Q, np.linalg.qr(whole).Q, 1e-13)
