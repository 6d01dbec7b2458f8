"""Early and late frames of a series: mpiexec -n 2 python scripts/bench/series.py [FOLDER] [FRAMES]"""

import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import Targets, median_seconds, show_time

import hpcparallel as hp

world = hp.world()
rows = hp.Layout(world.mesh("x"), "x")
small, large = hp.ones((64, 64), rows), hp.ones((4096, 2048), rows)  # 32 KiB and 64 MiB


def appender(folder, tensor):
    series, indices = hp.Series(folder), itertools.count()
    return lambda: series.write(next(indices), {"u": tensor})


def measure(folder, frames):
    targets, late = Targets(), appender(folder / "long", small)
    for _ in range(frames):
        late()
    actions = {
        "early": appender(folder / "short", small),
        "late": late,
        "save": lambda: hp.save(folder / "small.h5", {"u": small}),
    }
    seconds = median_seconds(world.comm, actions, repeats=50)
    targets.ratio(
        f"A frame of 32 KiB after {frames:,}, over an early one", seconds["late"], seconds["early"], 1.2
    )
    # Each save makes a new file, as a frame does. Replacing one would also free its blocks.
    paths = (folder / f"large-{number}.h5" for number in itertools.count())
    actions = {"frame": appender(folder / "large", large), "save": lambda: hp.save(next(paths), {"u": large})}
    targets.ratio(
        "A frame of 64 MiB, over save", *median_seconds(world.comm, actions, repeats=7).values(), 1.3
    )
    np.testing.assert_array_equal(hp.load(folder / "long", "u", rows, region=frames).local, small.local)
    targets.show(world.comm)
    if world.rank == 0:
        print(f"A frame takes {show_time(seconds['early'] - seconds['save'])} more than save.")


def main(parent=".", frames="4000"):
    folder = Path(world.broadcast(tempfile.mkdtemp(dir=parent) if world.rank == 0 else None))
    try:
        measure(folder, int(frames))
    finally:
        if world.rank == 0:
            shutil.rmtree(folder)


main(*sys.argv[1:])
