"""Heat spreading in an insulated unit cube, by finite differences, beside the analytic solution.

    mpiexec -n 4 python scripts/examples/heat_diffusion.py

It writes temperature.h5, temperature.png, and frames/series.xdmf for ParaView. Run it again, on any rank
count, to resume or to add steps.
"""

import argparse
from pathlib import Path

import numpy as np

import hpcparallel as hp
from hpcparallel.report import new_figure, save_figure

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--size", type=int, default=96, help="cells along each edge")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--every", type=int, default=100, help="steps between frames, or 0 for no frames")
parser.add_argument("--out", type=Path, default=Path("heat"), help="the folder for results and checkpoints")
args = parser.parse_args()

RATE = 1 / 8  # the time step over the squared cell width; the scheme is stable up to 1/6
WAVES = [(1, 0, 0), (1, 2, 1), (3, 1, 2)]  # half-waves along each edge

world = hp.world()
pencils = hp.Layout(world.mesh("x", "y"), "x", "y")
centres = (np.arange(args.size) + 0.5) / args.size


def analytic(time):
    def temperature(i, j, k):
        x, y, z = np.pi * centres[i], np.pi * centres[j], np.pi * centres[k]
        return sum(
            np.exp(-(a * a + b * b + c * c) * np.pi**2 * time) * np.cos(a * x) * np.cos(b * y) * np.cos(c * z)
            for a, b, c in WAVES
        )

    return hp.fromfunction(temperature, (args.size,) * 3, pencils)


@hp.fuse
def diffused(u):
    """Return the temperature a step later. With the `fuse` extra, this is one pass over the shard."""
    change = 0
    for axis, cell in enumerate(np.ogrid[: args.size, : args.size, : args.size]):
        # This is what flows in from the next cell. The last one has the wall there instead.
        flux = np.where(cell < args.size - 1, np.roll(u, -1, axis) - u, 0)
        change += flux - np.roll(flux, 1, axis)
    return u + RATE * change


def record(step, u):
    if args.every and step % args.every == 0:
        frames.write(step, {"u": u}, time=step * RATE / args.size**2)


frames = hp.Series(args.out / "frames", spacing=1 / args.size, origin=centres[0])
pipe = hp.Pipeline(args.out / "checkpoints", params={"size": args.size})


@pipe.stage
def start(state):
    frames.truncate(0)  # A run from the start keeps no frames of an earlier one.
    record(0, u := analytic(0))
    return {"u": u}


@pipe.stage(layouts={"u": pencils}, steps=args.steps)
def diffuse(state):
    record(state.step + 1, u := diffused(state["u"]))
    return {"u": u}


u = pipe.run()["u"]
time = args.steps * RATE / args.size**2
exact = analytic(time)
error = abs(u - exact).max()
hp.save(args.out / "temperature.h5", {"u": u}, attrs={"time": time})
floor, exact_edge = u[:, :, 0].gather(root=0), exact[:, 0, 0].gather(root=0)

if world.rank == 0:
    figure = new_figure(10, 4)
    picture, profile = figure.subplots(1, 2)
    figure.colorbar(picture.pcolormesh(centres, centres, floor.T, cmap="RdBu_r"))
    picture.set(title=f"Temperature of the floor at t = {time:.3g}", xlabel="x", ylabel="y", aspect=1)
    profile.plot(centres, exact_edge, label="analytic")
    profile.plot(centres, floor[:, 0], ".", label="computed")
    profile.set(title="Along an edge", xlabel="x", ylabel="temperature")
    profile.legend()
    save_figure(figure, args.out / "temperature.png")
    print(f"At t = {time:.3g} the largest error is {error:.2e}. The results are in {args.out}.")
