"""Particles falling together under their own gravity in a periodic box, by the particle-mesh method.

    mpiexec -n 4 python scripts/examples/particle_mesh.py

Each step sends the particles to the ranks that own their cells, deposits their mass on the grid, solves for
the force by FFT, and interpolates that back. It writes particles.h5, and frames/series.xdmf with the density
for ParaView. It checks against one NumPy process.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np

import hpcparallel as hp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--size", type=int, default=32, help="cells along each edge")
parser.add_argument("--particles", type=int, default=100_000)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--dt", type=float, default=0.3)
parser.add_argument("--no-check", action="store_true", help="skip the check, for which one rank holds it all")
parser.add_argument("--every", type=int, default=1, help="steps between frames, or 0 for no frames")
parser.add_argument("--out", type=Path, default=Path("particles"), help="the folder for the result")
args = parser.parse_args()

N, GRID = args.size, (args.size,) * 3
MASS = N**3 / args.particles  # Lengths are in cells, and the mean density is 1.

world = hp.world()
pencils = hp.Layout(world.mesh("x", "y"), "x", "y")


def cloud_in_cell(positions):
    """Yield each of the 8 grid points around the particles, and the particles' shares in it."""
    cells = np.floor(positions).astype(int)
    beyond = positions - cells
    for corner in itertools.product((0, 1), repeat=3):
        yield cells + corner, np.where(corner, beyond, 1 - beyond).prod(axis=1)


def force_fields(density):
    """Yield each component of the force. This is the same code for an array and for a tensor."""
    waves = np.ix_(*(2 * np.pi * f(N) for f in (np.fft.fftfreq, np.fft.fftfreq, np.fft.rfftfreq)))
    spectrum = np.fft.rfftn(density)
    squares = sum((k**2 for k in waves), np.zeros_like(spectrum.real))
    potential = -spectrum / np.where(squares == 0, np.inf, squares)
    for k in waves:
        yield np.fft.irfftn(-1j * np.sin(k) * potential, GRID, (0, 1, 2))


def in_parallel(positions, velocities):
    names = hp.arange(args.particles)
    # A particle reaches one cell beyond its own, so the grid needs ghost cells on one side only.
    grid = hp.zeros(GRID, pencils).with_halo([(0, 1)] * 3, boundary="wrap")
    origin = [part.start for part in grid.index]
    frames = hp.Series(args.out / "frames")
    frames.truncate(0)  # An earlier run may have been longer.
    for step in range(args.steps):
        cells = np.floor(positions).astype(int)
        owners = pencils.owner(GRID, cells[:, 0], cells[:, 1], cells[:, 2])
        positions, velocities, names = hp.migrate(owners, positions, velocities, names)
        cloud = [(tuple((points - origin).T), shares) for points, shares in cloud_in_cell(positions.local)]

        grid.padded = 0
        for points, shares in cloud:
            np.add.at(grid.padded, points, MASS * shares)
        grid.accumulate_halo()
        if args.every and step % args.every == 0:
            frames.write(step, {"density": grid}, time=step * args.dt)

        for axis, force in enumerate(force_fields(grid)):
            grid[...] = force
            grid.update_halo()
            velocities.local[:, axis] += args.dt * sum(
                grid.padded[points] * shares for points, shares in cloud
            )
        positions = wrapped(positions + args.dt * velocities)
    order = np.argsort(names)
    return positions[order], velocities[order]


def in_one_process(positions, velocities):
    for _ in range(args.steps):
        cloud = [(tuple((points % N).T), shares) for points, shares in cloud_in_cell(positions)]
        density = np.zeros(GRID)
        for points, shares in cloud:
            np.add.at(density, points, MASS * shares)
        for axis, force in enumerate(force_fields(density)):
            velocities[:, axis] += args.dt * sum(force[points] * shares for points, shares in cloud)
        positions = wrapped(positions + args.dt * velocities)
    return positions, velocities


def wrapped(positions):
    # The remainder of a tiny negative number rounds up to N.
    return positions % N % N


start = wrapped(hp.random.default_rng(0).normal(N / 2, N / 4, (args.particles, 3)))
positions, velocities = in_parallel(start, np.zeros_like(start))
args.out.mkdir(parents=True, exist_ok=True)
hp.save(args.out / "particles.h5", {"start": start, "positions": positions, "velocities": velocities})
speed = np.sqrt((velocities**2).sum(axis=1).mean())
if world.rank == 0:
    print(f"The particles reached a typical speed of {speed:.3g}. They are in {args.out}.")

if not args.no_check:
    start, velocities = start.gather(root=0), velocities.gather(root=0)
    if world.rank == 0:
        error = abs(velocities - in_one_process(start, np.zeros_like(start))[1]).max()
        print(f"Beside one process, the largest error is {error:.2e}.")
        sys.exit(bool(error > 1e-8 * speed))
