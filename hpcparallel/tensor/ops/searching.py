"""Searching."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...comm import check_collective, propagate_errors
from ...device import blocks
from ...device.blocks import Block
from ...dtypes import accumulation_dtype
from ...errors import ArgumentError
from ...layout.runs import indices_at
from ...layout.shapes import as_dimension, as_shape, flat_index
from ..primitives.elementwise import elementwise, elementwise_outputs
from ..primitives.lookup import search_sorted
from ..primitives.operands import (
    Axis,
    TensorOrScalar,
    as_dimensions,
    as_tensors,
    first_tensor,
    is_small,
    scalar_if_0d,
    signatures_of,
    spread,
    whole_block,
    whole_value,
)
from ..primitives.reduction import LARGEST_INDEX, Reducer
from ..primitives.replicated import is_replicated
from ..primitives.rows import as_rows, balanced, from_rows, row_borders
from ..registry import operation
from ..sharded import ShardedTensor


@operation(np.argmin, method="argmin")
def argmin(a: ShardedTensor, axis: int | None = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the global index of the first minimum.

    Parameters
    ----------
    axis : int, optional
        The dimension to search along. By default the whole tensor is searched, in row-major order.
    keepdims : bool
        Whether the reduced dimensions stay, with extent 1.
    """
    return _arg_extreme("min", a, axis, keepdims)


@operation(np.argmax, method="argmax")
def argmax(a: ShardedTensor, axis: int | None = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the global index of the first maximum.

    Parameters
    ----------
    axis : int, optional
        The dimension to search along. By default the whole tensor is searched, in row-major order.
    keepdims : bool
        Whether the reduced dimensions stay, with extent 1.
    """
    return _arg_extreme("max", a, axis, keepdims)


@operation(np.count_nonzero)
def count_nonzero(a: ShardedTensor, axis: Axis = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Count the values that are not zero."""
    return a.astype(bool, copy=False).sum(axis, np.intp, keepdims=keepdims)


@operation(np.flatnonzero)
def flatnonzero(a: ShardedTensor) -> ShardedTensor:
    """Return the row-major positions of the values that are not zero."""
    rows = as_rows(a.astype(bool, copy=False), a.ndim)
    found = np.flatnonzero(rows.local)
    found += int(row_borders(rows.layout, len(rows), a.group.size)[a.group.rank])
    return balanced(from_rows(found, a.group, rows.layout.mesh))


@operation(np.nonzero, method="nonzero")
def nonzero(a: ShardedTensor) -> tuple[ShardedTensor, ...]:
    """Return the indices of the values that are not zero, as a vector for each dimension."""
    if not a.ndim:
        raise ArgumentError("A 0-d tensor has no indices.\nUse np.atleast_1d(t).nonzero().")
    return (flatnonzero(a),) if a.ndim == 1 else unravel_index(flatnonzero(a), a.shape)


@operation(np.argwhere)
def argwhere(a: ShardedTensor) -> Any:
    """Return the indices of the values that are not zero, as rows."""
    return np.stack(nonzero(a), 1) if a.ndim else np.stack([flatnonzero(a)], 1)[:, :0]


@operation(np.unravel_index)
def unravel_index(indices: ShardedTensor, shape: Any, order: str = "C") -> tuple[ShardedTensor, ...]:
    """Turn flat positions into indices."""
    shape = as_shape(shape)

    def compute(xp: Any, parts: list[Any], into: Any) -> Any:
        # NumPy gets an array whose last extent is 1 wrong, once it is longer than its buffer.
        found = [
            each.reshape(parts[0].shape).copy()
            for each in xp.unravel_index(parts[0].reshape(-1), shape, order)
        ]
        return found if len(shape) > 1 else found[0]

    with propagate_errors(indices.group.context, "unravel_index"):
        return tuple(elementwise_outputs("unravel_index", compute, [indices], [None] * len(shape)))


@operation(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    """Turn indices into flat positions."""
    with propagate_errors(first_tensor(multi_index).group.context, "ravel_multi_index"):
        return elementwise(
            "ravel_multi_index",
            lambda xp, parts, _: xp.ravel_multi_index(parts, dims, mode, order),
            multi_index,
        )


@operation(np.searchsorted, method="searchsorted")
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> TensorOrScalar:
    """Return where the values would go in a sorted vector."""
    t, values = as_tensors("searchsorted", a, v, *[sorter] * (sorter is not None))[:2]
    with check_collective(t.group.context, "searchsorted") as agreement:
        np.searchsorted(np.zeros((1,) * t.ndim), 0, side)  # This checks the arguments.
        agreement.update(operands=signatures_of([t, values]), side=side)
    return scalar_if_0d(
        search_sorted(t if sorter is None else t[sorter], values if values is v else spread(values), side)
    )


@operation(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> TensorOrScalar:
    """Return the bin of each value. Every rank holds the edges."""
    edges, t = blocks.on_host(whole_value(bins)), as_tensors("digitize", x, bins)[0]
    return scalar_if_0d(
        elementwise("digitize", lambda xp, parts, _: xp.digitize(parts[0], edges, right), [t])
    )


@operation(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> TensorOrScalar:
    """Interpolate linearly between known points."""
    t, known, values = as_tensors("interp", x, xp, fp)
    if all(is_replicated(each, t.layout.mesh) or is_small(each) for each in (known, values)):
        xs, ys = (whole_block(each, t.device) for each in (xp, fp))
        return scalar_if_0d(
            elementwise("interp", lambda _, parts, __: np.interp(parts[0], xs, ys, left, right, period), [t])
        )
    if known.shape != values.shape or known.ndim != 1:
        raise ArgumentError(
            f"interp takes two vectors of one length, not shapes {known.shape} and {values.shape}."
        )
    t, known = spread(t.astype(float)), known.astype(float)
    values = values.astype(complex if values.dtype.kind == "c" else float)
    if period is not None:
        t, known, left, right = t % abs(period), known % abs(period), None, None
        known, values = known[order := np.argsort(known)], values[order]
        known = np.concatenate([known[-1:] - abs(period), known, known[:1] + abs(period)])
        values = np.concatenate([values[-1:], values, values[:1]])
    above = search_sorted(known, t, "right")
    ends = [(above - 1).clip(0), above.clip(max=len(known) - 1)]
    (x0, x1), (y0, y1) = ([each[end] for end in ends] for each in (known, values))
    with np.errstate(all="ignore"):
        slope = (y1 - y0) / (x1 - x0)
        result = slope * (t - x0) + y0
        # An infinite end gives NaN from one side only.
        result = np.where(np.isnan(result), np.where(y0 == y1, y0, slope * (t - x1) + y1), result)
    result = np.where(t == x0, y0, result)
    result = np.where(t < known[0], values[0] if left is None else left, result)
    result = np.where(t > known[-1], values[-1] if right is None else right, result)
    return scalar_if_0d(np.where(np.isnan(t), t, result))


@operation(np.trim_zeros)
def trim_zeros(filt: ShardedTensor, trim: Any = "fb", axis: Axis = None) -> Any:
    """Drop the zeros at the front, the back or both."""
    np.trim_zeros(np.ones(1), trim)  # This checks the argument.
    index = [slice(None)] * filt.ndim
    for dim in as_dimensions(axis, filt.ndim):
        used = np.flatnonzero(filt.any(tuple(each for each in range(filt.ndim) if each != dim)))
        index[dim] = (
            slice(used[0] if "f" in trim.lower() else 0, used[-1] + 1 if "b" in trim.lower() else None)
            if len(used)
            else slice(0)
        )
    return filt[tuple(index)]


def _arg_extreme(op: str, t: ShardedTensor, axis: int | None, keepdims: bool) -> Any:
    """Find the extreme value, and then its lowest index on any rank. NaN wins over any number."""
    job = Reducer(f"arg{op}", t, None if axis is None else as_dimension(axis, t.ndim), keepdims)
    t, block, xp = job.tensor, job.block, job.xp
    dtype = accumulation_dtype(block.dtype).newbyteorder("=")

    @functools.cache
    def candidates() -> tuple[Block, Any]:
        region = t.layout.place(t.shape).region_of(t.group.rank) or ()
        if job.is_total:
            place = np.unravel_index(int(getattr(xp, job.call)(block)), block.shape)
            return block[place], flat_index(map(int, map(indices_at, region, place)), t.shape)
        (dim,) = job.dims
        places = getattr(xp, job.call)(block, dim, keepdims=True)
        return xp.take_along_axis(block, places, dim), indices_at(region[dim], places)

    def winners() -> Block:
        values, indices = candidates()
        return xp.where((values == extreme) | (values != values), indices, LARGEST_INDEX)

    extreme = job.over_ranks(op, dtype, lambda: candidates()[0])
    return job.result(job.over_ranks("min", job.dtype, winners))
