"""Principal components of 2,000,000 x 64 float64: all variances, the first 8 axes, and their scores.

Everyone takes the SVD of the centred matrix, or of its QR factorisation's R. The eigenvalues of the
covariance matrix would be faster for all, but that method squares the condition number.
"""

import numpy as np
import scipy.linalg

import hpcparallel as hp

from .libraries import DASK, HEAT, NUMPY, OURS, cut_along, in_dask, in_heat, in_numpy, persisted

TITLE, TOLERANCE, MEMORY_GIB = "PCA", 1e-9, 6
ROWS, COLUMNS, KEPT = 2_000_000, 64, 8

CHOICES = {
    NUMPY: {"way": ["SciPy's qr", "qr", "svd"]},
    DASK: {
        "way": ["qr of each chunk", "qr", "svd"],
        "rows": [8000, 1000, 2000, 4000, 16_000, 64_000, 250_000],
    },
    HEAT: {"way": ["qr", "svd"]},
    OURS: {"way": ["qr", "svd"]},
}


def write_inputs(folder, is_small):
    rng = np.random.default_rng(0)
    mixing = 0.9 ** np.arange(COLUMNS)[:, None] * np.linalg.qr(rng.normal(size=(COLUMNS, COLUMNS))).Q
    samples = rng.normal(size=(4000 if is_small else ROWS, COLUMNS)) @ mixing
    np.save(folder / "x.npy", samples + rng.normal(size=COLUMNS))


def analyse(x, factor, convert=np.asarray, keep=lambda mean: mean):
    """`factor` gives the singular values and the right singular vectors, as NumPy's arrays."""
    centred = x - keep(x.sum(axis=0) / len(x))  # Heat's `mean` rounds to float32.
    values, vectors = factor(centred)
    axes = vectors[:KEPT] * np.sign(vectors[:KEPT, :1])  # An axis has no sign of its own.
    return {"variances": values**2 / (len(x) - 1), "axes": axes, "scores": centred @ convert(axes.T.copy())}


def of_triangle(r):
    return np.linalg.svd(in_numpy(r))[1:]


WAYS = {
    "svd": lambda a: map(in_numpy, np.linalg.svd(a, full_matrices=False)[1:]),
    "qr": lambda a: of_triangle(np.linalg.qr(a, mode="r")),
    "SciPy's qr": lambda a: of_triangle(scipy.linalg.qr(a, mode="raw", check_finite=False)[1]),
}


def with_numpy(folder, way):
    x = np.load(folder / "x.npy")
    return lambda: analyse(x, WAYS[way])


def with_hpcparallel(folder, way):
    x = hp.distribute(np.load(folder / "x.npy", mmap_mode="r"), cut_along(0))
    return lambda: analyse(x, WAYS[way])


def with_heat(folder, way):
    from bare_heat import heat

    ways = {
        "svd": lambda a: map(in_numpy, heat.linalg.svd(a, full_matrices=False)[1:]),
        "qr": lambda a: of_triangle(heat.linalg.qr(a, mode="r").R),
    }
    x = in_heat(np.load(folder / "x.npy"), 0)
    return lambda: analyse(x, ways[way], heat.array)


def with_dask(folder, way, rows):
    import dask.array as da

    def run():
        results = analyse(x, ways[way], keep=in_numpy)  # or the mean would be computed twice
        return results | {"scores": persisted(results["scores"])[0]}

    triangles = {"chunks": (COLUMNS, COLUMNS), "meta": np.empty((0, 0))}
    ways = {
        "svd": lambda a: da.compute(*da.linalg.svd(a, coerce_signs=False)[1:]),
        "qr": lambda a: of_triangle(da.linalg.qr(a)[1]),
        # Dask's `qr` can't leave out each chunk's Q.
        "qr of each chunk": lambda a: WAYS["qr"](in_numpy(a.map_blocks(np.linalg.qr, "r", **triangles))),
    }
    x = in_dask(np.load(folder / "x.npy"), (rows, -1))
    return run
