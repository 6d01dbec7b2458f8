"""cuSOLVER's dense routines, by LAPACK. The names are cuSOLVER's.

As on a GPU, a singular or indefinite matrix raises nothing. It sets `info`, which CuPy ignores by default.
"""

import numpy as np

from .calls import DTYPES, matrix, pointers, queued, typed, vector

CUSOLVER_EIG_MODE_NOVECTOR, CUSOLVER_EIG_MODE_VECTOR = 0, 1
_LOWER = 0


def __getattr__(name):
    if name.endswith("_bufferSize"):
        # The routines whose names start with x have a workspace on the host too.
        return lambda *_: (1, 1) if name.startswith("x") else 1
    return typed("cuSOLVER", name, globals())


def create():
    return 1


def destroy(handle):
    """Do nothing, since a handle holds nothing."""


createParams, destroyParams = create, destroy


def _lapack(name, dtype):
    from scipy.linalg import get_lapack_funcs  # slow to import, and most processes never get here

    return get_lapack_funcs(name, dtype=dtype)


def _report(info, status=0):
    vector(info, 1, np.int32)[0] = status


def factor(dtype, handle, m, n, a, lda, work, pivots, info):
    a = matrix(a, m, n, lda, dtype)
    a[...], rows, status = _lapack("getrf", dtype)(a)
    vector(pivots, min(m, n), np.int32)[...] = rows + 1
    _report(info, status)


def solve(dtype, operation, n, columns, a, lda, pivots, b, ldb):
    b, rows = matrix(b, n, columns, ldb, dtype), vector(pivots, n, np.int32) - 1
    if b.size:
        b[...], _ = _lapack("getrs", dtype)(matrix(a, n, n, lda, dtype), rows, b, trans=operation)


_getrf = queued(factor)


@queued
def _getrs(dtype, handle, operation, n, columns, a, lda, pivots, b, ldb, info):
    solve(dtype, operation, n, columns, a, lda, pivots, b, ldb)
    _report(info)


def _cholesky(dtype, fill, n, a, lda, info):
    a = matrix(a, n, n, lda, dtype)
    a[...], status = _lapack("potrf", dtype)(a, lower=fill == _LOWER, clean=False)
    if status:
        a[status - 1 :, status - 1 :] = np.nan
    _report(info, status)


@queued
def _potrf(dtype, handle, fill, n, a, lda, work, work_size, info):
    _cholesky(dtype, fill, n, a, lda, info)


@queued
def _potrfBatched(dtype, handle, fill, n, a, lda, info, count):
    for index, address in enumerate(pointers(a, count)):
        _cholesky(dtype, fill, n, address, lda, info + 4 * index)


@queued
def _geqrf(dtype, handle, m, n, a, lda, tau, work, work_size, info):
    a = matrix(a, m, n, lda, dtype)
    a[...], vector(tau, min(m, n), dtype)[...], _, status = _lapack("geqrf", dtype)(a)
    _report(info, status)


@queued
def _orgqr(dtype, handle, m, n, k, a, lda, tau, work, work_size, info):
    a = matrix(a, m, n, lda, dtype)
    a[...], _, status = _lapack("orgqr", dtype)(a, vector(tau, k, dtype))
    _report(info, status)


_ungqr = _orgqr


def _finite(a):
    """Return a matrix that NumPy won't raise for, and the factor that makes its results NaN if it would."""
    return (a, 1) if np.isfinite(a).all() else (np.zeros_like(a), np.nan)


@queued
def _gesvd(dtype, handle, u_job, v_job, m, n, a, lda, s, u, ldu, vt, ldvt, work, work_size, real_work, info):
    given, spoiled = _finite(matrix(a, m, n, lda, dtype))
    left, values, right = np.linalg.svd(given, full_matrices=chr(u_job) == "A")
    vector(s, n, values.dtype)[...] = values * spoiled
    for job, found, address, leading in (u_job, left, u, ldu), (v_job, right, vt, ldvt):
        if chr(job) == "O":  # overwrites the input
            address, leading = a, lda
        if chr(job) != "N":
            matrix(address, *found.shape, leading, dtype)[...] = found * spoiled
    _report(info)


@queued
def xsyevd(handle, params, job, fill, n, a_type, a, lda, w_type, w, *rest):
    a = matrix(a, n, n, lda, DTYPES[a_type])
    given, spoiled = _finite(np.tril(a) if fill == _LOWER else np.triu(a))
    values, vectors = np.linalg.eigh(given, "L" if fill == _LOWER else "U")
    vector(w, n, DTYPES[w_type])[...], a[...] = values * spoiled, vectors * spoiled
    _report(rest[-1])


@queued
def xgeev(handle, params, left_job, job, n, a_type, a, lda, w_type, w, _, left, ldl, v_type, v, ldv, *rest):
    dtype = DTYPES[a_type]
    given, spoiled = _finite(matrix(a, n, n, lda, dtype))
    *parts, _, vectors, status = _lapack("geev", dtype)(given, compute_vl=False)
    values = parts[0] if dtype.kind == "c" else parts[0] + 1j * parts[1]
    vector(w, n, DTYPES[w_type])[...] = values * spoiled
    if job == CUSOLVER_EIG_MODE_VECTOR:
        matrix(v, n, n, ldv, dtype)[...] = vectors * spoiled
    _report(rest[-1], status)
