"""Laplace's equation by Jacobi's method: 40 sweeps of 4096 x 4096 float64, and the change at every tenth.

Everyone exchanges one row of neighbours for each sweep.
"""

import functools

import numpy as np

import hpcparallel as hp

from .libraries import DASK, HEAT, NUMPY, OURS, cut_along, in_dask, in_heat, persisted

TITLE, TOLERANCE, MEMORY_GIB = "Stencil solver", 1e-14, 3
SIZE, ROUNDS, SWEEPS = 4096, 4, 10

CHOICES = {
    NUMPY: {"way": ["out=", "slices"]},
    DASK: {
        "way": ["map_overlap of Numba", "map_overlap", "slices"],
        "chunks": ["512x4096", "2048x4096", "1024x4096", "256x4096", "128x4096", "1024x1024", "2048x2048"],
        "persist": ["round", "sweep"],
    },
    HEAT: {"way": ["get_halo", "slices"], "split": [0, 1]},
    OURS: {"split": [0, 1], "fuse": [True, False]},
}


def write_inputs(folder, is_small):
    np.save(folder / "u.npy", np.random.default_rng(0).random((64 if is_small else SIZE,) * 2))


def by_slices(a, b):
    b[1:-1, 1:-1] = 0.25 * (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2])


def without_temporaries(a, b, add=np.add):
    inner = b[1:-1, 1:-1]
    add(a[2:, 1:-1], a[:-2, 1:-1], out=inner)
    inner += a[1:-1, 2:]
    inner += a[1:-1, :-2]
    inner *= 0.25


def largest_change(a, b):
    return abs(a - b).max()


def solve(a, b, sweep, change=largest_change):
    changes = []
    for _ in range(ROUNDS):
        for _ in range(SWEEPS):
            sweep(a, b)
            a, b = b, a
        changes.append(float(change(a, b)))
    return {"u": a, "changes": changes}


def with_numpy(folder, way):
    a = np.load(folder / "u.npy")
    return functools.partial(solve, a, a.copy(), by_slices if way == "slices" else without_temporaries)


def with_hpcparallel(folder, split, fuse):
    a = hp.distribute(np.load(folder / "u.npy"), cut_along(split))
    parts = by_slices, largest_change
    return functools.partial(solve, a, a.copy(), *(map(hp.fuse, parts) if fuse else parts))


def with_heat(folder, way, split):
    import torch

    def with_halos(a, b):
        """Compute on each rank's PyTorch tensor, and then on the rows beside its neighbours."""
        a.get_halo(1)
        without_temporaries(a.larray, b.larray, torch.add)
        old, new = (each.larray.movedim(split, 0) for each in (a, b))
        for halo, edge, inside in ((a.halo_prev, 0, 1), (a.halo_next, -1, -2)):
            if halo is not None:
                across = halo.flatten()[1:-1] + old[inside, 1:-1]
                new[edge, 1:-1] = 0.25 * (across + old[edge, 2:] + old[edge, :-2])

    a = in_heat(np.load(folder / "u.npy"), split)
    sweep = by_slices if way == "slices" else with_halos
    return functools.partial(solve, a, a.copy(), sweep, lambda a, b: (a - b).abs().max())


def by_loops(a, b):
    for i in range(1, a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            b[i, j] = 0.25 * (a[i + 1, j] + a[i - 1, j] + a[i, j + 1] + a[i, j - 1])


@functools.cache
def compiled_loops():
    """Dask's examples give stencils to Numba."""
    import numba

    return numba.njit(by_loops, nogil=True)


def swept_block(a, compiles):
    b = np.empty_like(a)
    b[[0, -1]], b[:, [0, -1]] = a[[0, -1]], a[:, [0, -1]]
    (compiled_loops() if compiles else without_temporaries)(a, b)
    return b


def with_dask(folder, way, chunks, persist):
    def swept(a):
        if way == "slices":
            by_slices(a, b := a.copy())
            return b
        return a.map_overlap(swept_block, 1, "none", meta=a._meta, compiles="Numba" in way)

    def run(a):
        changes = []
        for _ in range(ROUNDS):
            for _ in range(SWEEPS - 1):
                a = persisted(swept(a))[0] if persist == "sweep" else swept(a)
            a, change = persisted(b := swept(a), largest_change(a, b))
            changes.append(float(change))
        return {"u": a, "changes": changes}

    return functools.partial(run, in_dask(np.load(folder / "u.npy"), tuple(map(int, chunks.split("x")))))
