"""Poisson's equation on the unit square, solved by conjugate gradients, beside the analytic solution.

    mpiexec -n 4 python scripts/examples/poisson.py

It writes potential.h5. With the `fuse` extra, an iteration is six passes over the shards, with no temporary.
"""

import argparse
from pathlib import Path

import hpcparallel as hp
import hpcparallel.numpy as np

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--size", type=int, default=513, help="points along each edge, with both ends")
parser.add_argument("--tolerance", type=float, default=1e-10, help="of the residual, relative to the first")
parser.add_argument("--out", type=Path, default=Path("poisson"), help="the folder for the result")
args = parser.parse_args()
if args.size < 3 or not args.tolerance > 0:
    parser.error("--size must be at least 3, and --tolerance above 0")


@hp.fuse
def iterate(u, r, p, q, squares):
    """Improve `u` along the direction `p`, and return the new sum of squares of the residual `r`."""
    q[1:-1, 1:-1] = 4 * p[1:-1, 1:-1] - p[2:, 1:-1] - p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]
    step = squares / np.vdot(p, q)
    u += step * p
    r -= step * q
    remaining = np.vdot(r, r)
    p[...] = r + remaining / squares * p
    return remaining


x, y = (each / (args.size - 1) for each in np.mgrid[: args.size, : args.size])
exact = np.exp(x) * np.sin(np.pi * x) * np.sin(np.pi * y)
charge = (2 * np.pi**2 - 1) * exact - 2 * np.pi * np.exp(x) * np.cos(np.pi * x) * np.sin(np.pi * y)

# The edges stay 0 in all four, which is the boundary condition.
u, r, q = (np.zeros_like(exact) for _ in range(3))
r[1:-1, 1:-1] = charge[1:-1, 1:-1] / (args.size - 1) ** 2
p = r.copy()
first = squares = np.vdot(r, r)
iterations = 0
while squares > args.tolerance**2 * first:
    squares = iterate(u, r, p, q, squares)
    iterations += 1

error = abs(u - exact).max()
args.out.mkdir(parents=True, exist_ok=True)
hp.save(args.out / "potential.h5", {"u": u, "charge": charge})
if hp.world().rank == 0:
    print(f"After {iterations} iterations the largest error is {error:.2e}. The result is in {args.out}.")
