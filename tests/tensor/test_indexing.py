import numpy as np
import pytest
from owner_map import numbered, random_shape
from random_tensors import DTYPES, assert_matches, random_values, sampled, spread, without_communication

import hpcparallel as hp

pytestmark = pytest.mark.mpi


def random_entry(rng, extent):
    if extent and rng.random() < 0.25:
        return rng.randrange(-extent, extent)
    start, stop = sorted(rng.randint(0, extent + 1) for _ in range(2))
    step = rng.choice((None, None, 2, 3, 7, -1, -2, -5))
    ends = (stop, start) if step and step < 0 else (start, stop)
    return slice(*(rng.choice((None, end, end, end - extent)) for end in ends), step)


def random_index(rng, shape):
    entries = [random_entry(rng, extent) for extent in shape]
    start, stop = sorted(rng.randint(0, len(shape)) for _ in range(2))
    entries = rng.choice((entries, entries, entries[:stop], [*entries[:start], ..., *entries[stop:]]))
    for _ in range(rng.choice((0, 0, 1, 2))):
        entries.insert(rng.randint(0, len(entries)), None)
    return entries[0] if len(entries) == 1 else tuple(entries)


def test_reading(world):
    for rng in sampled(130):
        whole = numbered(random_shape(rng))
        t, index = spread(rng, whole, world), random_index(rng, whole.shape)
        result = t[index]
        assert isinstance(result, hp.ShardedTensor) == isinstance(whole[index], np.ndarray)
        assert_matches(result, whole[index])


def test_assigning(world):
    for rng in sampled(130):
        whole = np.array(-numbered(random_shape(rng)))
        t, index = spread(rng, whole, world), random_index(rng, whole.shape)
        shape = np.shape(whole[index])
        if shape and rng.random() < 0.5:
            shape = (1,) * rng.randrange(2) + tuple(rng.choice((n, 1)) for n in shape[rng.randrange(2) :])
        value = np.array(numbered(shape) + rng.choice((0, 0.5)))
        kind = rng.choice(("tensor", "tensor", "array", "scalar"))
        t[index] = spread(rng, value, world) if kind == "tensor" else value if kind == "array" else 7
        whole[index] = 7 if kind == "scalar" else value
        assert_matches(t, whole)


def test_assigning_a_tensor_to_itself(world):
    whole = numbered((23, 5))
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    for each in (t, whole):
        each[::-1] = each
        each[1:] += each[:-1]
        each[:, 0] = list(range(23))
        each[each % 3 == 0] = -1
    assert_matches(t, whole)


def test_slices_stay_balanced_and_line_up(world):
    rows = hp.Layout(world.mesh("x"), "x")
    t = hp.distribute(numbered((41, 3)), rows)
    assert t[1:].layout == t[:-1].layout == t[:, 0].layout == rows
    with without_communication(world):
        assert t.T.layout == hp.Layout(rows.mesh, None, "x")


def test_transposing(world):
    for rng in sampled(30):
        whole = numbered(random_shape(rng))
        t, order = spread(rng, whole, world), rng.sample(range(whole.ndim), whole.ndim)
        assert_matches(t.T, whole.T)
        assert_matches(t.transpose(*order), whole.transpose(order))
        if whole.ndim:
            assert_matches(np.swapaxes(t, order[0], -1), np.swapaxes(whole, order[0], -1))
            assert_matches(np.moveaxis(t, order[0], -1), np.moveaxis(whole, order[0], -1))


def test_joining(world):
    for rng in sampled(40):
        shape = random_shape(rng, 300) or (3,)
        dim, stacks = rng.randrange(len(shape)), rng.random() < 0.3
        extents = [shape[dim] if stacks else rng.choice((0, 1, 5, 8)) for _ in range(rng.randint(1, 3))]
        wholes = [
            random_values(rng, (*shape[:dim], n, *shape[dim + 1 :]), rng.choice(DTYPES)) for n in extents
        ]
        parts = [spread(rng, whole, world) for whole in wholes]
        if (plain := rng.randrange(5)) < len(parts) > 1:
            parts[plain] = wholes[plain]
        join = np.stack if stacks else np.concatenate
        axis = rng.choice((dim, dim - len(shape), dim if stacks else None))
        assert_matches(join(parts, axis), join(wholes, axis))


def test_joining_a_replicated_row_gathers_nothing(world):
    whole, rows = numbered((41, 3)), hp.Layout(world.mesh("x"), "x")
    t = hp.distribute(whole, rows)
    joined = np.concatenate([t[-1][None], t])
    assert joined.layout == rows
    assert_matches(joined, np.concatenate([whole[-1:], whole]))


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.sum(axis=0),
        lambda t: np.concatenate([t, np.ones((3, 9))]),
        lambda t: t + np.ones(9),
        lambda t: t + t.sum(axis=0, keepdims=True),
        lambda t: np.fft.fftn(t, s=[2], axes=[0]),
    ],
)
def test_boxes_that_tile_only_because_the_tensor_is_empty(world, function):
    whole = np.empty((0, 9))
    boxes = hp.Layout.from_boxes({rank: np.s_[:, : rank + 1] for rank in range(world.size)})
    assert_matches(function(hp.distribute(whole, boxes)), function(whole))


def test_rolling(world):
    for rng in sampled(40):
        whole = numbered(random_shape(rng) or (3,))
        axes = [rng.randrange(-whole.ndim, whole.ndim) for _ in range(rng.randint(1, 3))]
        shifts = [rng.randint(-30, 30) for _ in axes]
        shift, axis = rng.choice(((shifts, axes), (shifts[0], axes), (shifts[0], axes[0]), (shifts[0], None)))
        t = spread(rng, whole, world)
        result = np.roll(t, shift, axis)
        assert_matches(result, np.roll(whole, shift, axis))
        assert result.layout == t.layout.resolved()


def test_bad_input_raises_on_every_rank(world):
    whole = numbered((9, 5))
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    for index in (9, (0, -6), (0, 0, 0), (..., ...)):
        with pytest.raises(hp.IndexingError):
            t[index]
    for index in ([0.5], t / 2, 1.0, "name"):
        with pytest.raises(hp.UnsupportedError, match="An index is made of"):
            t[index]
    late = hp.distribute(np.array([0, 1, 2, 3, 4, 5, 9]), t.layout)  # Only the last rank sees the 9.
    for index in (late, [0, 9], (0, late), (late, late[1:]), late > 0, (t > 0, 0)):
        with pytest.raises(hp.IndexingError):
            t[index]
        with pytest.raises(hp.IndexingError):
            t[index] = -1
    assert_matches(t, whole)
    with pytest.raises(hp.ArgumentError, match="step"):
        t[::0]
    with pytest.raises(hp.ArgumentError, match=r"\(4,\) doesn't broadcast"):
        t[0] = np.ones(4)
    with pytest.raises(hp.ArgumentError, match="doesn't broadcast"):
        t[t > 0] = whole
    with pytest.raises(hp.ArgumentError, match=r"\(9, 5\), \(5, 9\)"):
        np.concatenate([t, t.T])
    with pytest.raises(hp.ArgumentError, match="all 2 dimensions"):
        t.transpose(0)
    with pytest.raises(hp.ArgumentError, match="one for each axis"):
        np.roll(t, (1, 2, 3), (0, 1))
    if world.size > 1:
        with pytest.raises(hp.MismatchError):
            t[world.rank]
        with pytest.raises(hp.MismatchError):
            t[[0, world.rank]]
    t.local.flags.writeable = world.rank > 0
    with pytest.raises(hp.ArgumentError, match="read-only"):
        t[-1] = 0
    assert_matches(t, whole)


def test_a_value_that_one_rank_cannot_convert_fails_on_all_even_without_checks(world, monkeypatch):
    rows, texts = hp.Layout(world.mesh("x"), "x"), np.array([*"1234567", "oops"])
    t = hp.zeros(8, rows)
    monkeypatch.setattr(world.context, "checks", False)
    with pytest.raises(ValueError, match="oops"):
        t[...] = texts
    with pytest.raises(ValueError, match="oops"):
        hp.full(8, texts, rows, float)
    assert not t.local.any()
