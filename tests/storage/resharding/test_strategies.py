"""MindSpore's strategy files, against shards whose indices are spelled out for each rank."""

import json

import numpy as np
import pytest
from checkpoints import assert_same_tensors, contents, llama, read, shards, write

import hpcparallel as hp

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]

WHOLE, STEP = np.arange(24 * 12, dtype="f4").reshape(24, 12), np.array([7], "i4")


def item(dev_matrix, tensor_map, step=0, size=0, **more):
    optimizer = {"opt_weight_shard_step": step, "opt_weight_shard_size": size}
    return {"dev_matrix": dev_matrix, "tensor_map": tensor_map, "field": 0} | optimizer | more


def blocks(rows, columns):
    """Each rank's shard, given which block of rows and which of columns it has."""
    return [
        np.split(np.split(WHOLE, max(rows) + 1)[row], max(columns) + 1, 1)[column]
        for row, column in zip(rows, columns, strict=True)
    ]


CASES = [
    (item([2, 2], [1, 0]), blocks([0, 0, 1, 1], [0, 1, 0, 1])),
    (item([2, 3], [0, 1]), blocks([0, 1, 2, 0, 1, 2], [0, 0, 0, 1, 1, 1])),
    (item([2, 4], [-1, 0]), blocks([0] * 8, [0, 1, 2, 3] * 2)),
    (item([3, 2], [0, -1], 2, -1), blocks([0, 3, 1, 4, 2, 5], [0] * 6)),
    (item([4, 2], [-1, 0], 2, 2), blocks([0, 0, 1, 1] * 2, [0, 1] * 4)),
    (item([2, 4], [1, -1], 1, 2), blocks([0, 1, 0, 1, 2, 3, 2, 3], [0] * 8)),
    (item([2, 2, 2], [-1, 1], 1, 4), blocks([0, 1, 0, 1, 2, 3, 2, 3], [0, 0, 1, 1] * 2)),
    (item([2, 3], [-1, -1], 1, 2), blocks([0, 1] * 3, [0] * 6)),
    (item([2, 1, 2], [2, -1], 1, 4), blocks([0, 1, 2, 3], [0] * 4)),
    (item([2, 2], [[0, 1], -1]), blocks([0, 2, 1, 3], [0] * 4)),
    (item([3], [0, -1], param_split_shape=[4, 15, 5], indices_offset=[0, 4, 19]), np.split(WHOLE, [4, 19])),
]


def save(folder, items, ranks=()):
    for rank, tensors in enumerate(ranks):
        write(folder / f"rank_{rank}/net-3_10.safetensors", tensors)
    folder.with_suffix(".json").write_text(json.dumps({"current_stage": 0, "parallel_layout_item": items}))
    return folder.with_suffix(".json")


def assert_ranks(folder, expected):
    assert len(contents(folder)) == len(expected)
    for rank, tensors in enumerate(expected):
        assert_same_tensors(read(folder / f"rank_{rank}/checkpoint_{rank}.safetensors"), tensors)


@pytest.mark.parametrize(("before", "after"), list(zip(CASES, CASES[1:] + CASES[:1], strict=True)))
def test_between_device_counts_with_optimizer_sharding(shared_path, once, before, after):
    src, dst = shared_path / "in", shared_path / "out"
    old = once(save, src, {"a-w": before[0]}, [{"a-w": shard, "step": STEP} for shard in before[1]])
    hp.reshard(src, dst, src_rules=old, dst_rules=once(save, dst, {"a-w": after[0]}), max_buffer=1000)
    assert_ranks(dst, [{"a-w": shard, "step": STEP} for shard in after[1]])


def test_merged_pipeline_stages(shared_path, once):
    tensors, src, dst = (
        {"a-w": WHOLE, "tied": -WHOLE, "step": STEP},
        shared_path / "one.safetensors",
        shared_path / "out",
    )
    items = {"0-tied": item([2], [0, -1]), "1-tied": item([2], [-1, 0]), "1-a-w": item([1], [-1, -1])}
    once(write, src, tensors)
    strategy = once(save, dst, items)
    hp.reshard(src, dst, dst_rules=strategy)
    first = [{"tied": part, "step": STEP} for part in np.split(-WHOLE, 2)]
    assert_ranks(dst, first + [tensors | {"tied": part} for part in np.split(-WHOLE, 2, 1)])
    hp.reshard(dst, shared_path / "back.safetensors", src_rules=strategy)
    assert_same_tensors(read(shared_path / "back.safetensors"), tensors)


def test_from_a_strategy_without_redundant_copies_to_rules(shared_path, once):
    tensors, config = llama(layers=1, vocabulary=38)
    cut = "model.embed_tokens.weight"
    ranks = [tensors | {cut: tensors[cut][:19]}, {cut: tensors[cut][19:]}, {}, {}]
    strategy, dst = (
        once(save, shared_path / "in", {cut: item([2, 2], [0, -1])}, ranks),
        shared_path / "{tp}.safetensors",
    )
    hp.reshard(
        shared_path / "in", dst, src_rules=strategy, dst_mesh={"tp": 4}, rules="llama", heads=12, kv_heads=2
    )
    for path, expected in shards(tensors, config, dst, {"tp": 4}):
        assert_same_tensors(read(path), expected)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({}, "no parallel_layout_item"),
        ({"v": item([2], [0, -1])}, "lists none of the checkpoint's tensors"),
        ({"w": {"dev_matrix": [2]}}, "for 'w': An entry needs"),
        ({"w": item([2], [1, -1])}, "names an axis twice, or one that dev_matrix"),
        ({"w": item([2], [-1, -1, 0])}, "describes 3 dimensions"),
        ({"w": item([5], [0, -1])}, "doesn't divide by the 5"),
        ({"w": item([4], [-1, -1], 1, 3)}, "doesn't fit the 4 replicas"),
        ({"w": item([2, 2], [0, -1], 1, 2)}, "the replicas are 2 ranks apart"),
        ({"w": item([2], [0, -1], field=3)}, "cut by field"),
        ({"w": item([2], [0, -1], param_split_shape=[5, 5])}, "covers 10 indices"),
        ({"w": item([2], [0, -1]), "v": item([3], [0])}, "different counts"),
        ({"0-w": item([2], [0, -1]), "2-v": item([2], [0])}, "with some missing"),
        ({"w": item([1 << 40, 1 << 40], [-1, -1])}, "65,536"),
    ],
)
def test_a_strategy_that_cant_work_is_explained(shared_path, once, items, message):
    once(write, shared_path / "one.safetensors", {"w": WHOLE})
    with pytest.raises(hp.Error, match=message):
        hp.reshard(
            shared_path / "one.safetensors",
            shared_path / "out",
            dst_rules=once(save, shared_path / "s", items),
        )


def test_rank_folders_that_dont_fit_the_strategy(shared_path, once):
    src, dst = shared_path / "in", shared_path / "one.safetensors"
    ranks = [{"w": part, "step": STEP + rank} for rank, part in enumerate(np.split(WHOLE, 4))]
    for count, message in [
        (2, "there is also .*rank_2"),
        (6, "2 of the 6 shards are missing"),
        (4, "'step' differ"),
    ]:
        with pytest.raises(hp.Error, match=message):
            hp.reshard(src, dst, src_rules=once(save, src, {"w": item([count], [0, -1])}, ranks))
    once(write, src / "rank_1/net-4_10.safetensors", ranks[1])
    with pytest.raises(hp.ArgumentError, match="rank_1 has 2 files"):
        hp.reshard(src, dst, src_rules=src.with_suffix(".json"))
