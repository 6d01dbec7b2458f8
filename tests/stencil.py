"""A job for tests to kill and signal: stencil.py WORKDIR STEPS EVERY_SECONDS [PAUSE]."""

import sys
import time
from pathlib import Path

import numpy as np

import hpcparallel as hp

SHAPE = (61, 47)


def initial(i, j):
    return (i * 31 + j * 17) % 23 / 23.0


def stir(u, step):
    """Take one chaotic step, so that a step too many or too few, or a wrong bit, shows at the end."""
    mixed = 0.9 * u + 0.05 * np.roll(u, 1, 0) + 0.05 * np.roll(u, -1, 1)
    return (3.9 + step % 7 / 100) * mixed * (1 - mixed)


def on_one_process(steps):
    u = np.fromfunction(initial, SHAPE)
    for step in range(steps):
        u = stir(u, step)
    return u


def main(workdir, steps, every_seconds, pause=0):
    layout = hp.Layout(hp.world().mesh("x", "y"), "x", "y")
    pipe = hp.Pipeline(workdir, every_seconds=float(every_seconds))
    pipe.stage(lambda _: {"u": hp.fromfunction(initial, SHAPE, layout)}, name="start")

    @pipe.stage(layouts={"u": layout}, steps=int(steps))
    def evolve(state):
        time.sleep(float(pause))
        return {"u": state["u"].map(lambda block: stir(block, state.step), halo=1, boundary="wrap")}

    hp.save(Path(workdir, "result.h5"), {"u": pipe.run()["u"]})


if __name__ == "__main__":
    main(*sys.argv[1:])
