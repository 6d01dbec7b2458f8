"""Truth values and comparisons."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ...comm import check_collective
from ...device.blocks import Block
from ..primitives.elementwise import apply_function, compare
from ..primitives.operands import (
    Axis,
    TensorOrScalar,
    as_array_operand,
    common_group_and_device,
    signatures_of,
)
from ..primitives.reduction import Reducer
from ..registry import When, operation
from ..sharded import ShardedTensor


@operation(np.any, np.logical_or.reduce, method="any")
def any(a: ShardedTensor, axis: Axis = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return whether any value is true."""
    job = Reducer("any", a, axis, keepdims)
    return job.result(job.over_ranks("max", job.dtype, lambda: job.block.any(job.dims)))


@operation(np.all, np.logical_and.reduce, method="all")
def all(a: ShardedTensor, axis: Axis = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return whether every value is true."""
    job = Reducer("all", a, axis, keepdims)
    return job.result(job.over_ranks("min", job.dtype, lambda: job.block.all(job.dims)))


@operation(np.isclose, collective=When.IF_MOVING)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> ShardedTensor:
    """Return where two operands are equal within a tolerance."""
    return apply_function("isclose", a, b, rtol, atol, equal_nan=equal_nan)


@operation(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    """Return whether two operands are equal everywhere within a tolerance."""
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


@operation(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """Return whether two operands have the same shape and values."""
    first, second = operands = [as_array_operand(each) for each in (a1, a2)]
    with check_collective(
        common_group_and_device("array_equal", operands)[0].context, "array_equal"
    ) as agreement:
        agreement.update(operands=signatures_of(operands))
    if first.shape != second.shape:
        return False

    def same(a: Block, b: Block) -> Block:
        return (a == b) | (a != a) & (b != b) if equal_nan else a == b

    return bool(compare(same, first, second).all())


@operation(np.array_equiv)
def array_equiv(a1: Any, a2: Any) -> bool:
    """Return whether two operands broadcast, and then have the same values."""
    try:
        np.broadcast_shapes(np.shape(a1), np.shape(a2))
    except ValueError:
        return False
    return bool(compare(operator.eq, a1, a2).all())
