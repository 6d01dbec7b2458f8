import itertools
import tracemalloc

import numpy as np
import pytest
from differential import assert_like_numpy, lines
from owner_map import numbered
from random_tensors import DTYPES, assert_matches, random_values, sampled, spread

import hpcparallel as hp
from hpcparallel.tensor.primitives import matmul

pytestmark = pytest.mark.mpi


def test_random_shapes_dtypes_and_layouts(world):
    for rng in sampled(90):
        m, k, n = (rng.choice((1, 2, 3, 7, 16, 23, 41, 0 if rng.random() < 0.2 else 5)) for _ in range(3))
        shapes = rng.choice(((m, k), (m, k), (k,))), rng.choice(((k, n), (k, n), (k,)))
        wholes = [random_values(rng, shape, rng.choice((*DTYPES, "f8", "f4"))) for shape in shapes]
        operands = [spread(rng, whole, world) for whole in wholes]
        if (plain := rng.randrange(8)) < 2:
            operands[plain] = wholes[plain]
        assert_matches(operands[0] @ operands[1], wholes[0] @ wholes[1])


@pytest.mark.parametrize("extents", [(13, 5, 11), (13, 11, 5), (5, 13, 11)])
def test_each_matrix_as_the_largest_on_one_mesh(world, extents):
    m, k, n = extents
    a, b, mesh = numbered((m, k)).astype("f8"), numbered((k, n)) % 7 - 3.0, world.mesh("x", "y")
    cuts = [("x", "y"), (("y", "x"),), (None, hp.Cyclic("x", block=2))]
    for left, right in itertools.product(cuts, cuts):
        product = hp.distribute(a, hp.Layout(mesh, *left)) @ hp.distribute(b, hp.Layout(mesh, *right))
        assert_matches(product, a @ b)


def test_rows_follow_the_left_and_columns_the_right(world):
    mesh = world.mesh("x")
    rows, columns = hp.Layout(mesh, "x"), hp.Layout(mesh, None, "x")
    a = numbered((14, 14))
    by_rows, by_columns = hp.distribute(a, rows), hp.distribute(a, columns)
    before = world.bytes_received
    products = by_rows @ a, a @ by_columns, by_rows @ a[0]
    assert world.bytes_received == before
    if world.size > 1:
        assert [product.layout for product in products] == [rows, columns, rows]


def test_a_tall_matrix_stays_where_it_is(world):
    whole = numbered((7000, 8)) % 11
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    before = world.bytes_received
    assert_matches(t.T @ t, whole.T @ whole)
    assert world.bytes_received - before <= world.size * 8 * 8 * whole.itemsize


def test_in_place_and_dot(world):
    whole = numbered((5, 5)).astype("f4")
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), None, "x"))
    assert_matches(np.dot(t, t[0]), whole @ whole[0])
    block = t.local
    t @= t
    assert t.local is block
    assert_matches(t, whole @ whole)


@pytest.mark.parametrize("cuts", list(itertools.product([("x",), (None, "x")], repeat=2)))
def test_no_rank_holds_a_whole_operand(world, cuts, monkeypatch):
    monkeypatch.setattr(matmul, "PANEL_BYTES", 1)
    monkeypatch.setattr(matmul, "_NARROWEST_PANEL", 32)
    a, b = (hp.full((420, 420), 1.0, hp.Layout(world.mesh("x"), *cut)) for cut in cuts)
    a @ b  # so that imports and plans aren't counted
    tracemalloc.start()
    product = a @ b
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - product.local.nbytes < a.nbytes / 3
    assert (product.local == 420).all()


def test_bad_input_raises_on_every_rank(world):
    t = hp.zeros((6, 4), hp.Layout(world.mesh("x"), "x"))
    for other in (t, 2.0):
        with pytest.raises(hp.ArgumentError, match=r"shapes \(6, 4\) and"):
            t @ other
    with pytest.raises(hp.ArgumentError, match="broadcast"):
        np.stack([t, t]) @ np.ones((3, 4, 1))
    with pytest.raises(hp.ArgumentError, match="must match"):
        np.einsum("ij,ji", t, t)
    with pytest.raises(hp.ArgumentError, match="out= has shape"):
        t @= t.T


def stacks(rng):
    """Return operands named after their labels. `s` and `t` label stacks, and `o` has extent 1."""
    extents = {label: rng.choice([0, 1, 2, 2, 3, 3, 4, 5, 5, 7, 8, 9]) for label in "stijk"} | {
        "o": 1,
        "c": 3,
    }
    dtypes = rng.choices(DTYPES, k=2)
    names = ["sik", "skj", "stik", "tkj", "soik", "ik", "kj", "sk", "iji", "sii", "sc", "toc", "cs", "ij"]
    return {
        spelling: random_values(rng, [extents[label] for label in name], rng.choice(dtypes), 2)
        for name in names
        for spelling in (name, name.upper())
    }


@lines("""
    sik @ SKJ, np.linalg.matmul(STIK, tkj), soik @ tkj
    stik @ KJ, IK @ skj, sik @ np.ones(sik.shape[-1], "i1"), np.ones(skj.shape[1], "i1") @ skj
    u = sii * 1; u @= SII; u
    np.dot(sik, TKJ), np.dot(SIK, kj), np.inner(sik, SK), np.inner(ik, 2), np.inner(v, W)
    np.outer(ik, SK), np.linalg.outer(W, v), np.kron(ik, SKJ), np.kron(SK, ik), np.kron(ik, 2)
    np.tensordot(sik, SKJ, ([2, 0], [1, 0])), np.linalg.tensordot(sik, ik), np.tensordot(ik, KJ, pick(0, 1))
    np.tensordot(ik, IK), np.tensordot(sik, kj, (0, 0))
    np.vecdot(sik, IK), np.linalg.vecdot(SIK, skj[:, :1, :1], axis=0)
    np.vecdot(v, w, keepdims=pick(True, False))
    np.matvec(sik, SK), np.vecmat(SK, skj), np.vecmat(sk, KJ)
    np.cross(sc * 1, TOC), np.cross(CS, toc * 1, 0, -1, pick(0, -1))
    np.linalg.cross(cs * 1, [[1], [2], [4]], axis=0)
    np.cross(sc[:, :2] * 1, pick([1, 2], [1, 2, 3])), np.cross(np.resize(v * 1, 3), [1, 2, 3])
    u = ik * 1.0; np.linalg.multi_dot(pick([u, KJ, ij.T * 1.0, u], [u.sum(1), u, u.sum(0)]))
    np.linalg.matrix_power(sii.astype("c16"), pick(0, 2, 3, 5))
    np.einsum("sik,skj->" + pick("sij", "jis", "ij", "s", "", "sk", "sikj"), sik, SKJ)
    np.einsum("...ik, ...kj", soik, TKJ), np.einsum("i...,i...->...", sik, sk[:, None])
    np.einsum("Ba,aA", ik, KJ)
    np.einsum(pick("iji", "iji->ij", "iji->", "i...i", "ijk->kji", "ijk->j"), iji)
    np.einsum("sii,sik->ks", sii, SIK)
    np.einsum("ik,kj,ij,sk->" + pick("", "s", "js", "ijk"), ik, KJ, ij, SK, optimize=False)
    np.einsum("ik,sk,kj,->isj", ik, sk, KJ, 2)
    np.einsum("ik,ik->i", ik, IK[:, :1], dtype="c16", optimize=False)
    np.einsum(sik, [..., 30, 1], KJ, [1, 2]), np.einsum(sik, [0, 1, 2], SK, [0, 2], [1, 0])
    np.einsum("ik,kj,jl->il", ik * 1.0, KJ * 1.0, ij.T * 1.0, optimize=pick(True, "optimal"))
""")
def test_products_like_numpy(line, world, monkeypatch):
    assert_like_numpy(line, world, monkeypatch, extra=stacks)


@pytest.mark.parametrize("count", [1, 2, 30])
def test_a_stack_does_not_pile_on_a_few_ranks(world, count):
    n, mesh = 420 if count < 30 else 90, world.mesh("x")
    a = hp.full((count, n, n), 1.0, hp.Layout(mesh, None, "x"))
    for product in (a @ a, np.einsum("sij,skj->sik", a, a)):
        assert product.local.size <= 1.5 * product.size / world.size
        assert (product.local == n).all()


def test_einsum_makes_no_broadcast_intermediate(world):
    t = hp.full((8000, 16), 1.0, hp.Layout(world.mesh("x"), "x"))
    np.einsum("ia,ib,ic->abc", t[:9], t[:9], t[:9])
    tracemalloc.start()
    moments = np.einsum("ia,ib,ic->abc", t, t, t)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * t.nbytes / world.size + 300_000
    assert_matches(moments, np.full((16,) * 3, 8000.0))
