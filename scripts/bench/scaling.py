"""A pencil transposition, a halo update and an FFT on however many ranks there are, for slurm/scaling.sbatch.

"strong" rows keep one cube for all rank counts. In "weak" rows the cube grows, to keep a rank's share.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from timing import median_seconds

import hpcparallel as hp

FIELDS = ("scaling", "work", "nodes", "ranks", "side", "seconds")


def measure(world, side):
    mesh = world.mesh("x", "y")
    before, after = hp.Layout(mesh, "x", "y"), hp.Layout(mesh, None, "x", "y")

    def wave(i, j, k):
        return ((i + 2 * j + 3 * k) % 101).astype("f4")

    t = hp.fromfunction(wave, (side,) * 3, before)
    out, padded = t.redistribute(after), t.with_halo(1, boundary="wrap")
    if not np.all(out == hp.fromfunction(wave, t.shape, after)):
        raise AssertionError("the transposition gave wrong values")
    actions = {
        "transposition": lambda: t.redistribute(after, out=out),
        "update_halo": padded.update_halo,
        "rfftn": lambda: hp.fft.rfftn(t),
    }
    return median_seconds(world.comm, actions, repeats=7)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512, help="of the float32 cube, for strong scaling")
    parser.add_argument("--side-per-rank", type=int, default=192, help="of a rank's share, for weak scaling")
    parser.add_argument("--csv", type=Path, default=Path("scaling.csv"), help="the file to add lines to")
    options = parser.parse_args()
    world = hp.world()
    nodes = int(world.allreduce(world.node_rank == 0))
    sides = {"strong": options.side, "weak": round(options.side_per_rank * world.size ** (1 / 3))}
    rows = [
        (scaling, work, nodes, world.size, side, f"{seconds:.6g}")
        for scaling, side in sides.items()
        for work, seconds in measure(world, side).items()
    ]
    if world.rank == 0:
        with options.csv.open("a", newline="") as file:
            csv.writer(file).writerows(rows if file.tell() else [FIELDS, *rows])


if __name__ == "__main__":
    main()
