"""Rank 0 of a job of any size, whose peers are imagined. It shows what a rank does beside MPI's own work."""

import numpy as np

import hpcparallel as hp
from hpcparallel.comm.runtime.mpi import MPI


class Done:
    def Test(self):
        return True


class NullComm:
    """Every call ends at once. Data goes nowhere, and the peers' counts are like this rank's."""

    rank = 0

    def __init__(self, size):
        self.size, self.calls = size, 0

    def __getattr__(self, name):
        def call(*_):
            self.calls += 1
            return Done()

        return call

    def Idup(self):
        return self, Done()

    def Split_type(self, kind):
        return MPI.COMM_SELF.Dup()

    def Get_group(self):
        return MPI.COMM_SELF.Get_group()

    def Iallgather(self, own, rows):
        if own is not MPI.IN_PLACE:
            rows[...] = own
        return Done()

    def Ialltoall(self, sent, received):
        received[...] = sent[0]
        return Done()

    def Iallreduce(self, own, total, op):
        if isinstance(own, np.ndarray):
            total[...] = own
        return Done()


def imagined_group(size):
    hp.world()
    group = hp.Group.__new__(hp.Group)
    group._open(NullComm(size), None)
    return group


def collectives(group):
    """Return the calls to time. Their tensors have a few numbers for each rank, so every rank is a peer."""
    size, mesh = group.size, group.mesh("x")
    even, uneven, sizes = np.ones((size, 4)), np.ones((4, 2 * size + 1)), [1, 2] * (size // 2)
    t = hp.zeros((size, size), hp.Layout(mesh, "x"), "f4", group=group)
    columns = hp.Layout(mesh, None, "x")
    return {
        "barrier": group.barrier,
        "broadcast": lambda: group.broadcast(even),
        "allgather": lambda: group.allgather(1.0),
        "gather": lambda: group.gather(np.ones(4)),
        "scatter": lambda: group.scatter(even),
        "scatter, with sizes": lambda: group.scatter(np.ones(sum(sizes)), sizes=sizes),
        "alltoall": lambda: group.alltoall(even),
        "alltoall, uneven columns": lambda: group.alltoall(uneven, 1),
        "allreduce": lambda: group.allreduce(even),
        "reduce": lambda: group.reduce(even),
        "reduce_scatter": lambda: group.reduce_scatter(even),
        "reduce_scatter, with sizes": lambda: group.reduce_scatter(np.ones(sum(sizes)), sizes=sizes),
        "redistribute, rows to columns": lambda: t.redistribute(columns),
        "t.sum()": t.sum,
    }
