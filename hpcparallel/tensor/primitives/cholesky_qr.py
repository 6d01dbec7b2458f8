"""The R factor of many rows on the host, by matrix products, which are faster than Householder's reflections.

R is the Cholesky factor of A^H A, but forming that squares the condition number. So A is first divided by
the R of a sample of its rows. If that leaves its columns nearly orthogonal, the squaring does no harm, and
the result is as accurate as Householder's, whatever the condition of A. If not, there is no result.
"""

import importlib

import numpy as np

from ...dtypes import Array

# Of the divided matrix's A^H A. The rounding errors are at most about this many times Householder's.
_WORST_CONDITION = 10


def r_by_cholesky(rows: Array, sample_r: Array, height: int) -> Array | None:
    """Return R, in the dtype of `sample_r` and with any signs. This holds `height` rows at a time."""
    dtype, n = sample_r.dtype, len(sample_r)
    if not (np.isfinite(sample_r).all() and sample_r.diagonal().all()):
        return None
    names = "trsm", "herk" if dtype.kind == "c" else "syrk"
    solve, add_products = importlib.import_module("scipy.linalg.blas").get_blas_funcs(names, dtype=dtype)
    divisor, room = np.asfortranarray(sample_r), np.empty((height, n), dtype)
    products = np.zeros((n, n), dtype, order="F")
    for start in range(0, len(rows), height):
        tile = room[: len(rows) - start]
        tile[...] = rows[start : start + height]
        # To BLAS, a row-major matrix is the transpose. A product with the inverse would be less accurate.
        divided = solve(1, divisor, tile.T, trans_a=1, overwrite_b=True)
        products = add_products(1, divided, 1, products, lower=True, overwrite_c=True)
    if not np.isfinite(products).all():
        return None
    values = np.linalg.eigvalsh(products)
    if not values[0] > values[-1] / _WORST_CONDITION:
        return None
    r: Array = np.triu(np.linalg.cholesky(products).T @ sample_r)
    return r
