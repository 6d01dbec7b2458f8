"""MindSpore's cases as plans, and the exported operator lists run in NumPy."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, note, settings
from layout.executor import FEW_RANKS, RANDOMS
from owner_map import factored, numbered, random_reshape

import hpcparallel as hp
from hpcparallel.layout.mindspore import fuse_operators, infer_shapes, transform_operators


@pytest.fixture(scope="module")
def cases(test_data):
    cases = [json.loads(line) for line in (test_data / "mindspore_cases.jsonl").read_text().splitlines()]
    assert len(cases) == 150
    return cases


def shards_of(triple, dev_list):
    dev_matrix, tensor_map, shape = triple
    shards = {}
    for rank, coords in zip(dev_list, np.ndindex(*dev_matrix), strict=True):
        shard = numbered(shape)
        for dim, entry in enumerate(tensor_map):
            for place in entry if isinstance(entry, tuple) else [entry]:
                if place != -1:
                    shard = np.split(shard, dev_matrix[-1 - place], dim)[coords[-1 - place]]
        shards[rank] = shard
    return shards


def run(lists, shards):
    """Run all ranks' lists in step. Return the shards, the elements received and each step's shape."""
    assert len({tuple(name for name, _ in operators) for operators in lists.values()}) == 1
    received, shapes = 0, []
    for step in zip(*lists.values(), strict=True):
        operators, before, shards = dict(zip(lists, step, strict=True)), shards, {}
        for rank, (name, ints) in operators.items():
            own = before[rank]
            if name in ("AllConcat", "AllGather"):
                assert rank in ints[:-1]
                assert all(operators[peer] == operators[rank] for peer in ints[:-1])
                shards[rank] = np.concatenate([before[peer] for peer in ints[:-1]], ints[-1])
                received += shards[rank].size - own.size
            elif name == "StridedSlice":
                shards[rank] = own[tuple(slice(*bounds) for bounds in np.reshape(ints, (3, -1)).T)]
            elif name == "Split":
                shards[rank] = np.split(own, ints[1], ints[0])
            else:
                shards[rank] = np.concatenate(own, *ints) if name == "Concat" else own.reshape(ints)
        shapes.append((shards[rank][0] if name == "Split" else shards[rank]).shape)
    return shards, received, shapes


def check_lists(lists, src, dst, dev_list):
    start = shards_of(src, dev_list)
    results, received, shapes = run(lists, start)
    for rank, expected in shards_of(dst, dev_list).items():
        assert results[rank].shape == expected.shape
        assert (results[rank] == expected).all()
    assert infer_shapes(lists[dev_list[0]], start[dev_list[0]].shape) == shapes
    return received


def check_export(src, dst, dev_list, fuse):
    lists = {rank: transform_operators(src, dst, dev_list, rank, fuse=fuse) for rank in dev_list}
    gathering = {"AllConcat"} if fuse else {"AllGather", "Split", "Concat"}
    assert {name for name, _ in lists[dev_list[0]]} <= {"Reshape", "StridedSlice"} | gathering
    json.dumps(list(lists.values()))
    return check_lists(lists, src, dst, dev_list)


def test_plans_move_the_lower_bound(cases):
    for case in cases:
        src, dst = (hp.mindspore.layout(*case[side][:2], case["dev_list"]) for side in ("from", "to"))
        plan = hp.plan(case["from"][2], src, dst, new_shape=case["to"][2])
        for transfers in (plan.receives, plan.sends):
            total = sum(transfer.size for rank in case["dev_list"] for transfer in transfers(rank))
            assert total == case["lower_bound"], case["id"]


def test_exports_are_right_and_move_no_more_than_mindspore(cases):
    for case in cases:
        received = check_export(case["from"], case["to"], case["dev_list"], fuse=True)
        assert case["lower_bound"] <= received <= case["ms"]["recv_elems"], case["id"]


def test_the_passes_take_mindspores_own_lists(cases):
    for case in (case for case in cases if case["ms"]["ops"]):
        start = shards_of(case["from"], case["dev_list"])
        listed = zip(case["dev_list"], case["ms"]["ops"], strict=True)
        lists = {rank: fuse_operators(operators, start[rank].shape) for rank, operators in listed}
        assert check_lists(lists, case["from"], case["to"], case["dev_list"]) == case["ms"]["recv_elems"]


def random_triple(rng, shape, ranks):
    dev_matrix = factored(rng, ranks, rng.randint(1, 4))
    entries, left = [() for _ in shape], list(shape)
    for place in rng.sample(range(len(dev_matrix)), len(dev_matrix)):
        fitting = [dim for dim in range(len(shape)) if left[dim] % dev_matrix[-1 - place] == 0]
        if fitting and rng.random() < 0.8:
            dim = rng.choice(fitting)
            entries[dim] += (place,)
            left[dim] //= dev_matrix[-1 - place]
    return [dev_matrix, [entry if len(entry) > 1 else (*entry, -1)[0] for entry in entries], shape]


@settings(max_examples=100)
@given(RANDOMS, FEW_RANKS)
def test_exports_on_any_dev_list(rng, ranks):
    shape = factored(rng, ranks * rng.choice((1, 2, 6, 12, 35)), rng.randint(1, 4))
    shape = rng.choices([shape, (), (0, *shape)], (30, 1, 1))[0]
    new_shape = random_reshape(rng, shape) if rng.random() < 0.4 else shape
    src, dst = random_triple(rng, shape, ranks), random_triple(rng, new_shape, ranks)
    dev_list = rng.sample(range(100), ranks)
    note(f"{src} to {dst} on {dev_list}")
    assert check_export(src, dst, dev_list, fuse=True) == check_export(src, dst, dev_list, fuse=False)
    layout, whole = hp.mindspore.layout(*src[:2], dev_list), numbered(shape)
    for rank, shard in shards_of(src, dev_list).items():
        np.testing.assert_array_equal(whole[layout.index(shape, rank)], shard)


def test_the_encodings():
    columns, rows = [[4], [-1, 0], [8, 12]], [[4], [0, -1], [8, 12]]
    cut = ("StridedSlice", [4, 0, 6, 12, 1, 1])
    assert transform_operators(columns, rows, [7, 1, 5, 3], 5) == [("AllConcat", [7, 1, 5, 3, 1]), cut]
    unfused = [("AllGather", [7, 1, 5, 3, 0]), ("Split", [0, 4]), ("Concat", [1]), cut]
    assert transform_operators(columns, rows, [7, 1, 5, 3], 5, fuse=False) == unfused
    assert transform_operators(rows, rows, range(4), 0) == []


def test_fusing_and_the_size_1_shortcut():
    gather = [("AllGather", [4, 2, 0]), ("Split", [0, 2]), ("Concat", [2])]
    fused, flatten = ("AllConcat", [4, 2, 2]), ("Reshape", [30])
    shortcut = [("Reshape", [3, 5]), ("AllConcat", [4, 2, 0]), flatten]
    assert fuse_operators([*gather, flatten], (1, 1, 3, 5)) == shortcut
    assert fuse_operators([*gather, flatten], (1, 3, 1, 5)) == [fused, flatten]
    assert fuse_operators([*gather, flatten]) == [fused, flatten]
    assert fuse_operators(gather, (1, 1, 3, 5)) == [fused]
    assert fuse_operators([*gather, flatten, ("Cast", [])], (1, 1, 3, 5)) == [fused, flatten, ("Cast", [])]
    other_split = [("Split", [0, 3]), ("Concat", [1])]
    assert fuse_operators([gather[0], *other_split]) == [("AllConcat", [4, 2, 0]), *other_split]


def test_sizes_past_32_bits():
    shape = [2**20, 2**20]
    operators = transform_operators([[4], [0, -1], shape], [[4], [0], [math.prod(shape)]], range(4), 1)
    assert operators == [("Reshape", [2**38])]


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (("Reshape", [5]), "multiply to 12"),
        (("AllConcat", [0, 1, 2]), "no axis 2"),
        (("AllConcat", [0]), "wrong number"),
        (("Split", [1, 2]), "2 equal pieces"),
        (("Concat", [0]), "must follow each Split"),
        (("StridedSlice", [0, 0, 5, 3, 1, 1]), "0:5:1"),
        (("Cast", []), "not in"),
        ("Reshape", "is a pair"),
    ],
)
def test_a_step_that_cannot_run_is_named(operator, message):
    with pytest.raises(hp.ArgumentError, match=message):
        infer_shapes([operator], (4, 3))


@pytest.mark.parametrize(
    ("src", "dev_list", "message"),
    [
        ([[4], [0, -1], [8, 9]], range(4), "72 elements"),
        ([[2, 2], [0, 0], [8, 8]], range(4), "twice"),
        ([[2, 2], [2, 0], [8, 8]], range(4), "lacks"),
        ([[2, 2], [-2, 0], [8, 8]], range(4), "at least -1"),
        ([[4], [0, -1], [2, 32]], range(4), "doesn't divide by 4"),
        ([[4], [0], [8, 8]], range(4), "1 entries"),
        ([[8], [0, -1], [8, 8]], range(4), "8 positions, but 4 ranks"),
        ([[4], [0, -1], [8, 8]], [0, 1, 1, 2], "repeated"),
        ([[4], [0, -1], [8, 8]], [1, 2, 3, 4], "Rank 0 is not in dev_list"),
        ([[4], [0, -1]], range(4), "dev_matrix, tensor_map, shape"),
        ([4, 0, [64]], range(4), "must be lists"),
    ],
)
def test_bad_layouts_are_refused_on_either_side(src, dev_list, message):
    good = [[4], [-1, 0], [8, 8]]
    with pytest.raises(hp.LayoutError, match=message):
        transform_operators(src, good, dev_list, 0)
    with pytest.raises(hp.LayoutError):
        transform_operators(good, src, dev_list, 0)
