"""A recording communicator shows that the calls which `explain` names are the ones made."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hpcparallel as hp
from hpcparallel.comm.exchange import messages, native
from hpcparallel.layout.planner import plans, steps

pytestmark = pytest.mark.mpi

LINE, SQUARE = hp.Mesh({"x": 4}), hp.Mesh({"x": 2, "y": 2})
THIRD = hp.Layout(hp.Mesh({"x": 1}, ranks=[2]))
DATA_CALLS = {"Ibcast", "Iallgather", "Ialltoallv", "Igatherv", "Iscatterv", "Ireduce_scatter_block"}
DATA_CALLS |= {"Iallreduce", "Isend", "Irecv"}


class Recording:
    def __init__(self, comm, calls):
        self.comm, self.calls = comm, calls

    def __getattr__(self, name):
        if name in DATA_CALLS:
            self.calls.add(name)
        return getattr(self.comm, name)


def record_calls(monkeypatch):
    """Return a set that collects the MPI calls which carry tensor data. Argument checks are left out."""
    made = set()

    def recording(start):
        def start_and_record(run, *arguments):
            start(run, *arguments)
            run.comm = Recording(run.comm, made)

        return start_and_record

    for kind in (messages._MessagesRun, native._NativeRun):
        monkeypatch.setattr(kind, "__init__", recording(kind.__init__))
    return made


@pytest.fixture
def apart(world, monkeypatch):
    """A group without shared memory, whose plans use MPI's gathers as those of a large job do."""
    monkeypatch.setenv("HPCPARALLEL_SHARED_MEMORY", "0")
    monkeypatch.setattr(steps, "MIN_RANKS_TO_GATHER", 2)
    plans.cached_plan.cache_clear()
    with hp.Group(world.comm) as group:
        yield group
    plans.cached_plan.cache_clear()


@pytest.mark.parametrize(
    ("side", "src", "dst", "expected"),
    [
        (11, THIRD, hp.Layout(LINE), {"Ibcast"}),
        (11, hp.Layout(LINE, "x"), hp.Layout(LINE), {"Iallgather"}),
        (12, hp.Layout(LINE, "x"), hp.Layout(LINE), {"Iallgather"}),
        (12, hp.Layout(SQUARE, ("y", "x")), hp.Layout(SQUARE), {"Iallgather"}),
        (1009, hp.Layout(LINE, None, "x"), hp.Layout(LINE), {"Iallgather"}),
        (11, hp.Layout(SQUARE, "x", "y"), hp.Layout(SQUARE, "x"), {"Iallgather"}),
        (11, hp.Layout(LINE, "x"), hp.Layout(LINE, None, "x"), {"Ialltoallv"}),
        (1009, hp.Layout(LINE, "x"), hp.Layout(LINE, None, "x"), {"Isend", "Irecv"}),
        (11, hp.Layout(SQUARE, "x", "y"), THIRD, {"Igatherv"}),
        (11, THIRD, hp.Layout(SQUARE, "y", "x"), {"Iscatterv"}),
        (11, hp.Layout(LINE, partial="x"), hp.Layout(LINE, "x"), {"Ireduce_scatter_block"}),
        (11, hp.Layout(SQUARE, "x", partial="y"), hp.Layout(SQUARE, "x"), {"Iallreduce"}),
        (11, hp.Layout(LINE, "x"), hp.Layout(LINE, hp.Cyclic("x")), {"Isend", "Irecv"}),
        (11, hp.Layout(LINE), hp.Layout(LINE, "x"), set()),
    ],
)
def test_explain_names_the_calls_that_are_made(apart, monkeypatch, side, src, dst, expected):
    if apart.size != 4:
        pytest.skip("runs on 4 ranks")
    whole = np.arange(side * side, dtype="f4").reshape(side, side)
    t = hp.distribute(whole, src, group=apart)
    calls = record_calls(monkeypatch)
    moved = t.redistribute(dst)
    assert set().union(*apart.comm.allgather(calls)) == expected
    assert DATA_CALLS & set(re.findall(r"\w+", hp.plan(whole.shape, src, dst).explain("f4"))) == expected
    assert_array_equal(moved.local, whole[moved.index])


def test_broadcast_and_allgather_are_mpis_own_on_one_node_too(world, monkeypatch):
    if world.size == 1:
        pytest.skip("needs two ranks")
    calls = record_calls(monkeypatch)
    world.broadcast(np.zeros(1 << 16))
    assert calls == {"Ibcast"}
    world.allgather(np.zeros(world.rank))
    assert calls == {"Ibcast", "Iallgather"}


@pytest.mark.parametrize("dtype", ["f8", "f2", ">i4"])
@pytest.mark.parametrize("free_padding", [0, 1 << 30])
@pytest.mark.parametrize("axis", [0, 1])
def test_very_uneven_pieces(apart, monkeypatch, dtype, free_padding, axis):
    monkeypatch.setattr(native, "MAX_FREE_PADDING", free_padding)
    monkeypatch.setattr(native, "MAX_ROUND", 1500)
    rank, sizes = apart.rank, [(1, 0, 41, 2)[rank % 4] for rank in range(apart.size)]
    whole = np.moveaxis(np.arange(sum(sizes) * 3).reshape(-1, 3) % 50, 0, axis).astype(dtype, order="C")
    pieces = np.split(whole, np.cumsum(sizes)[:-1], axis)
    assert_array_equal(apart.allgather(pieces[rank], axis), whole, strict=True)
    assert_array_equal(apart.reduce_scatter(whole, axis, sizes=sizes), pieces[rank] * apart.size)
    assert_array_equal(apart.scatter(whole, 0, axis, sizes=sizes), pieces[rank], strict=True)
    joined = apart.alltoall(whole, axis, sizes=sizes)
    assert_array_equal(joined, np.concatenate([pieces[rank]] * apart.size, axis, dtype=dtype), strict=True)
    gathered = apart.gather(pieces[rank], apart.size - 1, axis)
    assert np.array_equal(gathered, whole) if rank == apart.size - 1 else gathered is None
