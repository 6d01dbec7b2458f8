"""Plans with known answers: their MPI calls, their senders, and their cost on many ranks."""

import math

import numpy as np
import pytest
from layout.executor import calls, execute, traffic
from memory_use import peak_bytes
from owner_map import numbered

import hpcparallel as hp
from hpcparallel import Blocks, Cyclic, Layout, Mesh, Segments
from hpcparallel.layout.planner.reshape import layout_after_reshape


def line(ranks, *entries, **options):
    ranks = range(ranks) if isinstance(ranks, int) else ranks
    return Layout(Mesh({"x": len(ranks)}, ranks=ranks), *entries, **options)


def grid(*entries, x=2, y=3, **options):
    return Layout(Mesh({"x": x, "y": y}), *entries, **options)


def moved(whole, src, dst, new_shape=None):
    plan = hp.plan(whole.shape, src, dst, new_shape=new_shape)
    shards = {rank: whole[src.index(whole.shape, rank)] for rank in src.mesh.ranks}
    results = execute(plan, shards, range(16))
    return [results[rank] for rank in dst.mesh.ranks]


def assert_all_equal(results, expected):
    for result, shard in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, shard, strict=True)


@pytest.mark.parametrize(
    ("src", "dst", "expected"),
    [
        (line([2]), line(4), ["Bcast"]),
        (line([5]), line(4), ["Bcast"]),
        (line(4, "x"), line(4), ["Allgather"]),
        (line(4, Cyclic("x")), line([3, 1, 2, 0]), ["Allgather"]),
        (Layout.from_boxes({0: np.s_[:5], 1: np.s_[5:, :2], 2: np.s_[5:, 2:]}), line(3), ["Allgather"]),
        (grid("x", "y"), grid("x"), ["Allgather"]),
        (grid(("x", "y")), grid("x"), ["Allgather"]),
        (line(4, "x"), line(4, None, "x"), ["Alltoall"]),
        (line(6, "x"), grid(None, ("y", "x")), ["Alltoall"]),
        (grid("x", "y"), grid("x", None, "y"), ["Alltoall"]),
        (line(4, partial="x"), line(4), ["Allreduce"]),
        (grid("x", partial="y"), grid("x"), ["Allreduce"]),
        (line(4, partial="x"), line(4, None, Cyclic("x")), ["Reduce_scatter"]),
        (grid("x", partial="y"), grid(("x", "y")), ["Reduce_scatter"]),
        (grid("x", partial="y"), grid(), ["Reduce_scatter", "Allgather"]),
        (line(4, partial="x"), line([4, 5], "x"), ["Reduce_scatter", None]),
        (line(4, "x"), line(4, "x"), [None]),
        (line(4), line(4, "x"), [None]),
        (line(4, "x"), line(6), [None]),
        (line(2), line(6), [None]),
        (grid(("x", "y")), grid("y"), [None]),
        (grid("x", "y"), grid("y", "x"), [None]),
    ],
    ids=repr,
)
def test_collectives_are_recognised_and_explained(src, dst, expected):
    plan = hp.plan((13, 11, 7), src, dst)
    assert calls(plan) == expected
    named = ("Bcast", "Allgather", "Alltoall", "Reduce_scatter", "Allreduce")
    assert {name for name in named if name in plan.explain("f4")} == set(expected) - {None}


@pytest.mark.parametrize(
    ("src", "dst"),
    [
        (line(2), line(range(2, 10))),
        (line(4), line(range(4, 12), "x")),
        (line(4), line(16)),
        (grid("x", x=2, y=4), line(range(8, 16), "x")),
        (grid("x", x=2, y=4), line(range(8, 16), None, "x")),
        (grid("x", x=4, y=4), grid(x=4, y=4)),
        (grid("x", x=4, y=4), grid(None, "x", x=4, y=4)),
        (grid("x", x=4, y=4), grid("y", x=4, y=4)),
        (grid("x", x=2, y=8), grid(None, "y", x=2, y=8)),
        (Layout.from_boxes(dict.fromkeys(range(3), np.s_[:])), line(range(3, 9), "x")),
    ],
    ids=repr,
)
def test_replicas_share_the_sending(src, dst):
    moves = traffic(hp.plan((48, 48), src, dst), 16)
    sent = moves.sum(axis=1)[list(src.mesh.ranks)]
    assert sent.max() < sent.mean() + moves.max()


def test_the_nearest_replica_sends():
    plan = hp.plan((12,), grid("x"), grid())
    assert [[transfer.peer for transfer in plan.receives(rank)] for rank in range(6)] == [
        [3], [4], [5], [0], [1], [2]
    ]  # fmt: skip


def test_flattening_rows_with_an_empty_shard():
    whole = numbered((6, 256))
    rows = line(4, Blocks("x", sizes=[2, 2, 2, 0]))
    assert_all_equal(moved(whole, rows, line(4, "x"), -1), np.array_split(whole.ravel(), 4))


@pytest.mark.parametrize("before", range(3))
@pytest.mark.parametrize("after", range(3))
def test_empty_shards_keep_their_other_dimensions(before, after):
    whole = numbered((2, 2, 3))
    results = moved(whole, line(3, *[None] * before, "x"), line(3, *[None] * after, "x"))
    assert_all_equal(results, np.array_split(whole, 3, after))


def test_fused_weights_from_8_shards_to_4():
    for sizes in ([32, 8, 8], [16, 16]):
        whole = numbered((sum(sizes), 3))
        segments = np.split(whole, np.cumsum(sizes)[:-1])
        expected = [np.concatenate([np.split(part, 4)[rank] for part in segments]) for rank in range(4)]
        assert_all_equal(moved(whole, line(8, Segments("x", sizes)), line(4, Segments("x", sizes))), expected)


def test_between_meshes_without_a_gather():
    whole, square = numbered((4, 4)), grid("x", "y", y=2)
    assert_all_equal(moved(whole, square, line(4, "x")), np.array_split(whole, 4))
    assert traffic(hp.plan((4, 4), square, line(4, "x")), 4).sum() == 8
    assert_all_equal(moved(whole, line(2, "x"), line([2, 3, 4], "x")), np.array_split(whole, 3))
    assert traffic(hp.plan((4, 4), line(2, "x"), line([2, 3, 4], "x")), 5).sum() == 16


def test_counts_do_not_overflow():
    shape = (6505535, 363, 7, 7)
    rows, columns = ([len(part) for part in np.array_split(np.empty(n, "V0"), 32)] for n in shape[:2])
    expected = np.outer(rows, columns) * 49 * (1 - np.eye(32, dtype=int))
    plan = hp.plan(np.array(shape, np.int32), line(32, "x"), line(32, None, "x"))
    np.testing.assert_array_equal(traffic(plan, 32), expected)
    assert plan.costs("f8").traffic == 8 * expected.sum()


def test_a_reshape_that_keeps_cuts_with_their_data_moves_nothing():
    src = grid("x", "y")
    for new_shape in [(2, 4, 6, 5), (8, 30), (8, 3, 2, 5), (1, 8, 6, 5, 1)]:
        dst = layout_after_reshape(src, (8, 6, 5), new_shape)
        assert not traffic(hp.plan((8, 6, 5), src, dst, new_shape=new_shape), 6).any()


@pytest.mark.parametrize(("before", "after"), [(64, 5), (1, 1), (499, 500), (3, 10007)])
def test_block_cyclic_plans_stay_arithmetic(before, after):
    period = math.lcm(4 * before, 6 * after)
    periods, rest = divmod(10**12, period)
    plan = hp.plan(10**12, line(4, Cyclic("x", block=before)), line(6, Cyclic("x", block=after)))
    received, peak = peak_bytes(lambda: plan.receives(1))
    wanted = np.flatnonzero(np.arange(period) // after % 6 == 1)
    sizes = np.bincount(wanted // before % 4, periods + (wanted < rest), minlength=4)
    assert {t.peer: t.size for t in received} == {p: sizes[p] for p in (0, 2, 3) if sizes[p]}
    assert peak < 50_000


def test_an_index_is_a_slice_wherever_one_can_be():
    assert line(3, Segments("x", [3, 3, 3])).index(9, 1) == np.s_[1:8:3,]
    assert line(2, Segments("x", [2, 2, 1, 1])).index(6, 1) == np.s_[1:4:2,]
    assert line(2, Segments("x", [2, 2, 1, 1])).index(6, 0)[0].tolist() == [0, 2, 4, 5]


@pytest.mark.parametrize(
    ("dst", "peers"),
    [
        (lambda n: line(range(1, n + 1), "x"), lambda n: [5]),
        (lambda n: line(range(n - 1, -1, -1), "x"), lambda n: [n - 7]),
        (lambda n: grid("x", x=n // 4, y=4), lambda n: [4, 5, 7]),
        (lambda n: grid("y", x=2, y=n // 2, partial="x"), lambda n: [12, 13]),
    ],
)
def test_a_rank_never_lists_the_whole_job(dst, peers):
    ranks = 2**40
    plan = hp.plan(8 * ranks, line(ranks, "x"), dst(ranks))
    assert [transfer.peer for transfer in plan.receives(6)] == peers(ranks)
    assert 0 < len(plan.sends(6)) < 5


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (lambda n: hp.plan(8 * n, line(n), line(range(n, 2 * n), "x")), [8]),
        (lambda n: hp.plan(8 * n, line(n), grid("y", x=2, y=n // 2)), []),
        (lambda n: hp.plan(8 * n, grid("x", x=2, y=n), line(range(2 * n, 3 * n), "x")), [8]),
        (lambda n: hp.plan(8 * n, grid("y", x=n, y=2), grid("x", x=n, y=2)), [8]),
        (lambda n: hp.plan((8, n), line(n, None, "x"), line(n, "x"), new_shape=-1), [1] * 8),
        (lambda n: hp.plan((3, n), line(n, None, "x"), line(n // 2, "x"), new_shape=(-1, 6)), [1] * 3),
    ],
)
def test_a_sender_never_looks_through_the_whole_job(make, sizes):
    plan = make(2**40)
    assert [transfer.size for transfer in plan.sends(6)] == sizes
    for transfer in plan.sends(6):
        assert 6 in [received.peer for received in plan.receives(transfer.peer)]


def test_a_box_may_end_in_an_ellipsis():
    assert Layout.from_boxes({0: np.s_[:2, ...], 1: np.s_[2:, ...]}).index((3, 2), 1) == np.s_[2:3, 0:2]


def test_costs_of_rows_to_columns():
    costs = hp.plan((8192, 8192), line(4, "x"), line(4, None, "x")).costs("f4", max_buffer=1 << 20)
    size = 4 * math.prod((8192, 8192))
    assert (costs.traffic, costs.messages, costs.exact) == (size * 3 // 4, 12, True)
    assert costs.peak_memory == size // 2 + (1 << 20)
    assert (costs.gathered_traffic, costs.gathered_peak_memory) == (3 * size, size + size // 2)


def test_an_allreduce_counts_as_a_reduce_scatter_and_an_allgather():
    assert traffic(hp.plan(1001, line(64, partial="x"), line(64)), 64).sum() == 2 * 63 * 1001


def test_costs_of_a_large_job_are_counted_or_marked_as_estimates(monkeypatch):
    plan = hp.plan((64, 64, 64), grid("x", "y", x=32, y=32), grid("x", None, "y", x=32, y=32))
    counted = plan.costs("u1")
    assert (counted.traffic, counted.messages, counted.exact) == (64**3 * 31 // 32, 1024 * 31, True)
    monkeypatch.setattr("hpcparallel.layout.planner.costs._WORK_LIMIT", 500)
    assert "messages     about 31,744" in plan.explain("u1")
