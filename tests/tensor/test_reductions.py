import ml_dtypes
import numpy as np
import pytest
from owner_map import numbered, random_reshape, random_shape
from random_tensors import DTYPES, assert_matches, quietly, random_values, sampled, spread, tolerance_of

import hpcparallel as hp

pytestmark = pytest.mark.mpi

NAMES = ("sum", "prod", "min", "max", "mean", "var", "std", "any", "all", "argmin", "argmax")


def random_axis(rng, ndim, several=True):
    if not ndim or rng.random() < 0.3:
        return None
    if several and rng.random() < 0.4:
        return tuple(rng.sample(range(ndim), rng.randint(0, ndim)))
    return rng.randrange(-ndim, ndim)


@pytest.mark.parametrize("name", NAMES)
def test_random_layouts_dtypes_and_axes(world, name):
    for rng in sampled(28):
        rng.seed(f"{name}{rng.random()}")
        whole = random_values(rng, random_shape(rng, 400), rng.choice(DTYPES))
        if name == "prod" and whole.dtype.kind in "fc":
            whole[...] = np.where(whole.real > 0, 1, -1)  # larger factors could overflow
        if whole.dtype.kind in "fc" and whole.size and rng.random() < 0.3:
            whole.flat[[rng.randrange(whole.size) for _ in range(2)]] = np.nan
        t = spread(rng, whole, world)
        options = {"axis": random_axis(rng, whole.ndim, "arg" not in name), "keepdims": rng.random() < 0.3}
        options |= {"ddof": 1} if name in ("var", "std") and rng.random() < 0.3 else {}
        call = rng.choice((getattr(np, name), getattr(hp.ShardedTensor, name)))
        with quietly():
            try:
                expected = getattr(np, name)(whole, **options)
            except ValueError:
                with pytest.raises(hp.ArgumentError, match="no elements"):
                    call(t, **options)
                continue
            result = call(t, **options)
        assert isinstance(result, hp.ShardedTensor) == bool(expected.ndim)
        assert_matches(result, expected, tolerance_of(expected.dtype) * (name in ("mean", "var", "std")))


@pytest.mark.parametrize("name", ["min", "max", "argmin", "argmax"])
def test_empty_shards_never_win(world, name):
    layout = hp.Layout(world.mesh("x"), hp.Blocks("x", sizes=[0] * (world.size - 1) + [2]))
    ends = [np.inf, -np.inf, np.iinfo("i8").max, np.iinfo("i8").min, True, False, np.datetime64("NaT", "s")]
    for value in [*ends, np.datetime64(7, "s"), np.timedelta64(-7, "s"), ml_dtypes.float8_e4m3fn(-3)]:
        whole = np.full((2, 3), value)
        for axis in (None, 0):
            assert_matches(getattr(hp.distribute(whole, layout), name)(axis), getattr(whole, name)(axis))


@pytest.mark.parametrize(("dtype", "offset"), [("f8", 1e12), ("f4", 1e6), ("i8", 10**12)])
def test_variance_with_a_large_mean(world, dtype, offset):
    whole = (offset + 3 * np.random.default_rng(0).standard_normal((3001, 3))).astype(dtype)
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    centred = (whole - offset).astype("f8")
    np.testing.assert_allclose(t.var(), centred.var(), rtol=1e-6)
    np.testing.assert_allclose(t.std(axis=0).gather(), centred.std(axis=0), rtol=1e-6)


def test_narrow_values_are_added_in_a_wider_dtype(world):
    layout = hp.Layout(world.mesh("x"), "x")
    for dtype in ("f2", ml_dtypes.bfloat16):
        t = hp.full((8192, 2), 1, layout, dtype)
        assert_matches(t.sum(axis=0), np.full(2, 8192, dtype))
        assert_matches((t * t.dtype.type(64)).mean(), np.dtype(dtype).type(64))
    whole = np.full(1000, 200, "u1")
    t = hp.distribute(whole, layout)
    assert_matches(t.sum(), whole.sum())
    assert_matches(t.sum(dtype="u1"), whole.sum(dtype="u1"))
    assert_matches(np.add.reduce(t), np.add.reduce(whole))
    assert_matches(np.count_nonzero(t), np.intp(1000))


def test_norms(world):
    for rng in sampled(50):
        shape = random_shape(rng, 400)
        whole = random_values(rng, shape, rng.choice(("i2", "f4", "f8", "c8")))
        axis = tuple(rng.sample(range(len(shape)), min(len(shape), rng.choice((0, 1, 1, 2))))) or None
        orders = {1: (0, 1, 2, 3, 0.5, np.inf, -np.inf), 2: ("fro", 1, -1, np.inf, -np.inf)}
        order = rng.choice((None, *orders.get(len(axis or shape), ()))) if whole.size else None
        keepdims = rng.random() < 0.3 and bool(shape)
        expected = np.linalg.norm(whole, order, axis, keepdims)
        result = np.linalg.norm(spread(rng, whole, world), order, axis, keepdims)
        assert_matches(result, expected, tolerance_of(expected.dtype))


def test_vdot(world):
    for rng in sampled(30):
        shape = random_shape(rng, 400)
        shapes = shape, rng.choice((shape, random_reshape(rng, shape)))
        wholes = [random_values(rng, each, rng.choice(DTYPES), most=2) for each in shapes]
        operands = [spread(rng, whole, world) for whole in wholes]
        if (plain := rng.randrange(5)) < 2:
            operands[plain] = wholes[plain]
        assert_matches(np.vdot(*operands), np.vdot(*wholes))


def test_allclose_sees_one_element_on_one_rank(world):
    whole, mesh = numbered((9, 5)).astype("f8"), world.mesh("x")
    t = hp.distribute(whole, hp.Layout(mesh, "x"))
    u = t.redistribute(hp.Layout(mesh, None, "x")) + 1e-9
    assert np.allclose(t, u) is np.array_equal(whole, t) is True
    u[-1, -1] += 0.5
    assert np.allclose(t, u) is np.array_equal(t, u) is False
    assert np.allclose(whole, u, atol=0.6)
    u[-1, -1] = t[-1, -1] = np.nan
    assert np.allclose(t, u, equal_nan=True)
    assert not np.allclose(t, u)


def test_histogram(world):
    for rng in sampled(30):
        shape = random_shape(rng, 400)
        whole = random_values(rng, shape, rng.choice(("u1", "i8", "f4", "f8")), most=50)
        options = rng.choice(({}, {"bins": 7}, {"bins": [-9, 0, 1, 30]}, {"bins": 4, "range": (-5, 20)}))
        options["density"] = rng.random() < 0.3
        weights = (
            abs(random_values(rng, shape, rng.choice(("i8", "f4", "f8")))) if rng.random() < 0.4 else None
        )
        sharded_weights = weights if weights is None else spread(rng, np.asarray(weights), world)
        with quietly():
            results = np.histogram(spread(rng, whole, world), weights=sharded_weights, **options)
            counts, edges = np.histogram(whole, weights=weights, **options)
        assert_matches(results[0], counts)
        assert_matches(results[1], edges)


def test_bincount(world):
    for rng in sampled(20):
        whole = abs(random_values(rng, (rng.choice((1, 2, 5, 97)),), rng.choice(("?", "u1", "i8")), most=20))
        weights = random_values(rng, whole.shape, "f4") if rng.random() < 0.4 else None
        sharded_weights = weights if weights is None else spread(rng, weights, world)
        least = rng.choice((0, 3, 40))
        result = np.bincount(spread(rng, whole, world), sharded_weights, minlength=least)
        assert_matches(result, np.bincount(whole, weights, minlength=least))


def test_bad_input_raises_on_every_rank(world):
    rows = hp.Layout(world.mesh("x"), "x")
    t = hp.distribute(numbered((9, 5)), rows)
    with pytest.raises(hp.IndexingError, match="Axis 2"):
        t.sum(axis=2)
    with pytest.raises(hp.ArgumentError, match="twice"):
        t.max(axis=(0, -2))
    with pytest.raises(hp.UnsupportedError, match="have no sum"):
        t.astype("S3").sum()
    with pytest.raises(hp.ArgumentError, match="no norm"):
        np.linalg.norm(t, 3)
    with pytest.raises(hp.ArgumentError, match="equal sizes"):
        np.vdot(t, t[1:])
    with pytest.raises(hp.UnsupportedError, match="number of bins"):
        np.histogram(t, "auto")
    with pytest.raises(hp.ArgumentError, match="not finite"):
        np.histogram(np.where(t == 45, np.nan, t))
    with pytest.raises(hp.ArgumentError, match="negative"):
        np.bincount(t.reshape(-1) - 2)
    if world.size > 1:
        with pytest.raises(hp.MismatchError, match="axes="):
            t.sum(axis=min(world.rank, 1))
        with pytest.raises(hp.MismatchError):
            t.max() if world.rank else t.min()
        with pytest.raises(hp.MismatchError, match="edges="):
            np.histogram(t, [0, 1 + world.rank, 99])
    assert t.sum() == 45 * 46 // 2


@pytest.mark.parametrize(
    ("call", "good", "bad", "words"),
    [
        (lambda t, axis: t.argmax(axis), 0, 5, "Axis 5"),
        (lambda t, options: np.sum(t, **options), {}, {"initial": 1}, "initial"),
        (lambda t, bins: np.histogram(t, bins), 3, "auto", "number of bins"),
        (lambda t, other: np.vdot(t, other), np.ones(6), None, "object"),
        (lambda t, other: t @ other, np.ones(2), None, "object"),
        (lambda t, other: np.allclose(t, other), np.ones(2), np.ones(5), "broadcast"),
        (lambda t, axis: np.stack([t, t], axis), 0, 5, "Axis 5"),
        (lambda t, value: hp.full(3, value, t.layout), 1, [[1], []], "inhomogeneous"),
        (lambda t, other: t.map(np.add, other), np.ones((3, 2)), np.ma.ones((3, 2)), "mask"),
        (lambda t, halo: t.with_halo(halo), np.array(1), 10**10, "1024 times"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(world, call, good, bad, words):
    t = hp.distribute(numbered((3, 2)), hp.Layout(world.mesh("x"), "x"))
    with pytest.raises(hp.Error, match=words):
        call(t, bad if world.rank == world.size - 1 else good)
    call(t, good)


@pytest.mark.parametrize("length", [255, 256, 65536])
def test_counts_do_not_overflow(world, length):
    whole = np.ones((length, 2 * world.size), bool)
    whole[0, 0] = False
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), None, "x"))
    for dtype in (None, "?", "i1", "f4"):
        assert_matches(t.sum(0, dtype), whole.sum(0, dtype))
    assert_matches(np.nanmean(np.where(t, 2.0, np.nan), 0), np.nanmean(np.where(whole, 2.0, np.nan), 0))
