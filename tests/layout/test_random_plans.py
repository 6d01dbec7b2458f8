"""Random plans, run in NumPy and compared with the owner map."""

import json
import pickle

import numpy as np
from hypothesis import given, note, settings
from hypothesis import strategies as st
from layout.executor import FEW_RANKS, RANDOMS, RANK_COUNTS, assert_shards, execute, shards_of, traffic
from owner_map import numbered, random_layout, random_pair, random_reshape, random_shape

import hpcparallel as hp
from hpcparallel.layout.layout import from_json, to_json
from hpcparallel.layout.planner.reshape import layout_after_reshape


def check_move(src, dst, ranks):
    note(f"{src} to {dst}")
    whole = numbered(src.shape)
    plan = hp.plan(src.shape, src.layout, dst.layout, new_shape=dst.shape)
    results = execute(plan, shards_of(src, whole), range(ranks + 1))
    assert_shards(results, dst, whole.reshape(dst.shape))
    lacking = [(dst.mask(rank).ravel() & ~src.mask(rank).ravel()).sum() for rank in range(ranks)]
    moved = traffic(plan, ranks)
    assert moved.sum(axis=0).tolist() == lacking
    costs = plan.costs("int16")
    assert (costs.traffic, costs.messages, costs.exact) == (2 * sum(lacking), np.count_nonzero(moved), True)


@settings(max_examples=200)
@given(RANDOMS, RANK_COUNTS)
def test_index_and_local_shape_agree_with_the_owner_map(rng, ranks):
    shape = random_shape(rng)
    described, whole = random_layout(rng, shape, ranks, rng.random() < 0.2), numbered(shape)
    note(described)
    for rank in range(ranks + 1):
        shard = whole[described.layout.index(shape, rank)]
        assert shard.shape == described.layout.local_shape(shape, rank)
        if rank in described.ranks:
            np.testing.assert_array_equal(shard, whole[described.index(rank)], strict=True)
        else:
            assert shard.size == 0
    largest = max(described.mask(rank).sum() for rank in described.ranks)
    assert described.layout.place(shape).largest() == largest


@settings(max_examples=180)
@given(RANDOMS, RANK_COUNTS)
def test_each_rank_receives_exactly_what_it_lacks(rng, ranks):
    check_move(*random_pair(rng, random_shape(rng), ranks), ranks)


@settings(max_examples=150)
@given(RANDOMS, RANK_COUNTS)
def test_reshape_moves_exactly_what_is_lacking(rng, ranks):
    shape = random_shape(rng)
    check_move(*random_pair(rng, shape, ranks, new_shape=random_reshape(rng, shape)), ranks)


@settings(max_examples=150)
@given(RANDOMS, FEW_RANKS, st.sampled_from([(True, False), (True, False), (False, True), (True, True)]))
def test_pending_sums_keep_their_value(rng, ranks, partial):
    shape = random_shape(rng)
    new_shape = random_reshape(rng, shape) if rng.random() < 0.2 else shape
    src, dst = random_pair(rng, shape, ranks, new_shape=new_shape, partial=partial)
    note(f"{src} to {dst}")
    values = np.random.default_rng(0)
    addends = {at: values.integers(1, 10**6, shape) for at in sorted(set(src.addends.values()))}
    shards = {rank: np.array(addends[src.partial_coords(rank)][src.index(rank)]) for rank in src.ranks}
    plan = hp.plan(shape, src.layout, dst.layout, new_shape=new_shape)
    results = execute(plan, shards, range(ranks))
    moved, costs = traffic(plan, ranks), plan.costs("u1")
    assert (costs.traffic, costs.messages) == (moved.sum(), sum(map(len, map(plan.receives, range(ranks)))))
    if (src.layout, shape) == (dst.layout, new_shape):
        assert all(np.array_equal(results[rank], shards[rank]) for rank in shards)
        assert not moved.any()
        return
    total = np.reshape(sum(addends.values()), new_shape)
    assert set(results) == {rank for rank in dst.ranks if not any(dst.partial_coords(rank))}
    for rank, result in results.items():
        np.testing.assert_array_equal(result, total[dst.index(rank)], strict=True)


@settings(max_examples=100)
@given(RANDOMS, RANK_COUNTS)
def test_the_default_layout_of_a_reshape_fits_its_shape(rng, ranks):
    shape = random_shape(rng)
    new_shape, src = random_reshape(rng, shape), random_layout(rng, shape, ranks)
    note(f"{src} as {new_shape}")
    layout, whole = layout_after_reshape(src.layout, shape, new_shape), numbered(shape)
    plan = hp.plan(shape, src.layout, layout, new_shape=new_shape)
    for rank, result in execute(plan, shards_of(src, whole), range(ranks)).items():
        np.testing.assert_array_equal(result, whole.reshape(new_shape)[layout.index(new_shape, rank)])


@settings(max_examples=100)
@given(RANDOMS, RANK_COUNTS)
def test_layouts_survive_json_repr_and_pickle(rng, ranks):
    layout = random_layout(rng, random_shape(rng), ranks, rng.random() < 0.3).layout
    names = {name: getattr(hp, name) for name in ("Blocks", "Cyclic", "Layout", "Mesh", "Segments")}
    for copy in (
        from_json(json.loads(json.dumps(to_json(layout)))),
        eval(repr(layout), {"np": np, **names}),
        pickle.loads(pickle.dumps(layout)),
    ):
        assert copy == layout
        assert hash(copy) == hash(layout)
