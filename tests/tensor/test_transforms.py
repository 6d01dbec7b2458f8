"""Cosine and sine transforms against SciPy, and the functions of np.fft against NumPy."""

import itertools

import numpy as np
import pytest
import scipy.fft
from memory_use import peak_bytes
from owner_map import random_shape
from random_tensors import assert_matches, quietly, random_values, sampled, spread, tolerance_of

import hpcparallel as hp
from hpcparallel.tensor.ops.fft import transform

pytestmark = pytest.mark.mpi

NORMS = (None, "backward", "ortho", "forward")
COSINES = ("dctn", "idctn", "dstn", "idstn")


def assert_close(result, expected):
    assert_matches(result, expected, tolerance_of(expected.dtype))


def random_input(rng, dtypes, ndim=1):
    while len(shape := random_shape(rng, 500)) < ndim or min(shape) < 2:
        pass
    return random_values(rng, shape, rng.choice(dtypes))


@pytest.mark.parametrize("name", COSINES)
def test_cosines_and_sines_on_random_layouts(world, name):
    for rng in sampled(24):
        rng.seed(f"{name}{rng.random()}")
        whole = random_input(rng, ["?", ">i2", "f2", "f4", "f8", "c8", "c16"])
        axes = rng.choice((None, rng.sample(range(-whole.ndim, 0), rng.randint(1, whole.ndim))))
        s = [rng.choice((-1, 2, 7, 10)) for _ in axes or whole.shape] if rng.random() < 0.3 else None
        options = {"type": rng.randint(1, 4), "s": s, "axes": axes, "norm": rng.choice(NORMS)}
        t = spread(rng, whole, world)
        result = getattr(hp.fft, name)(t, **options)
        assert_close(result, getattr(scipy.fft, name)(whole, **options))
        assert_matches(t, whole)
        assert not np.shares_memory(result.local, t.local)


@pytest.mark.parametrize("name", COSINES)
def test_every_type_and_norm_of_a_vector_that_is_cut(world, name):
    rows, extents = hp.Layout(world.mesh("x"), "x"), itertools.cycle((60, 97, 2, 1, 3))
    for kind, norm in itertools.product((1, 2, 3, 4), NORMS[1:]):
        whole = np.random.default_rng(kind).standard_normal(max(next(extents), 1 + (kind == 1)))
        t = hp.distribute(whole, rows)
        result = getattr(hp.fft, name)(t, kind, norm=norm)
        assert_close(result, getattr(scipy.fft, name)(whole, kind, norm=norm))
        assert result.layout == rows
        assert_matches(t, whole)


@pytest.mark.parametrize("name", ["dctn", "rfftn", "irfftn", "ifftn"])
def test_a_few_long_lines_stay_cut(world, name, monkeypatch):
    monkeypatch.setattr(transform, "_SHORTEST_LINE", 50)
    few = max(1, world.size // 2)
    for shape, dim in [((few, 60), 1), ((60, few, 1), 0)]:
        whole = np.random.default_rng(0).standard_normal(shape)
        t = hp.distribute(whole, hp.Layout(world.mesh("x"), *[None] * dim, "x"))
        result = getattr(hp.fft, name)(t, s=shape)
        assert_close(result, getattr(scipy.fft, name)(whole, s=shape))
        assert result.local.shape[dim] <= -(-result.shape[dim] // world.size)


@pytest.mark.parametrize(("kind", "shards"), [(2, 10), (3, 10), (4, 10), (1, 16)])
def test_a_long_vector_takes_a_few_shards(world, kind, shards):
    whole = np.random.default_rng(0).standard_normal(world.size * 2**16 - (kind == 1))
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    expected = scipy.fft.dstn(whole, kind)
    result, peak = peak_bytes(lambda: hp.fft.dstn(t, kind))
    assert peak < shards * t.local.nbytes
    assert_close(result, expected)


@pytest.mark.parametrize("stem", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_numpys_transforms(world, stem):
    dtypes = ["?", "i2", "f2", "f4", "f8"] + ["c8", "c16"] * (stem not in ("rfft", "ihfft"))
    for rng in sampled(30):
        rng.seed(f"{stem}{rng.random()}")
        name = stem + ("" if "h" in stem else rng.choice(("", "2", "n")))
        whole = random_input(rng, dtypes, 1 + name.endswith("2"))
        dims = range(-whole.ndim, whole.ndim)
        if name == stem:
            arguments = rng.choice((None, 1, 4, 7, 30)), rng.choice(dims), rng.choice(NORMS)
        else:
            axes = rng.choices(dims, k=rng.randint(1, 3))
            s = [rng.choice((-1, -1, None, 4, 7)) for _ in axes]
            arguments = rng.choice((None, s)), axes, rng.choice(NORMS)
        arguments = arguments if rng.random() < 0.8 else ()
        with quietly():
            expected = getattr(np.fft, name)(whole, *arguments)
        t = spread(rng, whole, world)
        # NumPy works out the scale in the precision of the input.
        tolerance = tolerance_of(whole.dtype if whole.dtype == "f2" else expected.dtype)
        assert_matches(getattr(np.fft, name)(t, *arguments), expected, tolerance)
        if name == stem or not arguments:
            assert_close(getattr(hp.fft, name)(t, *arguments), getattr(scipy.fft, name)(whole, *arguments))
        assert_matches(t, whole)


def test_shifts(world):
    for rng in sampled(16):
        whole, name = random_input(rng, ["i8", "c8"]), rng.choice(("fftshift", "ifftshift"))
        axes = rng.choice((None, -1, rng.choices(range(whole.ndim), k=2)))
        t = spread(rng, whole, world)
        for module in (np.fft, hp.fft):
            assert_matches(getattr(module, name)(t, axes), getattr(np.fft, name)(whole, axes))


def test_out(world):
    whole, rows = np.arange(35.0).reshape(5, 7), hp.Layout(world.mesh("x"), "x")
    t, out = hp.distribute(whole, rows), hp.empty((5, 4), rows, "c8")
    assert np.fft.rfft2(t, out=out) is out
    assert_close(out, np.fft.rfft2(whole).astype("c8"))
    with pytest.raises(hp.ArgumentError, match="out= has"):
        np.fft.fft(t, out=out)
    with pytest.raises(TypeError, match="cast"):
        np.fft.fft(t, out=t)
    with pytest.raises(hp.UnsupportedError, match="ndarray"):
        np.fft.fft(t, out=whole + 0j)


def test_bad_input_raises_on_every_rank(world):
    t = hp.zeros((6, 1), hp.Layout(world.mesh("x"), "x"), "c8")
    for name, options, error, words in [
        ("dctn", {"type": 5}, hp.ArgumentError, "1, 2, 3 or 4"),
        ("idstn", {"type": None}, ValueError, "integer"),
        ("dctn", {"type": 1}, hp.ArgumentError, "two points"),
        ("fft", {"n": -1}, ValueError, "n must be at least 1"),
        ("fft", {"axis": (0, 1)}, ValueError, "integer"),
        ("hfft", {}, hp.ArgumentError, "as n="),
        ("ihfft", {}, hp.UnsupportedError, "Use ifft"),
        ("fftshift", {"axes": 2}, hp.IndexingError, "out of range"),
    ]:
        with pytest.raises(error, match=words):
            getattr(hp.fft, name)(t, **options)
    if world.size > 1:
        with pytest.raises(hp.MismatchError, match="type"):
            hp.fft.dstn(t, 2 + bool(world.rank))
