"""How planning scales with ranks and with elements, and what typical plans cost at cluster scale.

python scripts/bench/planning.py [--only ranks|elements|collectives|files|costs]
"""

import argparse
import math
import statistics
import time
import tracemalloc
from functools import partial

import numpy as np
from null_mpi import collectives, imagined_group

import hpcparallel as hp
from hpcparallel.comm import prepare
from hpcparallel.layout import layout
from hpcparallel.layout.planner import plans
from hpcparallel.layout.planner.costs import show_bytes
from hpcparallel.report.tables import print_table
from hpcparallel.storage.batching.batches import BATCH_BYTES, Batches
from hpcparallel.storage.batching.regions import select
from hpcparallel.storage.batching.rounds import Rounds
from hpcparallel.storage.batching.tiles import whole_box
from hpcparallel.storage.checksums import block_shape
from hpcparallel.storage.filesystem.extents import array_in

REPEATS = 41


def shift(ranks):
    src, dst = hp.Mesh({"x": ranks}), hp.Mesh({"x": ranks}, ranks=range(1, ranks + 1))
    return hp.plan((1000 * ranks, 64), hp.Layout(src, "x"), hp.Layout(dst, "x"))


def halve(ranks):
    src, dst = hp.Mesh({"x": ranks}), hp.Mesh({"x": ranks // 2})
    return hp.plan((1000 * ranks, 64), hp.Layout(src, "x"), hp.Layout(dst, "x"))


def pencils_in_rows_of_8(ranks):
    mesh = hp.Mesh({"x": ranks // 8, "y": 8})
    return hp.plan((ranks, 64, 64), hp.Layout(mesh, "x", "y"), hp.Layout(mesh, "x", None, "y"))


def swap_axes(ranks):
    side = math.isqrt(ranks)
    mesh = hp.Mesh({"x": side, "y": side})
    return hp.plan((64 * side, 64 * side), hp.Layout(mesh, "x", "y"), hp.Layout(mesh, "y", "x"))


def sum_in_rows_of_8(ranks):
    mesh = hp.Mesh({"x": ranks // 8, "y": 8})
    return hp.plan((ranks, 64), hp.Layout(mesh, "x", partial="y"), hp.Layout(mesh, "x", "y"))


def flatten(ranks):
    mesh = hp.Mesh({"x": ranks // 8, "y": 8})
    return hp.plan((ranks, 64), hp.Layout(mesh, "x", "y"), hp.Layout(mesh, ("x", "y")), new_shape=-1)


def flatten_columns(ranks):
    mesh = hp.Mesh({"x": ranks})
    return hp.plan((8, ranks), hp.Layout(mesh, None, "x"), hp.Layout(mesh, "x"), new_shape=-1)


def replicas_to_others(ranks):
    src, dst = hp.Mesh({"x": ranks // 2}), hp.Mesh({"x": ranks // 2}, ranks=range(ranks // 2, ranks))
    return hp.plan((ranks, 64), hp.Layout(src), hp.Layout(dst, "x"))


def block_cyclic(dims, before, after, elements):
    """`before` and `after` are (ranks, block) for each dimension."""

    def dealt(ranks, block):
        axes = "xy"[:dims]
        return hp.Layout(hp.Mesh(dict.fromkeys(axes, ranks)), *(hp.Cyclic(a, block=block) for a in axes))

    return hp.plan((round(elements ** (1 / dims)),) * dims, dealt(*before), dealt(*after))


def one_ranks_part(make_plan, rank):
    """Build the meshes, the layouts and the plan from nothing, then list one rank's transfers."""
    plans.cached_plan.cache_clear()
    layout._place.cache_clear()
    plan = make_plan()
    return plan.receives(rank) + plan.sends(rank)


def median_seconds(*works):
    """The runs alternate, so that a drifting clock speed treats them alike."""
    times = [[] for _ in works]
    for _ in range(REPEATS):
        for work, taken in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def compared(small, large):
    first, second = median_seconds(small, large)
    counts = f"{len(small())}, {len(large())}"
    return [counts, f"{first * 1e6:,.0f} us", f"{second * 1e6:,.0f} us", f"{second / first:.2f}"]


def scaling_with_ranks():
    rows = [
        [case.__name__, *compared(*(partial(one_ranks_part, partial(case, n), 5) for n in (2**10, 2**20)))]
        for case in (
            shift,
            halve,
            pencils_in_rows_of_8,
            swap_axes,
            sum_in_rows_of_8,
            flatten,
            flatten_columns,
            replicas_to_others,
        )
    ]
    columns = ["plan", "transfers", "1,024 ranks", "1,048,576 ranks", "ratio"]
    print_table(columns, rows, title="One rank's part, meshes included (target: a ratio of at most 2)")


def scaling_with_elements():
    rows = []
    for dims, before, after in [
        (1, (4, 64), (4, 16)),
        (1, (4, 64), (6, 100)),
        (1, (7, 1), (5, 3)),
        (1, (16, 61), (12, 97)),
        (2, (2, 8), (3, 5)),
        (2, (4, 64), (4, 16)),
        (1, (4, 1000), (6, 1001)),
        (2, (4, 64), (6, 100)),  # the smaller tensor has only a block or two a rank, and fewer peers
    ]:
        works = [
            partial(one_ranks_part, partial(block_cyclic, dims, before, after, elements), 1)
            for elements in (10**6, 10**12)
        ]
        peaks = [show_bytes(peak_bytes(work)) for work in works]
        rows.append([f"{dims}-D, {before} to {after}", *compared(*works), *peaks])
    columns = ["(ranks, block)", "transfers", "10^6", "10^12", "ratio", "memory, 10^6", "memory, 10^12"]
    print_table(
        columns, rows, title="\nBlock-cyclic to block-cyclic (target: about the same time and memory)"
    )


def cpu_ms(call):
    start = time.thread_time()
    call()
    return (time.thread_time() - start) * 1e3


def collectives_at_scale():
    times = {}
    for ranks in (1000, 10_000):
        for name, call in collectives(imagined_group(ranks)).items():
            times.setdefault(name, []).append(cpu_ms(call))
            if ranks == 10_000:
                times[name].append(statistics.median(cpu_ms(call) for _ in range(REPEATS)))
    columns = ["call", "first, 1,000 ranks", "first, 10,000 ranks", "repeated, 10,000 ranks"]
    rows = [[name, *(f"{ms:.2f} ms" for ms in row)] for name, row in times.items()]
    print_table(columns, rows, title="\nA root's CPU time, less MPI's (target: repeated, under 5 ms)")


def files_at_scale():
    rows = []
    for ranks in (1000, 10_000):
        context, mesh, shape = imagined_group(ranks).context, hp.Mesh({"x": ranks}), (1 << 22, 10 * ranks)
        columns, window = hp.Layout(mesh, None, "x"), whole_box(shape)
        shard, scratch = np.empty(columns.local_shape(shape, 0)), np.empty(BATCH_BYTES, np.uint8)
        batches = Batches(shape, block_shape(shape, shard.dtype), window, window, BATCH_BYTES // 8, mesh)
        start = time.thread_time()
        rounds = list(Rounds(batches, select(shape, None), columns, 0).to_file())
        for move, _, part in rounds:
            prepare(context, move, shard[part], array_in(scratch, move.target.local_shape(0), shard.dtype))
        seconds = time.thread_time() - start
        rows.append([f"{ranks:,}", len(rounds), f"{seconds:.2f} s", f"{seconds / len(rounds) * 1e3:.1f} ms"])
    title = "\nA rank's planning for a save of columns, with 320 MiB a rank"
    print_table(["ranks", "rounds", "in all", "for each round"], rows, title=title)


def typical_plans(ranks):
    side = math.isqrt(ranks)
    square, rows_of_8 = hp.Mesh({"x": side, "y": side}), hp.Mesh({"x": ranks // 8, "y": 8})
    pencils = hp.Layout(square, "x", "y")
    yield (
        "pencil transposition, 4096^3 complex64",
        "c8",
        (4096,) * 3,
        pencils,
        hp.Layout(square, "x", None, "y"),
    )
    cubes = hp.Layout(hp.Mesh({"x": side // 4, "y": side // 4, "z": 12}), "x", "y", "z")
    yield "pencils to boxes on 3/4 of the ranks, 4096^3 float64", "f8", (4096,) * 3, pencils, cubes
    addends, summed = hp.Layout(rows_of_8, "x", partial="y"), hp.Layout(rows_of_8, "x", "y")
    yield "sum over 8 ranks, 2^22 x 8192 float32", "f4", (2**22, 8192), addends, summed


def costs_at_scale():
    rows = []
    for ranks in (1024, 4096, 16384, 65536):
        for name, dtype, *arguments in typical_plans(ranks):
            costs = hp.plan(*arguments).costs(dtype)
            about = "" if costs.exact else "about "
            sizes = (costs.peak_memory, costs.gathered_traffic, costs.gathered_peak_memory)
            moved = [about + show_bytes(costs.traffic), f"{about}{costs.messages:,}"]
            rows.append([name, f"{ranks:,}", *moved, *map(show_bytes, sizes)])
    columns = ["plan", "ranks", "traffic", "messages", "peak a rank", "gathering: traffic", "gathering: peak"]
    print_table(columns, sorted(rows, key=lambda row: row[0]), title="\nComputed from plans, not run")


if __name__ == "__main__":
    parts = {
        "ranks": scaling_with_ranks,
        "elements": scaling_with_elements,
        "collectives": collectives_at_scale,
        "files": files_at_scale,
        "costs": costs_at_scale,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [parts[only]] if only else parts.values():
        part()
