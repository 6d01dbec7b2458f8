"""redistribute beside a contiguous Alltoall, the floor, and Alltoallw with subarray datatypes.

mpiexec -n 2 python scripts/bench/exchange.py
"""

import math
import statistics

import numpy as np
from cases import LARGE, SMALL, Case, check
from mpi4py import MPI
from timing import MIB, Targets, extra_peak_mib, median_seconds, show_time

import hpcparallel as hp
from hpcparallel.report import print_table

world = hp.world()
comm, mesh = world.comm, world.mesh("x")


def subarrays(block, dim):
    types, start = [], 0
    for piece in np.array_split(block, comm.size, dim):
        starts = [0] * block.ndim
        starts[dim], start = start, start + piece.shape[dim]
        types.append(MPI.FLOAT.Create_subarray(block.shape, piece.shape, starts).Commit())
    return [block, [1] * comm.size, [0] * comm.size, types]


def tensors(case):
    rows, columns = hp.Layout(mesh, "x"), hp.Layout(mesh, *[None] * (len(case.shape) - 1), "x")
    source = hp.from_local(case.block(0, comm.rank, comm.size), rows, shape=case.shape)
    return source, hp.empty(case.shape, columns, case.dtype)


def times(case):
    t, out = tensors(case)
    flat, theirs = np.empty_like(t.local), np.empty_like(out.local)
    sent, received = subarrays(t.local, -1), subarrays(theirs, 0)
    actions = {
        "redistribute": lambda: t.redistribute(out.layout, out=out),
        "Alltoall": lambda: comm.Alltoall(t.local, flat),
        "Alltoallw": lambda: comm.Alltoallw(sent, received),
    }
    seconds = median_seconds(comm, actions, calls=case.calls)
    expected = case.block(-1, comm.rank, comm.size)
    check("redistribute", out.local, expected)
    check("Alltoallw", theirs, expected)
    return seconds


def time_and_extra_memory(case, max_buffer):
    t, out = tensors(case)
    out.local.fill(0)
    actions = {"": lambda: t.redistribute(out.layout, out=out, max_buffer=max_buffer)}
    extra = extra_peak_mib(comm, actions[""])
    return median_seconds(comm, actions, repeats=5)[""], extra


def main():
    targets = Targets()
    # First, before any staging buffer exists.
    for mib in (16, 32):
        _, extra = time_and_extra_memory(Case((8192 * comm.size, 8192)), mib * MIB)
        targets.at_most(f"MiB beside two shards of 256 MiB, max_buffer {mib} MiB", extra, mib + 16)
    timed = {case: times(case) for case in [SMALL, *LARGE]}
    gains = [timed[case]["Alltoallw"] / timed[case]["redistribute"] for case in LARGE]
    losses = [timed[case]["redistribute"] / timed[case]["Alltoall"] for case in LARGE]
    targets.at_least(
        "Speed-up over Alltoallw, geometric mean of the large four", statistics.geometric_mean(gains), 2
    )
    targets.at_least("The least of those speed-ups", min(gains), 1)
    targets.at_most(
        "Time over the floor's, geometric mean of the large four", statistics.geometric_mean(losses), 1.1
    )
    side = 6400
    small, large = (time_and_extra_memory(Case((n, n)), None) for n in (side, round(side * math.sqrt(10))))
    detail = f"extra memory {small[1]:.1f} and {large[1]:.1f} MiB"
    targets.at_most("Time at 10 times the size (156 MiB to 1.5 GiB)", large[0] / small[0], 11, detail)
    if comm.rank == 0:
        rows = [(str(case), *map(show_time, seconds.values())) for case, seconds in timed.items()]
        print_table(("Tensor", *timed[SMALL]), rows)
    targets.show(comm)


main()
