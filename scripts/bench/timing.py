"""What the benchmarks share: timing side by side, peak memory, and a table of targets."""

import random
import re
import statistics
import time
from pathlib import Path
from unittest import mock

from hpcparallel.device import recycling
from hpcparallel.report import print_table

MIB = 1 << 20


def median_seconds(comm, actions, repeats=15, calls=1, prepare=lambda: None):
    """Return the slowest rank's median time for one call of each function in the dict `actions`.

    They take turns in a shuffled order, so that drift, and what one leaves behind in caches and free memory,
    fall on all alike. A first turn warms them up. `prepare` runs, untimed, before each.
    """
    times, rng = {name: [] for name in actions}, random.Random(0)
    for _ in range(1 + repeats):
        for name, action in rng.sample(list(actions.items()), len(actions)):
            prepare()
            comm.Barrier()
            start = time.perf_counter()
            for _ in range(calls):
                action()
            times[name].append(max(comm.allgather((time.perf_counter() - start) / calls)))
    return {name: statistics.median(record[1:]) for name, record in times.items()}


def memory_mib(field="VmRSS"):
    """Return this process's resident memory, or with "VmHWM" its peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def without_recycling():
    """Stop the reuse of freed shards, which would make a result seem to take no memory."""
    return mock.patch.object(recycling, "MAX_BYTES", 0)


def extra_peak_mib(comm, action):
    """Return the most that any rank's resident memory rises during `action`."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory_mib()
    with without_recycling():
        action()
    return max(comm.allgather(memory_mib("VmHWM") - before))


def show_time(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


class Targets:
    """Figures beside their targets."""

    def __init__(self):
        self.rows = []

    def at_most(self, work, figure, bound, detail=""):
        self.rows.append((work, f"{figure:.2f}", f"at most {bound:g}", _verdict(figure <= bound), detail))

    def at_least(self, work, figure, bound, detail=""):
        self.rows.append((work, f"{figure:.2f}", f"at least {bound:g}", _verdict(figure >= bound), detail))

    def ratio(self, work, ours, theirs, bound):
        """Our time may be at most `bound` times theirs."""
        self.at_most(work, ours / theirs, bound, f"{show_time(ours)} against {show_time(theirs)}")

    def show(self, comm=None):
        if comm is None or comm.rank == 0:
            print_table(("Work", "Figure", "Target", "", ""), self.rows)


def _verdict(is_met):
    return "met" if is_met else "MISSED"
