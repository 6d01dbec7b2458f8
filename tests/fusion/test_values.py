"""Compiled kernels give NumPy's dtypes and values, at the edges of every dtype too."""

import itertools

import numpy as np
import pytest
from random_tensors import assert_matches, quietly

import hpcparallel as hp
from hpcparallel.fusion.kernels import compiler, numpy_loops, text
from hpcparallel.layout.mesh import line_of

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def on_one_rank_count(world, pytestconfig):
    if world.size != 2 and not pytestconfig.getoption("slow"):
        pytest.skip("the values don't depend on the rank count")


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0, 1, 2, 7, 70, high, high - 1, low, low + 1, *[-1, -7] * (low < 0)], dtype)
    if dtype.kind == "c":
        return np.array([0, 1, -2.5, 1j, 3 - 4j, -0.5 + 1e10j, np.nan], dtype)
    return np.array([0, -0.0, 1, -1, 0.5, -7.25, 300, np.inf, -np.inf, np.nan, np.finfo(dtype).max], dtype)


def check_all(world, cases):
    """Check (function, *arrays) cases. The ranks share them out, as each needs a kernel of its own."""
    alone = hp.Layout(line_of([world.rank]), "x")
    for function, *arrays in itertools.islice(cases, world.rank, None, world.size):
        tensors = [hp.ShardedTensor(each.copy(), each.shape, alone, world) for each in arrays]
        with quietly():
            expected = function(*arrays)
            if expected.dtype not in text.DTYPES:
                continue
            assert "not fused" not in hp.fuse(function).explain(*tensors), (function, *arrays)
            found = hp.fuse(function)(*tensors).local
        tolerance = 4 * np.finfo(found.dtype).eps if found.dtype.kind == "c" else None
        check = np.testing.assert_allclose if tolerance else np.testing.assert_array_equal
        options = {"rtol": tolerance} if tolerance else {}
        check(found, expected, err_msg=f"{function} of {arrays}", strict=True, **options)


def pairs(first, second):
    return [each.ravel() for each in np.meshgrid(edge_values(first), edge_values(second))]


def some(cases, config, share):
    return itertools.islice(cases, 0, None, 1 if config.getoption("slow") else share)


def takes(ufunc, dtype):
    try:
        return set(ufunc.resolve_dtypes((*[dtype] * ufunc.nin, None))) <= text.DTYPES
    except TypeError:
        return False


def test_ufuncs(world, pytestconfig, exhaustive):
    ufuncs = {each.__name__: each for each in vars(np).values() if isinstance(each, np.ufunc)}
    cases = (
        (lambda *x, ufunc=ufunc: ufunc(*x), *pairs(dtype, dtype)[: ufunc.nin])
        for _, ufunc in sorted(ufuncs.items())
        for dtype in sorted(text.DTYPES, key=str)
        if ufunc.nout == 1 and not ufunc.signature and takes(ufunc, dtype)
        if not (ufunc is np.power and dtype.kind in "bi")
    )
    check_all(world, some(cases, pytestconfig, 17 if exhaustive else 37))


def test_casts(world, pytestconfig):
    def fitting(source, target):
        values = edge_values(source)
        if source.kind == "f" and target.kind in "iu":  # Other values have no defined result.
            return np.array(
                [0, 0.9, 1, 100.5, np.iinfo(target).max // 2 + 1, -7.9 * (target.kind == "i")], source
            )
        return values

    dtypes = sorted(text.DTYPES, key=str)
    cases = (
        (lambda x, target=target: x.astype(target), fitting(source, target))
        for source, target in itertools.product(dtypes, dtypes)
        if source.kind != "c" or target.kind in "bc"
    )
    check_all(world, some(cases, pytestconfig, 7))


def test_promotion_overflow_and_division_by_zero(world):
    cases = [
        (lambda x, y: (x + 1 > x) & (-y != y), *pairs("i8", "i8")),
        (lambda x, y: (x * y + 100) // y + abs(x), *pairs("i1", "i1")),
        (lambda x, y: x - y + x % y, *pairs("u1", "i1")),
        (lambda x, y: x < y, *pairs("i8", "u8")),
        (lambda x, y: x / y + 1, *pairs("i4", "?")),
        (lambda x, y: (x + y) * 0.1 + 1e30, *pairs("f4", "i2")),
        (lambda x, y: np.maximum(x, y) * np.float64(0.1) + np.minimum(y, x), *pairs("f4", "f4")),
        (lambda x, y: np.where(x, y, 2) + np.where(y > 0, 1, np.nan), *pairs("f8", "f4")),
        (lambda x, y: x**2 + x**0.5 + x**-1 + 2.0**y, *pairs("f4", "i1")),
        (lambda x, y: x**3 - y**5 + (x << y), *pairs("i2", "u1")),
        (lambda x, y: (x * y.conj()).real + abs(x / y) + x.imag, *pairs("c8", "c8")),
        (lambda x, y: ~(x + y) ^ (x * True), *pairs("?", "?")),
        (lambda x, y: np.clip(x, -1, y) + x.clip(0, 2), *pairs("f8", "f4")),
    ]
    check_all(world, cases)


def test_reductions_in_many_chunks(world):
    whole = np.random.default_rng(0).normal(size=(5, 3, 3 * text.CHUNK + 7))
    whole[1, 2, 700] = np.nan

    def totals(a):
        return [
            reduce(a * 2, axis, keepdims=axis == 0)
            for reduce in (np.sum, np.max, np.min, np.mean)
            for axis in (None, 0, -1, (0, 2))
        ] + [(a > 0).sum(), (a[2:] > 4).any(), (a < 9).all(), np.add.reduce(a * 2), a[0, 0] @ a[4, 1]]

    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    for found, expected in zip(hp.fuse(totals)(t), totals(whole), strict=True):
        found = found.gather() if isinstance(found, hp.ShardedTensor) else found
        np.testing.assert_allclose(found, expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("shape", [(2 * text.CHUNK, 3), (5 * text.CHUNK + 3, 3), (2, 700, 3)])
def test_short_rows(world, shape):
    def step(p, box):
        p[..., 1:, :] += np.exp(-p[..., :-1, :] * box)
        return p * box, (p * box).sum(), (p * box).max(-1), (p * box).max(-2)

    whole, box = np.random.default_rng(0).random(shape), np.array([1.0, 2, 3])
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    for found, expected in zip(hp.fuse(step)(t, box), step(whole, box), strict=True):
        assert_matches(found, expected, 1e-14)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_long_sum_is_as_accurate_as_numpys(world, dtype):
    t = hp.full(1 << 23, 0.1, hp.Layout(world.mesh("x"), "x"), dtype)
    total = hp.fuse(lambda: (t * 1).sum())()
    assert total.dtype == dtype
    assert total == pytest.approx(
        float(np.dtype(dtype).type(0.1)) * (1 << 23), rel=16 * float(np.finfo(dtype).eps)
    )


def test_sizes_offsets_and_scalars_need_no_new_kernel(world):
    @hp.fuse
    def step(a, by, scale):
        return scale * a[by:] - a[:-by]

    counts = []
    for shape, by, scale in [((9, 5), 1, 0.5), ((40,), 3, 2), ((6, 3, 2), 2, np.float32(7))]:
        whole = np.random.default_rng(0).random(shape)
        result = step(hp.distribute(whole, hp.Layout(world.mesh("x"), "x")), by, scale)
        np.testing.assert_array_equal(result.gather(), scale * whole[by:] - whole[:-by])
        counts.append(len(compiler._kernels))
    assert len(set(counts)) == 1


def test_a_numpy_that_lends_no_loops(monkeypatch):
    monkeypatch.setattr(numpy_loops, "_CAPSULE", b"numpy_9.9_ufunc_call_info")
    assert numpy_loops.loop_of.__wrapped__(np.sin, (np.dtype(float),)) is None
