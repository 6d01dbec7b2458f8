"""What a trace costs a tiny call, while it runs and once it has ended.

For the second, calls take turns with those of another copy of the package, which no trace has touched. An
argument names another checkout to take that copy from.
"""

import importlib.util
import statistics
import sys
import tempfile
import time
from pathlib import Path

from timing import Targets, median_seconds, memory_mib, show_time

import hpcparallel as hp
from hpcparallel.report import print_table

LONG_RUN = 250_000
world = hp.world()


def second_copy():
    folder = Path(sys.argv[1], "hpcparallel") if sys.argv[1:] else Path(hp.__file__).parent
    spec = importlib.util.spec_from_file_location("untraced", folder / "__init__.py")
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def tiny_calls(package):
    group = package.Group(world.comm)
    rows, columns = package.Layout(group.mesh("x"), "x"), package.Layout(group.mesh("x"), None, "x")
    t, out = (package.ones((64, 64), layout, "f4", group=group) for layout in (rows, columns))
    return {
        "t + t": lambda: t + t,
        "t.sum()": t.sum,
        "redistribute(out=)": lambda: t.redistribute(columns, out=out),
        "Redistribution.run": package.Redistribution(t, columns).run,
    }


def while_tracing(path):
    calls = tiny_calls(hp)
    with hp.trace(path, quiet=True):
        seconds, resident = median_seconds(world.comm, calls, calls=200), memory_mib()
        median_seconds(world.comm, calls, repeats=4, calls=LONG_RUN // 5)
        grown, start = memory_mib() - resident, time.perf_counter()
    if world.rank == 0:
        merging, size = show_time(time.perf_counter() - start), path.stat().st_size / 2**20
        print(f"Over {LONG_RUN * len(calls):,} traced calls, a rank grew by {grown:.1f} MiB.")
        print(f"The timeline of {size:.0f} MiB took {merging} to write.")
    return seconds


def main(path):
    traced, untouched, targets, rows = while_tracing(path), second_copy(), Targets(), []
    # Where a call's buffers happen to lie changes its time by several percent, so each gets many sets.
    sets = [(package, tiny_calls(package)) for _ in range(24) for package in (hp, untouched)]
    for name in traced:
        turns = {(package, at): calls[name] for at, (package, calls) in enumerate(sets)}
        seconds = median_seconds(world.comm, turns, repeats=40, calls=100)
        off, never = (
            statistics.median(value for (owner, _), value in seconds.items() if owner is package)
            for package in (hp, untouched)
        )
        targets.ratio(f"{name}: time after a trace, over never traced", off, never, 1.01)
        rows.append((name, show_time(off), show_time(traced[name])))
    if world.rank == 0:
        print_table(("Call", "Off", "Traced"), rows)
    targets.show(world)


with tempfile.TemporaryDirectory() as temporary:
    main(Path(world.broadcast(temporary), "trace.json"))
