"""A recording communicator shows that the calls which `explain` names are the ones made."""

import re

import numpy as np
import pytest

import hpcparallel as hp
from hpcparallel.comm import link, movement

pytestmark = pytest.mark.mpi

LINE, SQUARE = hp.Mesh({"x": 4}), hp.Mesh({"x": 2, "y": 2})
DATA_CALLS = {
    "Ibcast",
    "Allgather",
    "Allgatherv",
    "Ialltoallv",
    "Reduce_scatter",
    "Allreduce",
    "Isend",
    "Irecv",
}


class Recording:
    def __init__(self, comm, calls):
        self.comm, self.calls = comm, calls

    def __bool__(self):
        return bool(self.comm)

    def __getattr__(self, name):
        if name in DATA_CALLS:
            self.calls.add(name)
        return getattr(self.comm, name)


@pytest.fixture
def calls(world, monkeypatch):
    """Those that carry a tensor's data, as against the ranks' agreement."""
    if world.size != 4:
        pytest.skip("runs on 4 ranks")
    made, along, route = set(), link.Link.along, movement.Route
    monkeypatch.setattr(link.Link, "along", lambda *given: Recording(along(*given), made))
    monkeypatch.setattr(movement, "Route", lambda on, comm, *rest: route(on, Recording(comm, made), *rest))
    return made


@pytest.mark.parametrize(
    ("side", "src", "dst", "expected"),
    [
        (11, hp.Layout(hp.Mesh({"x": 1}, ranks=[2])), hp.Layout(LINE), {"Ibcast"}),
        (11, hp.Layout(LINE, "x"), hp.Layout(LINE), {"Allgatherv"}),
        (12, hp.Layout(LINE, "x"), hp.Layout(LINE), {"Allgather"}),
        (12, hp.Layout(SQUARE, ("y", "x")), hp.Layout(SQUARE), {"Allgather"}),
        (1009, hp.Layout(LINE, None, "x"), hp.Layout(LINE), {"Allgatherv"}),
        (11, hp.Layout(SQUARE, "x", "y"), hp.Layout(SQUARE, "x"), {"Allgatherv"}),
        (11, hp.Layout(LINE, "x"), hp.Layout(LINE, None, "x"), {"Ialltoallv"}),
        (1009, hp.Layout(LINE, "x"), hp.Layout(LINE, None, "x"), {"Isend", "Irecv"}),
        (11, hp.Layout(LINE, partial="x"), hp.Layout(LINE, "x"), {"Reduce_scatter"}),
        (11, hp.Layout(SQUARE, "x", partial="y"), hp.Layout(SQUARE, "x"), {"Allreduce"}),
        (11, hp.Layout(LINE, "x"), hp.Layout(LINE, hp.Cyclic("x")), {"Isend", "Irecv"}),
        (11, hp.Layout(LINE), hp.Layout(LINE, "x"), set()),
    ],
)
def test_explain_names_the_calls_that_are_made(world, calls, side, src, dst, expected):
    whole = np.arange(side * side, dtype="f4").reshape(side, side)
    t = hp.distribute(whole, src)
    calls.clear()
    moved = t.redistribute(dst)
    named = DATA_CALLS & set(re.findall(r"\w+", hp.plan(whole.shape, src, dst).explain("f4")))
    assert set().union(*world.comm.allgather(calls)) == expected
    assert named == ({"Allgather", "Allgatherv"} if expected & {"Allgather", "Allgatherv"} else expected)
    np.testing.assert_array_equal(moved.local, whole[moved.index])


def test_broadcast_and_allgather_are_mpis_own(world, calls):
    world.broadcast(np.zeros(1 << 16))
    assert calls == {"Ibcast"}
    world.allgather(np.zeros(world.rank))
    assert calls == {"Ibcast", "Allgatherv"}
