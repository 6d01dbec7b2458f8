"""Searching and selecting."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...device.blocks import Block
from ...dtypes import accumulation_dtype
from ...errors import UnsupportedError
from ...layout.runs import indices_at
from ...layout.shapes import as_dimension, flat_index
from ..primitives.elementwise import apply_function
from ..primitives.operands import Axis, TensorOrScalar, as_array_operand
from ..primitives.reduction import LARGEST_INDEX, Reducer
from ..registry import When, operation
from ..sharded import USE_MAP_OR_GATHER, ShardedTensor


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


@operation(np.where, collective=When.IF_MOVING)
def where(condition: Any, *choices: Any) -> ShardedTensor:
    """Choose between two operands by a condition."""
    if len(choices) != 2:
        raise UnsupportedError(
            f"np.where on a ShardedTensor takes a condition and two values.\n{USE_MAP_OR_GATHER}"
        )
    return apply_function("where", as_array_operand(condition), *choices)


def _arg_extreme(op: str, t: ShardedTensor, axis: int | None, keepdims: bool) -> Any:
    """Find the extreme value, and then its lowest index on any rank. NaN wins over any number."""
    job = Reducer(f"arg{op}", t, None if axis is None else as_dimension(axis, t.ndim), keepdims)
    t, block, xp = job.tensor, job.block, job.xp
    dtype = accumulation_dtype(block.dtype).newbyteorder("=")

    @functools.cache
    def candidates() -> tuple[Block, Any]:
        region = t.layout.place(t.shape).region_of(t.group.rank) or ()
        if job.is_total:
            place = np.unravel_index(int(getattr(block, job.call)()), block.shape)
            return block[place], flat_index(map(int, map(indices_at, region, place)), t.shape)
        (dim,) = job.dims
        places = getattr(block, job.call)(dim, keepdims=True)
        return xp.take_along_axis(block, places, dim), indices_at(region[dim], places)

    def winners() -> Block:
        values, indices = candidates()
        return xp.where((values == extreme) | (values != values), indices, LARGEST_INDEX)

    extreme = job.over_ranks(op, dtype, lambda: candidates()[0])
    return job.result(job.over_ranks("min", job.dtype, winners))
