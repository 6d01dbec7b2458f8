"""The transposes of random plans, run in NumPy."""

import pickle

import numpy as np
import pytest
from hypothesis import given, note, settings
from layout.executor import FEW_RANKS, RANDOMS, by_collective, calls, pack, positions, traffic
from owner_map import random_pair, random_reshape, random_shape

import hpcparallel as hp
from hpcparallel.layout.planner.move import Summation
from hpcparallel.layout.shapes import c_strides

STALE = 10**9


def by_transfers(move, shards):
    """Run a move on targets that hold stale values, as the exchange would."""
    results = {}
    for rank in move.target.mesh.ranks:
        result = np.full(move.target.local_shape(rank), 0 if move.clears else STALE)
        strides = c_strides(move.index_map.target_shape(result.shape))
        pairs = [(kept, kept)] if (kept := move.keeps(rank)).size else []
        for got in move.receives(rank):
            pairs += [(next(sent for sent in move.sends(got.peer) if sent.peer == rank), got)]
        for sent, got in pairs:
            places, values = (
                positions(got.target_views(strides), result.size),
                pack(move, sent, shards[got.peer]),
            )
            if move.adds:
                np.add.at(result.reshape(-1), places, values)
            else:
                result.reshape(-1)[places] = values
        results[rank] = result
    return results


def run(plan, shards, prefers_collectives):
    for move in plan.steps:
        is_collective = isinstance(move, Summation) or (move.collective and prefers_collectives)
        shards = (by_collective if is_collective else by_transfers)(move, shards)
    return shards


def dot(some, every):
    return sum(int((shard * every[rank]).sum()) for rank, shard in some.items())


@settings(max_examples=300)
@given(RANDOMS, FEW_RANKS)
def test_the_adjoint_identity_holds_even_if_replicas_differ(rng, ranks):
    shape = random_shape(rng, 500)
    new_shape = random_reshape(rng, shape) if rng.random() < 0.2 else shape
    partial = rng.random() < 0.25, rng.random() < 0.15
    src, dst = random_pair(rng, shape, ranks, new_shape=new_shape, partial=partial)
    note(f"{src} to {dst}")
    values = np.random.default_rng(0)
    x, y = (
        {rank: np.asarray(values.integers(1, 1000, [*map(len, held)])) for rank, held in side.held.items()}
        for side in (src, dst)
    )
    plan = hp.plan(shape, src.layout, dst.layout, new_shape=new_shape)
    back = plan.transposed()
    gradients = run(back, y, rng.random() < 0.5)
    assert {rank: each.shape for rank, each in gradients.items()} == {rank: x[rank].shape for rank in x}
    assert dot(run(plan, x, rng.random() < 0.5), y) == dot(gradients, x)
    assert back.costs("u1").traffic == traffic(back, ranks).sum()
    if "Bcast" not in calls(plan):
        np.testing.assert_array_equal(traffic(back, ranks), traffic(plan, ranks).T)


LINE = hp.Mesh({"x": 64})
ROOT = hp.Layout(hp.Mesh({"x": 1}))
ROWS, COLUMNS, WHOLE = hp.Layout(LINE, "x"), hp.Layout(LINE, None, "x"), hp.Layout(LINE)
ADDENDS = hp.Layout(LINE, partial="x")


@pytest.mark.parametrize(
    ("src", "dst", "expected"),
    [
        (ROWS, COLUMNS, ["Alltoall"]),
        (ROWS, WHOLE, ["Reduce_scatter"]),
        (ADDENDS, ROWS, ["Allgather"]),
        (ADDENDS, WHOLE, ["Allreduce"]),
        (ROOT, ROWS, ["Gather"]),
        (ROWS, ROOT, ["Scatter"]),
        (ROOT, WHOLE, ["Reduce_scatter", "Gather"]),
    ],
)
def test_the_transpose_of_a_collective_is_one(src, dst, expected):
    assert calls(hp.plan((128, 64), src, dst).transposed()) == expected


def test_a_transpose_is_a_value_of_its_own():
    plan = hp.plan((128, 64), WHOLE, ROWS)
    back = plan.transposed()
    assert (back.src, back.dst, back.costs("f4").traffic) == (ROWS, WHOLE, 0)
    assert back != hp.plan((128, 64), ROWS, WHOLE)
    assert back.transposed() is plan
    names = {"plan": hp.plan, "Layout": hp.Layout, "Mesh": hp.Mesh}
    assert pickle.loads(pickle.dumps(back)) == eval(repr(back), names) == back
    assert "none: every rank has what it needs" in back.explain()


def test_a_rank_of_a_million_finds_its_own_part():
    mesh = hp.Mesh({"x": 1000, "y": 1000})
    back = hp.plan(10**6, hp.Layout(mesh, ("x", "y")), hp.Layout(mesh, ("y", "x"))).transposed()
    assert [(each.peer, each.size) for each in back.sends(2001)] == [(1002, 1)]
