"""Moves that slice, reverse and repeat indices, and halos."""

import math

import numpy as np
import pytest
from hypothesis import given, note, settings
from layout.executor import RANDOMS, RANK_COUNTS, UNSET, assert_shards, by_messages, positions, shards_of
from owner_map import numbered, random_layout, random_pair, random_shape

import hpcparallel as hp
from hpcparallel.layout.planner.halo import HaloMove
from hpcparallel.layout.planner.index_maps import AffineRange, PiecewiseAffineMap
from hpcparallel.layout.planner.move import Move
from hpcparallel.layout.planner.transfer import View, chunked

# scipy.ndimage's names, and numpy.pad's for the same thing.
PAD_MODES = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}


def random_ranges(rng, extent):
    """Return affine ranges for one dimension, and the source index of each target index (-1 for none)."""
    ranges, taken = [], []
    for _ in range(rng.choice((1, 1, 2, 3)) if extent else 0):
        step, target_step = rng.choice((1, 1, -1, 2, -2, 3, -5, 0)), rng.choice((1, 1, 1, -1, 2, -3))
        start = rng.randrange(extent)
        most = len(range(start, extent if step > 0 else -1, step)) if step else 4
        length = rng.choice((most, rng.randint(0, most)))
        room = [-1] * (length * abs(target_step))
        room[::target_step] = [start + t * step for t in range(length)]
        first = len(taken) + (0 if target_step > 0 else len(room) - 1)
        ranges.append(AffineRange(length, start, first, step, target_step))
        taken += room
    return ranges, taken


@settings(max_examples=200)
@given(RANDOMS, RANK_COUNTS)
def test_affine_ranges_slice_reverse_and_repeat(rng, ranks):
    shape = random_shape(rng, 500)
    dims = [random_ranges(rng, extent) for extent in shape]
    new_shape = tuple(len(taken) for _, taken in dims)
    src, dst = random_pair(rng, shape, ranks, new_shape=new_shape)
    note(f"{src} to {dst} by {dims}")
    mapping = PiecewiseAffineMap([ranges for ranges, _ in dims])
    move = Move(src.layout.place(shape), dst.layout.place(new_shape), mapping)
    whole = numbered(shape)
    ending_unset = np.pad(whole, (0, 1), constant_values=UNSET) if shape else whole
    expected = np.array(ending_unset[np.ix_(*(taken for _, taken in dims))])
    assert_shards(by_messages(move, shards_of(src, whole), range(ranks)), dst, expected)


def check_halos(layout, held, whole, widths, modes):
    padded = whole
    for dim, (width, mode) in enumerate(zip(widths, modes, strict=True)):
        only = [width if other == dim else (0, 0) for other in range(whole.ndim)]
        options = {"constant_values": UNSET} if mode == "constant" else {}
        padded = np.pad(padded, only, PAD_MODES[mode], **options) if whole.size else padded
    move = HaloMove(layout.place(whole.shape), widths, modes)
    shards = {rank: np.array(whole[np.ix_(*indices)]) for rank, indices in held.items()}
    for rank, result in by_messages(move, shards, range(max(held) + 2)).items():
        if not shards[rank].size:
            assert result.size == 0
            continue
        dims = list(zip(held[rank], widths, strict=True))
        grown = [np.arange(own[0], own[-1] + 1 + sum(width)) if any(width) else own for own, width in dims]
        expected = np.array(padded[np.ix_(*grown)])
        expected[tuple(slice(before, before + len(own)) for own, (before, _) in dims)] = UNSET
        np.testing.assert_array_equal(result, expected, strict=True)


@settings(max_examples=200)
@given(RANDOMS, RANK_COUNTS)
def test_halos_equal_numpy_pad_and_leave_the_interior_alone(rng, ranks):
    shape = random_shape(rng, 300)
    src = random_layout(rng, shape, ranks, contiguous=rng.random() < 0.7)
    sizes = (0, 1, 1, 2, 3, 9) if len(shape) < 3 else (0, 1, 2)
    widths = tuple(
        (0, 0) if isinstance(src.layout.cut(dim), hp.Cyclic | hp.Segments) else tuple(rng.choices(sizes, k=2))
        for dim in range(len(shape))
    )
    modes = rng.choices(list(PAD_MODES), k=len(shape))
    note(f"{src} with {widths} {modes}")
    check_halos(src.layout, src.held, numbered(shape), widths, modes)


@pytest.mark.parametrize("mode", PAD_MODES)
@pytest.mark.parametrize("width", [2, 12])
def test_a_halo_reaches_past_its_neighbours(mode, width):
    held = {rank: [np.array([rank])] for rank in range(5)}
    check_halos(hp.Layout(hp.Mesh({"x": 5}), "x"), held, numbered((5,)), ((width, width),), [mode])


@pytest.mark.parametrize("limit", [1, 2, 5, 12, 13, 1000])
def test_chunks_keep_the_order_and_the_limit(limit):
    views = [View(3, (2, 3, 4), (100, 20, 2)), View(7, (), ()), View(300, (11,), (-3,))]
    chunks = list(chunked(views, limit))
    assert all(0 < sum(math.prod(view.shape) for view in chunk) <= limit for chunk in chunks)
    in_chunks = positions([view for chunk in chunks for view in chunk], 400)
    np.testing.assert_array_equal(in_chunks, positions(views, 400))
