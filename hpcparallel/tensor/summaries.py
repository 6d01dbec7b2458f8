"""Norms, inner products, comparisons and counts of whole tensors."""

from typing import Any

import numpy as np
import xxhash

from ..comm import check_collective, propagate_errors
from ..device import blocks
from ..device.blocks import Block
from ..dtypes import Array
from ..errors import ArgumentError, UnsupportedError
from ..layout.shapes import whole_number
from .elementwise import compare, isclose
from .operands import (
    INSTEAD,
    NumpyErrors,
    Operand,
    aligned,
    as_array_operand,
    as_dimensions,
    described,
    first_tensor,
    home_of,
    widened,
)
from .reductions import Reducer, squared_magnitude
from .sharded import ShardedTensor, resolved

_COUNTED_AT_ONCE = 1 << 18  # bincount makes an index of 8 bytes from each value


def norm(x: ShardedTensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    with check_collective(x.group.context, "norm") as agreement:
        dims = as_dimensions(axis, x.ndim)
        _check_order(ord, dims, flattens=axis is None)
        agreement.update(ord=ord if ord is None or isinstance(ord, str) else float(ord), axes=dims)
    is_euclidean = ord in (None, "fro", "f", 2)
    values: Any = x if widened(x.dtype).kind in ("biufc" if is_euclidean else "fc") else x.astype(np.float64)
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
        raise UnsupportedError(f"The matrix norm {order!r} needs singular values.\n{INSTEAD}")
    if not (is_number or isinstance(order, str | None)) or not (
        order in (None, "fro", "f", 1, -1, np.inf, -np.inf) if len(dims) == 2 else is_number or order is None
    ):
        raise ArgumentError(f"There is no norm of order {order!r} over {len(dims)} dimensions.")


def _euclidean(t: ShardedTensor, dims: tuple[int, ...], keepdims: bool) -> Any:
    job = Reducer("sum", t, dims, keepdims, np.float64 if t.dtype.kind in "biu" else None)
    working = widened(job.dtype)
    squares = job.reduce("sum", np.finfo(working).dtype, lambda: squared_magnitude(job.block.astype(working)))
    return job.result(job.xp.sqrt(squares), np.empty(0, job.dtype).real.dtype)


def vdot(a: Any, b: Any) -> Any:
    operands = [as_array_operand(each) for each in (a, b)]
    lead = first_tensor(operands)
    with check_collective(lead.group.context, "vdot") as agreement, NumpyErrors("vdot"):
        group, device = home_of("vdot", operands)
        if operands[0].size != operands[1].size:
            raise ArgumentError(
                f"vdot needs equal sizes, but got shapes {operands[0].shape} and {operands[1].shape}."
            )
        dtype = np.result_type(*(each.dtype for each in operands))
        agreement.update(operands=described(operands))
    job = Reducer("sum", lead, None)
    frame, working = job.tensor, widened(dtype)
    left, right = (
        job.block
        if each is lead
        else aligned(_shaped_like(each, frame), frame.layout, frame.shape, group, device)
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


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    first, second = operands = [as_array_operand(each) for each in (a1, a2)]
    with check_collective(home_of("array_equal", operands)[0].context, "array_equal") as agreement:
        agreement.update(operands=described(operands))
    if first.shape != second.shape:
        return False

    def same(a: Block, b: Block) -> Block:
        return (a == b) | (a != a) & (b != b) if equal_nan else a == b

    return bool(compare(same, first, second).all())


def count_nonzero(a: ShardedTensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.astype(bool, copy=False).sum(axis, np.intp, keepdims=keepdims)


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, Array]:
    """Both results are NumPy arrays, on every rank."""
    if isinstance(bins, str):
        raise UnsupportedError(
            f"bins={bins!r} needs all the values at once.\nGive a number of bins, or their edges."
        )
    t, own, own_weights = _samples("histogram", a, weights)
    if t.dtype == bool:
        t, own = t.astype(np.uint8), own.astype(np.uint8)
    if range is None and not np.ndim(bins) and t.size:
        range = t.min(), t.max()
    with check_collective(t.group.context, "histogram") as agreement, NumpyErrors("histogram"):
        no_weights = None if own_weights is None else np.empty(0, own_weights.dtype)
        zeros, edges = np.histogram(np.empty(0, t.dtype), bins, range, weights=no_weights)
        if t.device == "cpu":  # equal bins have a faster path than their edges
            counts, _ = np.histogram(own, bins, range, weights=own_weights)
        else:  # CuPy would round the edges in its own way
            counts, _ = blocks.namespace(t.device).histogram(own, edges, weights=own_weights)
        # Facts are kept in a cache, where many edges would pile up.
        agreement.update(
            bins=zeros.size, edges=xxhash.xxh3_64_hexdigest(edges.astype(float).data), density=bool(density)
        )
    counts = t.group.allreduce(blocks.on_host(counts).astype(zeros.dtype, copy=False))
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    """The result is a NumPy array, on every rank."""
    t, own, own_weights = _samples("bincount", x, weights)
    if t.ndim != 1:
        raise ArgumentError(f"bincount takes a vector, not shape {t.shape}.\nUse t.reshape(-1).")
    if t.dtype.kind not in "biu":
        raise UnsupportedError(f"bincount takes integers, not {t.dtype}.\nUse np.histogram.")
    needed = int(t.max()) + 1 if t.size else 0
    with propagate_errors(t.group.context, "bincount"), NumpyErrors("bincount"):
        length = max(needed, whole_number(minlength, "minlength"))
        counts = np.zeros(length, np.intp if weights is None else np.float64)
        step = max(length, _COUNTED_AT_ONCE)
        for part in (slice(at, at + step) for at in range(0, own.size, step)):
            shares = None if own_weights is None else own_weights[part]
            counts += blocks.on_host(blocks.namespace(t.device).bincount(own[part], shares, length))
    total: Array = t.group.allreduce(counts)
    return total


def _samples(call: str, values: Any, weights: Any) -> tuple[ShardedTensor, Block, Block | None]:
    """The tensor, and the values and weights that this rank is to count: of replicas, the first counts."""
    if not isinstance(values, ShardedTensor):
        raise UnsupportedError(
            f"{call} counts a ShardedTensor, not a {type(values).__name__}.\nUse hp.distribute."
        )
    with check_collective(values.group.context, call) as agreement:
        operands = [values] if weights is None else [values, as_array_operand(weights)]
        group, device = home_of(call, operands)
        blocks.namespace(device)
        if operands[-1].shape != values.shape:
            raise ArgumentError(
                f"The weights have shape {operands[-1].shape}, but the values {values.shape}."
            )
        agreement.update(operands=described(operands))
    t = resolved(values)
    parts = [t.local, *(aligned(each, t.layout, t.shape, group, device) for each in operands[1:])]
    if t.is_member and t.layout.place(t.shape).copy_of(group.rank):
        parts = [blocks.empty((0,), part.dtype, device) for part in parts]
    return t, parts[0], None if weights is None else parts[1]
