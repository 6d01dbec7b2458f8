"""Sorting, scans, masks, medians and QR, beside one NumPy process.

    mpiexec -n 2 python scripts/bench/numpy_functions.py [speed] [growth]
    mpiexec -n 8 python scripts/bench/numpy_functions.py memory

Every rank uses one thread. The data is float64, cut by rows.
"""

import sys
import tracemalloc

import numpy as np
import scipy.linalg  # noqa: F401 (its BLAS must be loaded before the threads are limited)
from computing import on_first_rank, speed_up
from threadpoolctl import threadpool_limits
from timing import MIB, Targets, extra_peak_mib, median_seconds

import hpcparallel as hp

# Each work has its shape and its target speed-up.
WORKS = {
    "sort": (np.sort, (2**24,), 1.4),
    "cumsum": (np.cumsum, (2**24,), 1.3),
    "t[t > 0.5]": (lambda t: t[t > 0.5], (2**24,), 1.4),
    "median along the cut": (lambda t: np.median(t, axis=0), (4096, 4096), 1.5),
    "qr": (np.linalg.qr, (2**18, 64), 3),
}


def speed(world, targets, name, work, shape, bound):
    t = hp.random.default_rng(0).random(shape)
    whole = t.gather(root=0)
    actions = {"ours": lambda: work(t), "NumPy": on_first_rank(world, lambda: work(whole))}
    times = median_seconds(world.comm, actions, repeats=5 if name == "qr" else 11)
    speed_up(targets, f"{name}, speed-up over NumPy", times["ours"], times["NumPy"], bound)


def growth(world, targets, name, work, shape, bound):
    # Both sizes are far beyond the caches.
    small, large = (hp.random.default_rng(0).random((n * (shape[0] // 2), *shape[1:])) for n in (1, 10))
    times = median_seconds(world.comm, {"small": lambda: work(small), "large": lambda: work(large)}, 5)
    targets.ratio(f"{name}, ten times the rows", times["large"], times["small"], 12)


def memory(world, targets, name, work, shape, bound):
    t = hp.random.default_rng(0).random(shape)
    for kind, values in (("", t), (", 90% ties", np.where(t < 0.9, 0.75, t))):
        work(values[: len(t) // 16])  # The first call loads libraries, and sets up MPI's buffers.
        # Resident memory misses what malloc reuses, and tracemalloc what libraries allocate.
        tracemalloc.start()
        resident = extra_peak_mib(world.comm, lambda values=values: work(values)) * MIB
        traced = max(world.comm.allgather(tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
        shards = max(resident, traced) * world.size / t.nbytes
        targets.at_most(f"{name}{kind}, shards beside the input", shards, 6)


def main():
    parts = {part.__name__: part for part in (speed, growth, memory)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"There is no part {sorted(unknown)[0]!r}. Choose from {', '.join(parts)}.")
    world, targets = hp.world(), Targets()
    with threadpool_limits(1):
        for part in sys.argv[1:] or ("speed", "growth"):
            for name, work in WORKS.items():
                parts[part](world, targets, name, *work)
    targets.show(world.comm)


if __name__ == "__main__":
    main()
