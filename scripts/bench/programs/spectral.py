"""The solver of scripts/examples/navier_stokes.py: 3 Runge-Kutta steps on 128^3 points, in float64.

A vector is a list of its three components, so that one solver serves all libraries. It starts from the 3-D
Taylor-Green vortex with some noise, which gives every term and every wave a part in the result.
"""

import functools

import numpy as np
import scipy.fft

import hpcparallel as hp

from .libraries import DASK, HEAT, NUMPY, OURS, cut_along, in_dask, in_heat, persisted

TITLE, TOLERANCE, MEMORY_GIB = "Spectral solver", 1e-12, 3
SIZE, STEPS, VISCOSITY = 128, 3, 0.01
DT = np.float64(0.005)  # Heat would round a Python float to float32.

CHOICES = {
    NUMPY: {"fft": ["SciPy", "NumPy"]},
    DASK: {"slabs": [1, 2, 4, 8, 16], "persist": ["step", "stage"], "fft": ["SciPy", "NumPy"]},
    HEAT: {"split": [0, 1]},
    OURS: {"split": [0, 1], "fuse": [True, False]},
}
_FFTS = {"SciPy": scipy.fft, "NumPy": np.fft}


def write_inputs(folder, is_small):
    n = 16 if is_small else SIZE
    x, y, z = np.meshgrid(*[2 * np.pi * np.arange(n) / n] * 3, indexing="ij")
    vortex = np.cos(z) * np.stack([np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y), 0 * z])
    np.save(folder / "u.npy", vortex + np.random.default_rng(0).normal(0, 0.05, vortex.shape))


def cross(a, b):
    return [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]


def solver(folder, physical, spectral, to_spectrum, to_field, decorate=lambda step: step, keep=list):
    """Return the solver. `physical` and `spectral` make a library's array from NumPy's, for each space."""
    start = list(map(physical, np.load(folder / "u.npy")))
    n = len(start[0])
    waves = np.fft.fftfreq(n, 1 / n).round()
    plain = np.meshgrid(waves, waves, abs(waves[: n // 2 + 1]), indexing="ij", sparse=True)
    squares = sum(each * each for each in plain)
    k, ik = ([spectral(factor * each) for each in plain] for factor in (1, 1j))
    over_k_squared, damping = spectral(1 / np.maximum(squares, 1)), spectral(VISCOSITY * squares)
    is_unaliased = spectral(functools.reduce(np.logical_and, [3 * abs(each) < n for each in plain]))

    def tendency(u_hat):
        u, vorticity = ([to_field(each) for each in vector] for vector in (u_hat, cross(ik, u_hat)))
        force = [to_spectrum(each) for each in cross(u, vorticity)]
        pressure = (k[0] * force[0] + k[1] * force[1] + k[2] * force[2]) * over_k_squared
        return keep(is_unaliased * (force[c] - k[c] * pressure - damping * u_hat[c]) for c in range(3))

    @decorate
    def step(u_hat):
        total = slope = tendency(u_hat)
        for fraction, weight in ((0.5, 2), (0.5, 2), (1, 1)):
            slope = tendency([u_hat[c] + slope[c] * (fraction * DT) for c in range(3)])
            total = [total[c] + weight * slope[c] for c in range(3)]
        return [u_hat[c] + total[c] * (DT / 6) for c in range(3)]

    def run():
        u_hat = [to_spectrum(each) for each in start]
        for _ in range(STEPS):
            u_hat = step(u_hat)
        return dict(zip("uvw", map(to_field, u_hat), strict=True))

    return run


def with_numpy(folder, fft):
    return solver(folder, np.asarray, np.asarray, _FFTS[fft].rfftn, _FFTS[fft].irfftn)


def with_hpcparallel(folder, split, fuse):
    physical, spectral = cut_along(split), cut_along(1 - split)
    return solver(
        folder,
        lambda values: hp.distribute(values, physical),
        lambda values: values if 1 in values.shape else hp.distribute(values, spectral),
        functools.partial(hp.fft.rfftn, layout=spectral),
        functools.partial(hp.fft.irfftn, layout=physical),
        hp.fuse if fuse else lambda step: step,
    )


def with_heat(folder, split):
    """Heat's `rfftn` would move the data twice, so the spectrum stays split along the other dimension."""
    from bare_heat import heat

    other, fft = 1 - split, heat.fft

    def to_spectrum(field):
        return fft.fft(fft.rfftn(field, axes=(other, 2)).resplit_(other), axis=split)

    def to_field(spectrum):
        return fft.irfftn(fft.ifft(spectrum, axis=split).resplit_(split), axes=(other, 2))

    return solver(
        folder,
        lambda values: in_heat(values, split),
        lambda values: in_heat(values, other if values.shape[other] > 1 else None),
        *((to_spectrum, to_field) if heat.MPI_WORLD.size > 1 else (fft.rfftn, fft.irfftn)),
    )


def with_dask(folder, slabs, persist, fft):
    """With one slab there is nothing to move, and the components are transformed side by side."""
    from dask.array.fft import fft_wrap

    rfftn, irfftn, forward, inverse = (
        fft_wrap(getattr(_FFTS[fft], name)) for name in ("rfftn", "irfftn", "fft", "ifft")
    )
    thickness = len(np.load(folder / "u.npy", mmap_mode="r")[0]) // slabs
    physical, spectral = (thickness, -1, -1), (-1, thickness, -1)

    def to_spectrum(field):
        return forward(rfftn(field, axes=(1, 2)).rechunk(spectral), axis=0)

    def to_field(spectrum):
        return irfftn(inverse(spectrum, axis=0).rechunk(physical), axes=(1, 2))

    solve = solver(
        folder,
        lambda values: in_dask(values, physical),
        lambda values: in_dask(values, spectral),
        *((to_spectrum, to_field) if slabs > 1 else (rfftn, irfftn)),
        lambda step: lambda u_hat: persisted(*step(u_hat)),
        (lambda slope: persisted(*slope)) if persist == "stage" else list,
    )
    return lambda: dict(zip("uvw", persisted(*solve().values()), strict=True))
