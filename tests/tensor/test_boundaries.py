"""Boundary "none", and a rule and a value for each side of a dimension."""

import random

import numpy as np
import pytest
from owner_map import numbered, random_shape
from random_tensors import assert_matches, random_values, sampled, spread
from scipy import ndimage

import hpcparallel as hp

pytestmark = pytest.mark.mpi

NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
MODES = (*NUMPY_MODES, "constant")


def extended(whole, widths, modes, cvals):
    """Pad one dimension after another with np.pad, each side on its own."""
    for dim, sides in enumerate(zip(widths, modes, cvals, strict=True)):
        ends = []
        for is_after, (width, mode, cval) in enumerate(zip(*sides, strict=True)):
            width *= mode != "none"
            at = np.pad(np.arange(whole.shape[dim]), width, NUMPY_MODES.get(mode, "edge"))
            end = whole.take(at[len(at) - width :] if is_after else at[:width], dim)
            ends.append(np.full_like(end, cval) if mode == "constant" else end)
        whole = np.concatenate([ends[0], whole, ends[1]], dim)
    return whole


def random_case(rng, modes):
    while 0 in (shape := random_shape(rng, 200) or (5,)):
        pass
    choices = ((0, 1, 1, 2, 3, 9), modes, (-1, -2, -3))
    return numbered(shape), *([tuple(rng.choices(each, k=2)) for _ in shape] for each in choices)


def padded_index(h):
    held = zip(map(h.coords, range(h.ndim)), h.halo, strict=True)
    return np.ix_(*(np.arange(at[0], at[-1] + 1 + sum(w)) if any(w) else at for at, w in held))


def test_each_side_has_its_own_rule_and_accumulating_is_the_adjoint(world):
    for rng in sampled(70):
        whole, widths, modes, cvals = random_case(rng, (*MODES, "constant"))
        h = spread(rng, whole, world, contiguous=True).with_halo(widths, boundary=modes, cval=cvals)
        expected, own = extended(whole, widths, modes, cvals), None
        if h.local.size:
            np.testing.assert_array_equal(h.padded, expected[padded_index(h)], strict=True)
            # Replicas are one shard, so they hold the same values.
            name = str([h.coords(dim).tolist() for dim in range(h.ndim)])
            h.padded[...] = random_values(random.Random(name), h.padded.shape, int)
            own = name, (expected[padded_index(h)], h.padded.copy())
        total = np.zeros(whole.size, int)
        for sources, block in dict(filter(None, world.comm.allgather(own))).values():
            np.add.at(total, sources[sources > 0] - 1, block[sources > 0])
        h.accumulate_halo()
        assert_matches(h, total.reshape(whole.shape))


def test_none_mixed_with_other_rules(world):
    for rng in sampled(70):
        whole, widths, modes, cvals = random_case(rng, (*MODES, "none", "none", "none"))
        widths = [(min(before, 3), min(after, 3)) for before, after in widths]

        def window_sums(block, other, widths=widths):
            """Add up each cell's window, as far as the block goes."""
            block = block + other
            for dim, (before, after) in enumerate(widths):
                weights = [step + 5 if -before <= step <= after else 0 for step in range(-3, 4)]
                block = ndimage.correlate1d(block, weights, dim, mode="constant", cval=1000)
            return block

        wide = extended(whole, widths, modes, cvals)
        starts = [before * (mode != "none") for (before, _), (mode, _) in zip(widths, modes, strict=True)]
        inner = tuple(slice(at, at + n) for at, n in zip(starts, whole.shape, strict=True))
        result = spread(rng, whole, world).map(window_sums, whole, halo=widths, boundary=modes, cval=cvals)
        assert_matches(result, window_sums(wide, wide)[inner])


FILTERS = [
    (2, lambda a, mode: ndimage.grey_opening(a, 3, mode=mode, cval=2)),
    (2, lambda a, mode: ndimage.laplace(ndimage.laplace(a, mode=mode), mode=mode)),
    (3, lambda a, mode: ndimage.binary_dilation(a > 4, iterations=3, border_value=mode == "nearest")),
    (4, lambda a, mode: ndimage.sobel(ndimage.gaussian_filter(a, 1, radius=3, mode=mode), mode=mode)),
    (1, lambda a, mode: np.gradient(a, axis=0)),
]


@pytest.mark.parametrize(("reach", "fn"), FILTERS)
def test_none_gives_what_filters_of_several_passes_give_on_one_process(world, reach, fn):
    for rng in sampled(12):
        whole = random_values(rng, rng.choice([(2, 3), (5, 4), (23,), (13, 11)]), "f8")
        mode = rng.choice(("reflect", "mirror", "nearest", "constant"))
        result = spread(rng, whole, world).map(fn, mode, halo=reach, boundary="none")
        assert_matches(result, fn(whole, mode))


def test_padding_differs_for_two_passes_and_none_takes_any_width(world):
    whole, fn = numbered((9, 4)), FILTERS[1][1]
    t, expected = hp.distribute(whole, hp.Layout(world.mesh("x"), "x")), fn(whole, "constant")
    assert not np.array_equal(t.map(fn, "constant", halo=2, boundary="constant").gather(), expected)
    assert_matches(t.map(fn, "constant", halo=10**12, boundary="none"), expected)


def test_a_checkpoint_keeps_the_sides(world, shared_path):
    whole, modes, cvals = numbered((9, 4)), [("constant", "wrap"), ("constant",) * 2], [(7, 0), (8, 9)]

    def run(steps, *cuts):
        layout = hp.Layout(world.mesh("x"), *cuts)
        pipe = hp.Pipeline(shared_path / "work", quiet=True)

        @pipe.stage(steps=steps, layouts={"h": layout})
        def step(state):
            if not state.step:
                return {"h": hp.distribute(whole, layout).with_halo(1, boundary=modes, cval=cvals)}
            return state["h"].update_halo().wait()

        return pipe.run()["h"]

    run(1, "x")
    h = run(2, None, "x")
    assert h.boundary == (("constant", "wrap"), "constant")
    if h.local.size:
        np.testing.assert_array_equal(h.padded, extended(whole, h.halo, modes, cvals)[padded_index(h)])


def test_bad_input_raises_on_every_rank(world):
    t = hp.zeros((14, 2), hp.Layout(world.mesh("x"), "x"), "u1")
    for options, words in [
        ({"boundary": [("wrap",) * 3, "wrap"]}, "before, after"),
        ({"boundary": [("wrap", None), "wrap"]}, "not None"),
        ({"boundary": "constant", "cval": [1, 2, 3]}, "2 dimensions"),
        ({"boundary": "constant", "cval": [(1, -1), 2]}, "cval=-1"),
    ]:
        with pytest.raises(hp.ArgumentError, match=words):
            t.with_halo(1, **options)
        with pytest.raises(hp.ArgumentError, match=words):
            t.map(np.copy, halo=1, **options)
    with pytest.raises(hp.ArgumentError, match="only for map"):
        t.with_halo(1, boundary=[("none", "wrap"), "wrap"])
    t.with_halo(1, boundary=[("constant", "wrap"), "wrap"], cval=[(1, None), None])  # no cell holds None
    if world.size > 1:
        with pytest.raises(hp.MismatchError, match="boundary"):
            t.map(np.copy, halo=(0, 1), boundary="wrap" if world.rank else "none")
        with pytest.raises(hp.MismatchError, match="cval"):
            t.with_halo(1, boundary="constant", cval=[(0, world.rank), 0])
