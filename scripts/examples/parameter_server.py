"""Least squares by asynchronous gradient descent. Rank 0 serves the weights, and the others have the data.

mpiexec -n 4 python scripts/examples/parameter_server.py
"""

import argparse

import numpy as np

import hpcparallel as hp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=400, help="updates from each worker")
args = parser.parse_args()

SERVER = 0
TRUE_WEIGHTS = np.array([3.0, -1.0, 0.5, 2.0])

world = hp.world()
if world.size < 2:
    parser.error("it needs a server and a worker: start at least 2 ranks")
# A gradient is stale by as many updates as there are other workers, so more of them take smaller steps.
rate = 0.3 / (world.size - 1)

if world.rank == SERVER:
    weights = np.zeros_like(TRUE_WEIGHTS)
    updates = 0

    def push(gradient):
        global updates
        weights[:] -= rate * gradient
        updates += 1

    world.serve({"pull": lambda: weights, "push": push})
    print(f"After {updates} updates the weights are {weights.round(6).tolist()}")
else:
    rng = np.random.default_rng(world.rank)
    for _ in range(args.steps):
        pulling = world.icall(SERVER, "pull")
        x = rng.standard_normal((64, len(TRUE_WEIGHTS)))  # the next batch is made while the call is under way
        residual = x @ pulling.result() - x @ TRUE_WEIGHTS
        world.call(SERVER, "push", x.T @ residual / len(x))
    world.disconnect(SERVER)
