"""Redistribution beside mpi4py-fft, Heat and PyTorch DTensor. Run it through `scripts/bench/peers moves`.

A reused output is compared with a reused one, which only mpi4py-fft offers, and a new one with a new one.
"""

import argparse
import statistics

import numpy as np
import torch.distributed
from cases import LARGE, OTHERS, SMALL, check
from contenders import CONTENDERS, FLOOR, NEW, OURS, PREPARED, REUSED, UNPREPARED, comm
from timing import Targets, median_seconds, show_time

from hpcparallel.report import new_figure, print_table, save_figure

PEERS = {REUSED: ("mpi4py-fft", UNPREPARED), NEW: ("mpi4py-fft", "Heat", "DTensor")}
OUR_WAYS = {REUSED: (OURS, PREPARED), NEW: (OURS,)}


def measure(case):
    block, expected = (case.block(dim, comm.rank, comm.size) for dim in (case.src, case.dst))
    ways = {key: way for contender in CONTENDERS for key, way in contender(case, block).items()}
    for (library, _), way in ways.items():
        if library != FLOOR:
            check(f"{library} on {case}", way(), expected)
    return median_seconds(comm, ways, repeats=9, calls=case.calls)


def speed_up(seconds, output, way=OURS):
    """Return our speed-up over the fastest peer library, if any of them can do this case."""
    theirs = [seconds[peer, output] for peer in PEERS[output] if (peer, output) in seconds]
    return min(theirs) / seconds[way, output] if theirs else None


def show(results, output):
    libraries = (*OUR_WAYS[output], FLOOR, *PEERS[output])
    rows = [
        [
            str(case),
            *(show_time(seconds[name, output]) if (name, output) in seconds else "-" for name in libraries),
            *(f"{gain:.2f}" if (gain := speed_up(seconds, output, way)) else "-" for way in OUR_WAYS[output]),
        ]
        for case, seconds in results.items()
    ]
    gains = [f"Speed-up of {way}" for way in OUR_WAYS[output]]
    print_table((f"Into a {output} output", *libraries, *gains), rows)


def judge(results):
    targets = Targets()
    for output, way in [(output, way) for output, ways in OUR_WAYS.items() for way in ways]:
        small, *gains = [speed_up(results[case], output, way) for case in (SMALL, *LARGE)]
        work = f"{way}, {output}"
        targets.at_least(f"{work}: speed-up on the large four", statistics.geometric_mean(gains), 4)
        targets.at_least(f"{work}: the least of those", min(gains), 1.8)
        targets.at_most(f"{work}: time over the best peer's on the smallest", 1 / small, 1.5)
    usual = results[SMALL][OURS, REUSED] / results[SMALL][UNPREPARED, REUSED]
    targets.at_most("Time over DistArray.redistribute's on the smallest", usual, 1.5)
    for way in OUR_WAYS[REUSED]:
        loss = statistics.geometric_mean(
            results[case][way, REUSED] / results[case][FLOOR, REUSED] for case in LARGE
        )
        targets.at_most(f"{way}, reused: time over the floor's on the large four", loss, 1.1)
    targets.show(comm)


def draw(results, title, path):
    figure = new_figure(11, 6)
    places = np.arange(len(results))
    colours = {name: f"C{at}" for at, name in enumerate((OURS, *PEERS[NEW], UNPREPARED, PREPARED))}
    for axes, (output, peers) in zip(
        figure.subplots(1, 2, sharex=True, sharey=True), PEERS.items(), strict=True
    ):
        for at, name in enumerate((*OUR_WAYS[output], *peers)):
            ratios = [each.get((name, output), np.nan) / each[FLOOR, output] for each in results.values()]
            axes.barh(places + 0.2 * at, ratios, 0.2, label=name, color=colours[name])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(
            xscale="log", xlabel="time over that of one contiguous MPI call", title=f"Into a {output} output"
        )
        axes.set_yticks(places + 0.3, map(str, results))
        axes.yaxis.set_inverted(True)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2)
    figure.suptitle(title)
    save_figure(figure, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", required=True)
    parser.add_argument("--over-tcp", action="store_true", help="say that MPI has been told to use TCP")
    options = parser.parse_args()
    results = {case: measure(case) for case in [SMALL, *LARGE, *OTHERS]}
    torch.distributed.destroy_process_group()
    if comm.rank == 0:
        title = f"{comm.size} ranks {'over TCP' if options.over_tcp else 'on one node'}"
        print(f"{title}. All libraries gave the same values.")
        for output in PEERS:
            show(results, output)
        draw(results, f"{title}; shorter is faster", options.plot)
        print(f"Wrote {options.plot}")
    if not options.over_tcp:
        judge(results)


main()
