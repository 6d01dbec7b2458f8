"""Prepared and ordinary redistribution, beside a contiguous Alltoall and Alltoallw with subarray datatypes.

mpiexec -n 2 python scripts/bench/exchange.py
"""

import math
import statistics

import numpy as np
from cases import LARGE, ODD, SMALL, Case, check
from mpi4py.util.dtlib import from_numpy_dtype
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
        types.append(from_numpy_dtype(block.dtype).Create_subarray(block.shape, piece.shape, starts).Commit())
    return [block, [1] * comm.size, [0] * comm.size, types]


def tensors(case):
    src, dst = (hp.Layout(mesh, *[None] * (dim % len(case.shape)), "x") for dim in (case.src, case.dst))
    source = hp.from_local(case.block(case.src, comm.rank, comm.size), src, shape=case.shape)
    return source, hp.empty(case.shape, dst, case.dtype)


def times(case):
    t, out = tensors(case)
    sent = np.ones(case.nbytes // comm.size**2 * comm.size, "u1")
    flat, theirs = np.empty_like(sent), np.empty_like(out.local)
    types = subarrays(t.local, case.dst), subarrays(theirs, case.src)
    with hp.Redistribution(t, out.layout) as move, hp.Redistribution(t, out.layout, out) as into_ours:
        actions = {
            "prepared": move.run,
            "prepared, out=": into_ours.run,
            "out=": lambda: t.redistribute(out.layout, out=out),
            "new": lambda: t.redistribute(out.layout),
            "Alltoall": lambda: comm.Alltoall(sent, flat),
            "Alltoallw": lambda: comm.Alltoallw(*types),
        }
        seconds = median_seconds(comm, actions, repeats=21, calls=case.calls)
        expected = case.block(case.dst, comm.rank, comm.size)
        for way in ("prepared", "prepared, out=", "out=", "new"):
            out.local.fill(0)
            check(way, actions[way]().local, expected)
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
    # Measure this first, before any staging buffer exists.
    for mib in (16, 32):
        _, extra = time_and_extra_memory(Case((8192 * comm.size, 8192)), mib * MIB)
        targets.at_most(f"MiB beside two shards of 256 MiB, max_buffer {mib} MiB", extra, mib + 16)
    timed = {case: times(case) for case in [SMALL, *LARGE, *ODD]}

    def ratio(numerator, denominator, cases):
        return statistics.geometric_mean(timed[case][numerator] / timed[case][denominator] for case in cases)

    for name, cases in (("the large four", LARGE), ("the large odd shapes", ODD[1:])):
        targets.at_most(f"Prepared over Alltoall, {name}", ratio("prepared", "Alltoall", cases), 0.9)
        targets.at_least("  its speed-up over Alltoallw", ratio("Alltoallw", "prepared", cases), 6)
        targets.at_least("  that of redistribute(out=)", ratio("Alltoallw", "out=", cases), 4)
    for case in (SMALL, ODD[0]):
        targets.at_most(f"Prepared over Alltoallw, {case}", ratio("prepared", "Alltoallw", [case]), 1.1)
        targets.at_most("  redistribute(out=) over Alltoallw", ratio("out=", "Alltoallw", [case]), 2)
    for case in (LARGE[2], ODD[2]):
        targets.at_most(f"A new output over out=, {case}", ratio("new", "out=", [case]), 1.15)
    side = 6400
    small, large = (time_and_extra_memory(Case((n, n)), None) for n in (side, round(side * math.sqrt(10))))
    detail = f"extra memory {small[1]:.1f} and {large[1]:.1f} MiB"
    targets.at_most("Time at 10 times the size (156 MiB to 1.5 GiB)", large[0] / small[0], 11, detail)
    if comm.rank == 0:
        rows = [(str(case), *map(show_time, seconds.values())) for case, seconds in timed.items()]
        print_table(("Tensor", *timed[SMALL]), rows)
    targets.show(comm)


main()
