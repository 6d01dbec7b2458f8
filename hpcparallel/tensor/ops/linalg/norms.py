"""Norms."""

from __future__ import annotations

from typing import Any

import numpy as np

from ....comm import check_collective
from ....dtypes import accumulation_dtype
from ....errors import ArgumentError
from ...primitives.operands import Axis, TensorOrScalar, as_dimensions
from ...primitives.reduction import Reducer, squared_magnitude
from ...primitives.slices import with_extents
from ...registry import operation
from ...sharded import ShardedTensor
from .tall import svdvals

_MATRIX_ORDERS = ("fro", "f", "nuc", 1, -1, 2, -2, np.inf, -np.inf)


@operation(np.linalg.norm)
def norm(x: ShardedTensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> TensorOrScalar:
    """Return a vector or matrix norm."""
    dims = as_dimensions(axis, x.ndim)
    if len(dims) not in (1, 2) and not (ord is None and axis is None):
        raise ArgumentError(
            f"A norm is taken over one dimension or two, not {len(dims)}.\nGive axis=, or no ord=."
        )
    return _norm(x, ord, dims, keepdims, of_matrices=len(dims) == 2)


@operation(np.linalg.vector_norm)
def vector_norm(
    x: ShardedTensor, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2
) -> TensorOrScalar:
    """Return a vector norm over any dimensions."""
    return _norm(x, ord, as_dimensions(axis, x.ndim), keepdims, of_matrices=False)


@operation(np.linalg.matrix_norm)
def matrix_norm(x: ShardedTensor, *, keepdims: bool = False, ord: Any = "fro") -> TensorOrScalar:
    """Return a matrix norm over the last two dimensions."""
    return norm(x, ord, (-2, -1), keepdims)


def _norm(x: ShardedTensor, ord: Any, dims: tuple[int, ...], keepdims: bool, of_matrices: bool) -> Any:
    with check_collective(x.group.context, "norm") as agreement:
        _check_order(ord, dims, of_matrices)
        agreement.update(ord=ord if ord is None or isinstance(ord, str) else float(ord), axes=dims)
    if of_matrices and ord in (2, -2, "nuc"):
        return _of_singular_values(x, ord, dims, keepdims)
    is_euclidean = ord in (None, "fro", "f", 2)
    values: Any = (
        x if accumulation_dtype(x.dtype).kind in ("biufc" if is_euclidean else "fc") else x.astype(np.float64)
    )
    if is_euclidean:
        return _euclidean(values, dims, keepdims)
    magnitudes = abs(values)
    if of_matrices:
        rows, columns = dims
        magnitudes = magnitudes.sum(rows if abs(ord) == 1 else columns, keepdims=True)
    if of_matrices or abs(ord) == np.inf:
        if ord < 0:
            return magnitudes.min(dims, keepdims=keepdims)
        return (magnitudes.max if magnitudes.size else magnitudes.sum)(dims, keepdims=keepdims)
    if ord == 0:
        return (magnitudes != 0).sum(dims, magnitudes.dtype, keepdims=keepdims)
    return (magnitudes ** float(ord)).sum(dims, keepdims=keepdims) ** (1 / float(ord))


def _check_order(order: Any, dims: tuple[int, ...], of_matrices: bool) -> None:
    is_number = isinstance(order, int | float | np.integer | np.floating)
    for_matrices = (is_number or isinstance(order, str)) and order in _MATRIX_ORDERS
    if order is not None and not (for_matrices if of_matrices else is_number):
        raise ArgumentError(f"There is no norm of order {order!r} over {len(dims)} dimensions.")


def _of_singular_values(x: Any, order: Any, dims: tuple[int, ...], keepdims: bool) -> Any:
    values = svdvals(x if min(dims) == x.ndim - 2 else np.moveaxis(x, dims, (-2, -1)))
    reduce = values.min if order == -2 else values.max if order == 2 and values.shape[-1] else values.sum
    shape = tuple(1 if dim in dims else n for dim, n in enumerate(x.shape))
    return with_extents(reduce(-1, keepdims=True), shape) if keepdims else reduce(-1)


def _euclidean(t: ShardedTensor, dims: tuple[int, ...], keepdims: bool) -> Any:
    job = Reducer("sum", t, dims, keepdims, np.float64 if t.dtype.kind in "biu" else None)
    working = accumulation_dtype(job.dtype)
    squares = job.reduce("sum", np.finfo(working).dtype, lambda: squared_magnitude(job.block.astype(working)))
    return job.result(job.xp.sqrt(squares), np.empty(0, job.dtype).real.dtype)
