"""Incompressible flow in a periodic cube, by a pseudo-spectral method, beside an exact solution.

    mpiexec -n 4 python scripts/examples/navier_stokes.py

The solver is 3-D. It starts from the 2-D Taylor-Green vortex, which keeps its shape and decays. A steady
drift carries the vortex along, so that the advection term has to be right too.

It writes velocity.h5, vortex.png, and frames/series.xdmf for ParaView. Run it again, on any rank count, to
resume or to add steps.
"""

import argparse
from pathlib import Path

import numpy as np

import hpcparallel as hp
from hpcparallel.report import new_figure, save_figure

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--size", type=int, default=32, help="points along each edge")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--dt", type=float, default=0.01, help="the time step; a finer grid needs a shorter one")
parser.add_argument("--viscosity", type=float, default=0.1)
parser.add_argument("--every", type=int, default=10, help="steps between frames, or 0 for no frames")
parser.add_argument("--out", type=Path, default=Path("flow"), help="the folder for results and checkpoints")
args = parser.parse_args()
n, dt, viscosity = args.size, args.dt, args.viscosity

DRIFT = (1.0, 0.5, 0.25)
SPACE = (1, 2, 3)  # dimension 0 holds a vector's components

world = hp.world()
mesh = world.mesh("x", "y")
physical, spectral = hp.Layout(mesh, None, "x", "y"), hp.Layout(mesh, None, None, "x", "y")
points = 2 * np.pi * np.arange(n) / n

waves = np.fft.fftfreq(n, 1 / n).round()
k = hp.fromfunction(lambda c, x, y, z: np.choose(c, [waves[x], waves[y], z]), (3, n, n, n // 2 + 1), spectral)
k_squared = (k * k).sum(axis=0)
k_over_k_squared = k / np.maximum(k_squared, 1)
is_unaliased = (3 * abs(k) < n).all(axis=0)  # the two-thirds rule


def exact(time):
    def velocity(c, i, j, _):
        x, y = points[i] - DRIFT[0] * time, points[j] - DRIFT[1] * time
        vortex = np.choose(c, [np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y), 0])
        return np.take(DRIFT, c) + np.exp(-2 * viscosity * time) * vortex

    return hp.fromfunction(velocity, (3, n, n, n), physical)


def to_spectrum(field):
    return hp.fft.rfftn(field, axes=SPACE, layout=spectral)


def to_field(spectrum):
    return hp.fft.irfftn(spectrum, s=(n, n, n), axes=SPACE, layout=physical)


def cross(a, b):
    return a.map(lambda a, b: np.cross(a, b, axis=0), b)


def vorticity(u_hat):
    return to_field(1j * cross(k, u_hat))


def tendency(u_hat):
    force = to_spectrum(cross(to_field(u_hat), vorticity(u_hat)))
    force -= k_over_k_squared * (k * force).sum(axis=0)  # the pressure takes out the divergence
    return is_unaliased * (force - viscosity * k_squared * u_hat)


def vortex_energy(u):
    return float(u.var(axis=SPACE).sum() / 2)


def record(step, u):
    if args.every and step % args.every == 0:
        frames.write(step, {"velocity": u.T}, time=step * dt)  # ParaView's order: z, y, x, component


frames = hp.Series(args.out / "frames", spacing=2 * np.pi / n)
pipe = hp.Pipeline(args.out / "checkpoints", params={"size": n, "dt": dt, "viscosity": viscosity})


@pipe.stage
def start(state):
    frames.truncate(0)  # A run from the start keeps no frames of an earlier one.
    record(0, u := exact(0))
    return {"u_hat": to_spectrum(u), "energy": [vortex_energy(u)]}


@pipe.stage(layouts={"u_hat": spectral}, steps=args.steps)
def advance(state):
    """One step of the classical Runge-Kutta method."""
    u_hat = state["u_hat"]
    slope = tendency(u_hat)
    total = slope
    for fraction, weight in ((0.5, 2), (0.5, 2), (1, 1)):
        slope = tendency(u_hat + fraction * dt * slope)
        total += weight * slope
    u_hat += dt / 6 * total
    record(state.step + 1, u := to_field(u_hat))
    return {"u_hat": u_hat, "energy": [*state["energy"], vortex_energy(u)]}


state = pipe.run()
times, u = dt * np.arange(args.steps + 1), to_field(state["u_hat"])
error = abs(u - exact(times[-1])).max()
hp.save(args.out / "velocity.h5", {"u": u, "energy": np.array(state["energy"])}, attrs={"time": times[-1]})
swirl = vorticity(state["u_hat"])[2, :, :, 0].gather(root=0)

if world.rank == 0:
    figure = new_figure(10, 4)
    picture, decay = figure.subplots(1, 2)
    figure.colorbar(picture.contourf(points, points, swirl.T, 20, cmap="RdBu_r"))
    picture.set(title=f"Vorticity at t = {times[-1]:.3g}", xlabel="x", ylabel="y", aspect=1)
    decay.plot(times, np.exp(-4 * viscosity * times) / 4, label="exact")
    decay.plot(times, state["energy"], ".", markevery=0.05, label="computed")
    decay.set(title="Kinetic energy of the vortex", xlabel="t")
    decay.legend()
    save_figure(figure, args.out / "vortex.png")
    print(f"At t = {times[-1]:.3g} the largest error is {error:.2e}. The results are in {args.out}.")
