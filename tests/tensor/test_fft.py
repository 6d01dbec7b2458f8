import numpy as np
import pytest
import scipy.fft
from owner_map import random_shape
from random_tensors import assert_matches, random_values, sampled, spread, tolerance_of

import hpcparallel as hp
from hpcparallel.tensor.ops.fft.four_step import _square_modulo

KINDS = ("fftn", "ifftn", "rfftn", "irfftn")
NORMS = (None, "backward", "ortho", "forward")


def assert_transforms(kind, t, whole, layout=None, **options):
    expected = getattr(scipy.fft, kind)(whole, **options)
    result = getattr(hp.fft, kind)(t, layout=layout, **options)
    assert_matches(result, expected, tolerance_of(expected.dtype))
    assert_matches(t, whole)
    assert not np.shares_memory(result.local, t.local)
    return result


@pytest.mark.mpi
@pytest.mark.parametrize("kind", KINDS)
def test_random_layouts_axes_and_lengths(world, kind):
    for rng in sampled(30):
        rng.seed(f"{kind}{rng.random()}")
        while len(shape := random_shape(rng)) < 2 or 0 in shape:
            pass
        whole = random_values(
            rng, shape, rng.choice(["i2", "f2", "f4", "f8"] + ["c8", "c16"] * (kind != "rfftn"))
        )
        axes = rng.choice((None, rng.sample(range(-len(shape), 0), rng.randint(1, len(shape)))))
        s = [rng.choice((-1, 1, 4, 7, 10)) for _ in axes or shape[1:]]
        s = s if rng.random() < 0.4 or shape[(axes or [-1])[-1]] == 1 else None
        layout = rng.choice((None, None, hp.Layout(world.mesh("x", "y"), "y", hp.Cyclic("x"))))
        t = spread(rng, whole, world)
        result = assert_transforms(kind, t, whole, layout, s=s, axes=axes, norm=rng.choice(NORMS))
        assert layout in (None, result.layout)


@pytest.mark.mpi
@pytest.mark.parametrize("kind", KINDS)
def test_a_vector_that_is_cut(world, kind):
    for rng, extent in zip(sampled(10), (97, 60, 2, 7, 202, 256), strict=False):
        dtypes = ["f4", "f8"] if kind == "rfftn" else ["c8", "c16"]
        whole = random_values(rng, (extent,), rng.choice(dtypes))
        s = rng.choice((None, None, [extent - 1], [2 * extent + 1]))
        assert_transforms(kind, spread(rng, whole, world), whole, s=s, norm=rng.choice(NORMS))


def test_squares_of_large_indices_dont_overflow():
    numbers, modulus = [0, 65537, 2**32 + 15, 2**40 - 3], 2**41 - 2
    assert _square_modulo(np.array(numbers), modulus).tolist() == [n * n % modulus for n in numbers]


@pytest.mark.mpi
@pytest.mark.parametrize(("names", "spectral"), [(("x",), (None, "x")), (("x", "y"), (None, "x", "y"))])
@pytest.mark.parametrize("components", [(), (3,)])
def test_slabs_and_pencils_come_back_as_they_were(world, names, spectral, components):
    shape, axes, mesh = (16, 21, 41), (-3, -2, -1), world.mesh(*names)
    whole = np.random.default_rng(0).standard_normal(components + shape, "f4")
    t = hp.distribute(whole, hp.Layout(mesh, *[None] * len(components), *names))
    before = world.bytes_received
    spectrum = assert_transforms("rfftn", t, whole, axes=axes)
    assert world.bytes_received - before <= 1.3 * len(names) * spectrum.nbytes / world.size
    if min(mesh.shape) > 1:
        assert spectrum.layout == hp.Layout(mesh, *[None] * len(components), *spectral)
    asked = hp.Layout(mesh, *[None] * len(components), *spectral)
    assert assert_transforms("rfftn", t, whole, asked, axes=axes).layout == asked
    back = hp.fft.irfftn(spectrum, s=shape, axes=axes)
    assert back.layout == t.layout
    assert_matches(back, whole, 1e-6)


@pytest.mark.mpi
def test_numpys_functions_and_empty_batches(world):
    whole, columns = np.arange(35.0).reshape(5, 7), hp.Layout(world.mesh("x"), None, "x")
    assert_matches(np.fft.rfftn(hp.distribute(whole, columns)), np.fft.rfftn(whole), 1e-14)
    assert_transforms("fftn", hp.distribute(whole[:0], columns), whole[:0], axes=1)


@pytest.mark.mpi
def test_bad_input_raises_on_every_rank(world):
    mesh = world.mesh("x")
    t = hp.zeros((6, 1), hp.Layout(mesh, "x"), "c8")
    for kind, options, error, words in [
        ("rfftn", {}, hp.UnsupportedError, "real values"),
        ("irfftn", {}, hp.ArgumentError, "at least one point"),
        ("irfftn", {"axes": ()}, hp.ArgumentError, "at least one axis"),
        ("fftn", {"axes": (0, -2)}, hp.ArgumentError, "twice"),
        ("fftn", {"axes": 2}, hp.IndexingError, "out of range"),
        ("fftn", {"axes": (0, 1), "s": (4,)}, hp.ArgumentError, "differ in length"),
        ("fftn", {"norm": "unit"}, hp.ArgumentError, "ortho"),
        ("fftn", {"layout": hp.Layout(mesh, None, None, "x")}, hp.LayoutError, "3 dimensions"),
    ]:
        with pytest.raises(error, match=words):
            getattr(hp.fft, kind)(t, **options)
    with pytest.raises(hp.UnsupportedError, match="takes a ShardedTensor"):
        hp.fft.fftn(np.ones(4))
    if world.size > 1:
        with pytest.raises(hp.MismatchError):
            hp.fft.fftn(t, norm=NORMS[2 + bool(world.rank)])


@pytest.mark.mpi
def test_results_outlast_later_transforms_that_reuse_a_move(world):
    with hp.Group(world.comm) as group:
        rows, rng = hp.Layout(group.mesh("x"), "x"), np.random.default_rng(0)
        wholes = [rng.random((9, 4 + turn // 2)) for turn in range(24)]
        spectra = [hp.fft.fftn(hp.distribute(whole, rows, group=group), layout=rows) for whole in wholes]
        for spectrum, whole in zip(spectra, wholes, strict=True):
            np.testing.assert_allclose(spectrum.gather(), scipy.fft.fftn(whole), atol=1e-12)
        assert len(group.context.kept_moves) == (16 if group.context.node.board else 0)
