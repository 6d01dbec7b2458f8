"""Shapes and dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dtypes import DType
from ...layout import Shape
from ...layout.shapes import as_dimension
from ..registry import When, operation
from ..sharded import ShardedTensor


@operation(np.shape, collective=When.NEVER)
def shape(a: ShardedTensor) -> Shape:
    """Return the shape of the whole tensor."""
    return a.shape


@operation(np.ndim, collective=When.NEVER)
def ndim(a: ShardedTensor) -> int:
    """Return the number of dimensions."""
    return a.ndim


@operation(np.size, collective=When.NEVER)
def size(a: ShardedTensor, axis: int | None = None) -> int:
    """Return the number of elements, in all or along `axis`."""
    return a.size if axis is None else a.shape[as_dimension(axis, a.ndim)]


@operation(np.iscomplexobj, collective=When.NEVER)
def iscomplexobj(x: ShardedTensor) -> bool:
    """Return whether the dtype is complex."""
    return x.dtype.kind == "c"


@operation(np.isrealobj, collective=When.NEVER)
def isrealobj(x: ShardedTensor) -> bool:
    """Return whether the dtype is not complex."""
    return x.dtype.kind != "c"


@operation(np.result_type, collective=When.NEVER)
def result_type(*values: Any) -> DType:
    """Return the dtype that NumPy's promotion rules give."""
    return np.result_type(*(each.dtype if isinstance(each, ShardedTensor) else each for each in values))


@operation(np.can_cast, collective=When.NEVER)
def can_cast(from_: ShardedTensor, to: Any, casting: Any = "safe") -> bool:
    """Return whether the dtype can be cast to another."""
    return bool(np.can_cast(from_.dtype, to, casting))


@operation(np.common_type, collective=When.NEVER)
def common_type(*arrays: Any) -> Any:
    """Return the floating type that all operands fit."""
    return np.common_type(*(np.empty(0, each.dtype) for each in arrays))
