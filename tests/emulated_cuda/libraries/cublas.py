"""cuBLAS's products by NumPy, and its batched solvers by LAPACK. The names are cuBLAS's."""

import ctypes

import numpy as np

from . import cusolver
from .calls import DTYPES, matrix, pointers, queued, typed, vector

CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C = 0, 1, 2
CUBLAS_FILL_MODE_LOWER, CUBLAS_FILL_MODE_UPPER = 0, 1
CUBLAS_GEMM_DEFAULT, CUBLAS_GEMM_DEFAULT_TENSOR_OP = -1, 99
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_PEDANTIC, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 69, 77
CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F_PEDANTIC = 70, 71

_INT = np.dtype(np.int32)


def __getattr__(name):
    return typed("cuBLAS", name, globals())


def create():
    return 1


def destroy(handle):
    """Do nothing, since a handle holds nothing."""


def getVersion(handle):
    return 120901


def _scalar(address, dtype):
    """Read a factor from the host, which cuBLAS does during the call."""
    dtype = np.dtype("f") if dtype.itemsize == 2 else dtype
    return np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)[0]


def _operand(address, operation, rows, columns, leading, dtype):
    if operation == CUBLAS_OP_N:
        return matrix(address, rows, columns, leading, dtype)
    transposed = matrix(address, columns, rows, leading, dtype).T
    return transposed.conj() if operation == CUBLAS_OP_C else transposed


def _product(dtype, op_a, op_b, m, n, k, alpha, lda, ldb, beta, ldc):
    """Return the function that makes one such product, from the addresses of its three matrices."""
    alpha, beta = _scalar(alpha, dtype), _scalar(beta, dtype)

    def multiply(a, b, c):
        left, right = _operand(a, op_a, m, k, lda, dtype), _operand(b, op_b, k, n, ldb, dtype)
        found, result = left.astype(alpha.dtype) @ right.astype(alpha.dtype), matrix(c, m, n, ldc, dtype)
        if alpha != 1:
            found *= alpha
        result[...] = found + beta * result if beta else found

    return multiply


def gemmEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, *_):
    assert a_type == b_type == c_type, "the emulation has no products of mixed dtypes"
    queued(_product(DTYPES[c_type], op_a, op_b, m, n, k, alpha, lda, ldb, beta, ldc))(a, b, c)


def gemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, *rest):
    a, _, lda, a_step, b, _, ldb, b_step, beta, c, c_type, ldc, c_step, count, _, _ = rest
    ends = a, lda, a_step, b, ldb, b_step, beta, c, ldc, c_step, count
    _gemmStridedBatched(DTYPES[c_type], handle, op_a, op_b, m, n, k, alpha, *ends)


def _gemmStridedBatched(dtype, handle, op_a, op_b, m, n, k, alpha, *rest):
    a, lda, a_step, b, ldb, b_step, beta, c, ldc, c_step, count = rest
    multiply = queued(_product(dtype, op_a, op_b, m, n, k, alpha, lda, ldb, beta, ldc))
    for index in range(count):
        scale = index * dtype.itemsize
        multiply(a + scale * a_step, b + scale * b_step, c + scale * c_step)


def _gemmBatched(dtype, handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, count):
    _for_each(_product(dtype, op_a, op_b, m, n, k, alpha, lda, ldb, beta, ldc), count, a, b, c)


@queued
def _for_each(function, count, *tables):
    for addresses in zip(*(pointers(table, count) for table in tables), strict=True):
        function(*addresses)


@queued
def _getrfBatched(dtype, handle, n, a, lda, pivots, info, count):
    for index, address in enumerate(pointers(a, count)):
        at = index * _INT.itemsize
        cusolver.factor(dtype, handle, n, n, address, lda, None, pivots + n * at, info + at)


def _getrsBatched(dtype, handle, operation, n, columns, a, lda, pivots, b, ldb, info, count):
    ctypes.c_int.from_address(info).value = 0  # this one is on the host
    _solve_each(dtype, operation, n, columns, a, lda, pivots, b, ldb, count)


@queued
def _solve_each(dtype, operation, n, columns, a, lda, pivots, b, ldb, count):
    for index, (factors, sides) in enumerate(zip(pointers(a, count), pointers(b, count), strict=True)):
        cusolver.solve(
            dtype, operation, n, columns, factors, lda, pivots + index * n * _INT.itemsize, sides, ldb
        )


@queued
def _getriBatched(dtype, handle, n, a, lda, pivots, c, ldc, info, count):
    for address in pointers(c, count):
        matrix(address, n, n, ldc, dtype)[...] = np.eye(n)
    _solve_each.__wrapped__(dtype, CUBLAS_OP_N, n, n, a, lda, pivots, c, ldc, count)
    vector(info, count, _INT)[...] = 0
