"""The standard's `linalg` extension."""

import numpy as np

from .wrapping import from_numpy

_NAMESAKES = from_numpy(
    np.linalg,
    "cholesky cross det diagonal eig eigh eigvals eigvalsh inv lstsq matmul matrix_norm matrix_power "
    "matrix_rank matrix_transpose norm outer pinv qr slogdet solve svd svdvals tensordot trace vecdot "
    "vector_norm",
)
globals().update(_NAMESAKES)

LinAlgError = np.linalg.LinAlgError

__all__ = list(_NAMESAKES)
