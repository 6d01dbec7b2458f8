"""layout.owner, against owners that are worked out without the library."""

import numpy as np
import pytest
from owner_map import random_layout, random_shape
from random_tensors import assert_matches, sampled, seeded, spread

import hpcparallel as hp


def first_holders(described):
    holders = np.full(described.shape, -1)
    for rank in reversed(described.ranks):
        holders[described.mask(rank)] = rank
    return holders


def test_every_index_of_random_layouts():
    for rng in seeded(400):
        shape = random_shape(rng, 500)
        described = random_layout(rng, shape, rng.choice((1, 4, 7, 12, 24)), rng.random() < 0.2)
        expected = first_holders(described)
        indices = np.ix_(*(np.arange(n) - rng.choice((0, n)) for n in shape))
        np.testing.assert_array_equal(described.layout.owner(shape, *indices), expected, strict=True)
        if expected.size:
            index = tuple(rng.randrange(-n, n) for n in shape)
            assert type(rank := described.layout.owner(shape, *index)) is int
            assert rank == expected[index]


def test_boxes_that_no_straight_line_divides():
    boxes = dict(enumerate([np.s_[:1, :2], np.s_[:2, 2:], np.s_[2:, 1:], np.s_[1:, :1], np.s_[1:2, 1:2]]))
    found = hp.Layout.from_boxes(boxes).owner((3, 3), *np.indices((3, 3)))
    assert found.tolist() == [[0, 0, 1], [3, 4, 1], [3, 2, 2]]


def test_huge_meshes_and_narrow_dtypes():
    layout = hp.Layout(hp.Mesh({"x": 2**40}), "x")
    assert layout.owner(2**62, np.array([2**62 - 1, 2**22], "u8")).tolist() == [2**40 - 1, 1]
    assert layout.owner(2**62, np.int8(-128)) == 2**40 - 1
    assert layout.owner(5, []).shape == (0,)


@pytest.mark.parametrize(
    ("indices", "error", "words"),
    [
        ((0,), hp.IndexingError, "each of the 2 dimensions"),
        ((0, [1, 3]), hp.IndexingError, "Index 3 is out of range for dimension 1"),
        ((-5, 0), hp.IndexingError, "Index -5"),
        ((2**70, 0), hp.IndexingError, "out of range"),
        (([0, 1], [0, 1, 2]), hp.IndexingError, "broadcast"),
        *(((index, 0), hp.UnsupportedError, "are integers") for index in (1.0, [True], None, slice(2))),
    ],
)
def test_bad_indices(indices, error, words):
    with pytest.raises(error, match=words):
        hp.Layout(hp.Mesh({"x": 2}), "x").owner((4, 3), *indices)


@pytest.mark.mpi
def test_tensors_of_indices(world):
    for rng in sampled(30):
        draw, shape = np.random.default_rng(rng.getrandbits(32)), (11, 7, 5)
        described = random_layout(rng, shape, 12)
        forms = rng.choice([[(23,)] * 3, [(6, 1), (4,), ()], [(), (), ()], [(0,), (1,), ()]])
        indices = [draw.integers(-n, n, form) for n, form in zip(shape, forms, strict=True)]
        given = [spread(rng, x, world) if not at or rng.random() < 0.6 else x for at, x in enumerate(indices)]
        result = described.layout.owner(shape, *given)
        assert isinstance(result, hp.ShardedTensor)
        assert_matches(result, np.asarray(first_holders(described)[tuple(indices)]))


@pytest.mark.mpi
def test_a_bad_index_on_one_rank_raises_on_all(world):
    rows = hp.Layout(world.mesh("x"), "x")
    t = hp.distribute(np.arange(10), rows)
    for other in (0, t.redistribute(hp.Layout(rows.mesh, hp.Cyclic("x")))):
        with pytest.raises(hp.IndexingError, match="Index 9 is out of range"):
            rows.owner((9, 10), t, other)
    with pytest.raises(hp.UnsupportedError, match="float64"):
        rows.owner(10, t / 2)
    if world.size > 1:
        with pytest.raises(hp.MismatchError):
            rows.owner(10 + world.rank, t)
    assert np.array_equal(rows.owner(10, t).local, np.full(t.local.shape, world.rank))
