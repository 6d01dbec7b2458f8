"""Linear algebra."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...comm import check_collective
from ...device import blocks
from ...device.blocks import Block
from ...dtypes import DType, accumulation_dtype
from ...errors import ArgumentError, UnsupportedError
from ...layout import Shape
from ..primitives.matmul import multiply_in_panels
from ..primitives.operands import (
    NumpyErrors,
    Operand,
    TensorOrScalar,
    align_operand,
    as_array_operand,
    as_dimensions,
    common_group_and_device,
    first_tensor,
    signatures_of,
)
from ..primitives.reduction import Reducer, squared_magnitude
from ..primitives.slices import with_dims
from ..registry import call_numpy_function, operation
from ..sharded import USE_APPLY_OR_GATHER, ShardedTensor, check_out, resolved


@operation(np.matmul)
def matmul(x1: Any, x2: Any, out: Any = None) -> TensorOrScalar:
    """Multiply matrices or vectors, as the operator `@` does."""
    a, b = as_array_operand(x1), as_array_operand(x2)
    lead = next((each for each in (a, b) if isinstance(each, ShardedTensor)), None)
    if lead is None:
        raise UnsupportedError(
            "A product of two arrays can't be written into a ShardedTensor.\nUse t[...] = a @ b."
        )
    with check_collective(lead.group.context, "matmul") as agreement, NumpyErrors("matmul"):
        blocks.namespace(common_group_and_device("matmul", [a, b])[1])
        _check_shapes(a.shape, b.shape)
        dtype = np.matmul(np.empty(0, a.dtype), np.empty(0, b.dtype)).dtype
        if out is not None:
            _check_target(out, lead, a.shape[:-1] + b.shape[1:], dtype)
        agreement.update(operands=signatures_of([a, b, out]))
    kept = (0,) * (a.ndim - 1) + (1,) * (b.ndim - 1)
    product = multiply_in_panels(
        _as_matrix(a, (None, 0)), _as_matrix(b, (0, None)), lead, accumulation_dtype(dtype)
    )
    result = with_dims(product, kept).astype(dtype, copy=False)
    if out is not None:
        out[...] = result
        return out
    return result if kept else result.gather()[()]


@operation(np.dot)
def dot(a: Any, b: Any) -> TensorOrScalar:
    """Multiply matrices or vectors, or by a scalar."""
    return (
        matmul(a, b) if np.ndim(a) and np.ndim(b) else np.multiply(as_array_operand(a), as_array_operand(b))
    )


@operation(method="dot")
def _dot_method(t: ShardedTensor, other: Any) -> TensorOrScalar:
    """Return `np.dot(t, other)`.

    Parameters
    ----------
    other : ShardedTensor, array or scalar
        The right operand.
    """
    return call_numpy_function(np.dot, (t, other), {})


def _check_shapes(a: Shape, b: Shape) -> None:
    if len(a) > 2 or len(b) > 2:
        raise UnsupportedError(
            f"@ multiplies matrices and vectors, not stacks: these have shapes {a} and {b}.\n"
            f"{USE_APPLY_OR_GATHER}"
        )
    if not a or not b or a[-1] != b[0]:
        raise ArgumentError(
            f"@ needs the last extent on its left to be the first on its right, unlike shapes {a} and {b}."
        )


def _check_target(out: Any, lead: ShardedTensor, shape: Shape, dtype: DType) -> None:
    like = ShardedTensor(lead.local, shape, lead.layout, lead.group)
    fits = isinstance(out, ShardedTensor) and np.can_cast(dtype, out.dtype, "same_kind")
    check_out(out, like, getattr(out, "layout", lead.layout), out.dtype if fits else dtype)


def _as_matrix(value: Operand, origins: tuple[int | None, ...]) -> Operand:
    if isinstance(value, ShardedTensor):
        return resolved(value) if value.ndim == 2 else with_dims(resolved(value), origins)
    return value if value.ndim == 2 else value[tuple(None if dim is None else slice(None) for dim in origins)]


@operation(np.linalg.norm)
def norm(x: ShardedTensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> TensorOrScalar:
    """Return a vector or matrix norm that needs no singular values."""
    with check_collective(x.group.context, "norm") as agreement:
        dims = as_dimensions(axis, x.ndim)
        _check_order(ord, dims, flattens=axis is None)
        agreement.update(ord=ord if ord is None or isinstance(ord, str) else float(ord), axes=dims)
    is_euclidean = ord in (None, "fro", "f", 2)
    values: Any = (
        x if accumulation_dtype(x.dtype).kind in ("biufc" if is_euclidean else "fc") else x.astype(np.float64)
    )
    if is_euclidean:
        return _euclidean(values, dims, keepdims)
    magnitudes = abs(values)
    if len(dims) == 2:
        rows, columns = dims
        magnitudes = magnitudes.sum(rows if abs(ord) == 1 else columns, keepdims=True)
    if len(dims) == 2 or abs(ord) == np.inf:
        if ord < 0:
            return magnitudes.min(dims, keepdims=keepdims)
        return (magnitudes.max if magnitudes.size else magnitudes.sum)(dims, keepdims=keepdims)
    if ord == 0:
        return (magnitudes != 0).sum(dims, magnitudes.dtype, keepdims=keepdims)
    return (magnitudes ** float(ord)).sum(dims, keepdims=keepdims) ** (1 / float(ord))


def _check_order(order: Any, dims: tuple[int, ...], flattens: bool) -> None:
    if order is None and flattens:
        return
    if len(dims) not in (1, 2):
        raise ArgumentError(
            f"A norm is taken over one dimension or two, not {len(dims)}.\nGive axis=, or no ord=."
        )
    is_number = isinstance(order, int | float | np.integer | np.floating)
    if len(dims) == 2 and (is_number or isinstance(order, str)) and order in (2, -2, "nuc"):
        raise UnsupportedError(f"The matrix norm {order!r} needs singular values.\n{USE_APPLY_OR_GATHER}")
    if not (is_number or isinstance(order, str | None)) or not (
        order in (None, "fro", "f", 1, -1, np.inf, -np.inf) if len(dims) == 2 else is_number or order is None
    ):
        raise ArgumentError(f"There is no norm of order {order!r} over {len(dims)} dimensions.")


def _euclidean(t: ShardedTensor, dims: tuple[int, ...], keepdims: bool) -> Any:
    job = Reducer("sum", t, dims, keepdims, np.float64 if t.dtype.kind in "biu" else None)
    working = accumulation_dtype(job.dtype)
    squares = job.reduce("sum", np.finfo(working).dtype, lambda: squared_magnitude(job.block.astype(working)))
    return job.result(job.xp.sqrt(squares), np.empty(0, job.dtype).real.dtype)


@operation(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    """Return the inner product of the flattened operands, with the first conjugated."""
    operands = [as_array_operand(each) for each in (a, b)]
    lead = first_tensor(operands)
    with check_collective(lead.group.context, "vdot") as agreement, NumpyErrors("vdot"):
        group, device = common_group_and_device("vdot", operands)
        if operands[0].size != operands[1].size:
            raise ArgumentError(
                f"vdot needs equal sizes, but got shapes {operands[0].shape} and {operands[1].shape}."
            )
        dtype = np.result_type(*(each.dtype for each in operands))
        agreement.update(operands=signatures_of(operands))
    job = Reducer("sum", lead, None)
    frame, working = job.tensor, accumulation_dtype(dtype)
    left, right = (
        job.block
        if each is lead
        else align_operand(_shaped_like(each, frame), frame.layout, frame.shape, group, device)
        for each in operands
    )

    def compute() -> Block:
        return job.xp.vdot(left.astype(working, copy=False), right.astype(working, copy=False))

    return job.result(job.over_ranks("sum", working, compute), dtype)


def _shaped_like(value: Operand, frame: ShardedTensor) -> Operand:
    if value.shape == frame.shape:
        return value
    if isinstance(value, ShardedTensor):
        return value.reshape(frame.shape, layout=frame.layout)
    return value.reshape(frame.shape)
