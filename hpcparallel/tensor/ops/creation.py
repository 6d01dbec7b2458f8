"""New tensors that are modelled on an existing one."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...device import blocks
from ...layout.layout import slabs
from ...layout.shapes import as_shape
from ..primitives.elementwise import apply_function, elementwise
from ..primitives.operands import first_tensor
from ..primitives.slices import allocate
from ..ranges import evenly_spaced, positions
from ..registry import When, operation
from ..sharded import ShardedTensor


@operation(np.copy, method="copy", collective=When.NEVER)
def copy(a: ShardedTensor) -> ShardedTensor:
    """Return a copy in the same layout, without any ghost cells."""
    return ShardedTensor(blocks.copy_to(a.local, a.device), a.shape, a.layout, a.group)


@operation(method="__copy__", collective=When.NEVER)
def _shallow_copy(t: ShardedTensor) -> ShardedTensor:
    return copy(t)


@operation(method="__deepcopy__", collective=When.NEVER)
def _deep_copy(t: ShardedTensor, memo: object) -> ShardedTensor:
    return copy(t)


@operation(np.empty_like, collective=When.NEVER)
def empty_like(a: ShardedTensor, dtype: DTypeLike | None = None, *, shape: Any = None) -> ShardedTensor:
    """Return a tensor whose values are not set, with the shape and layout of `a`."""
    return _filled_like("empty_like", a, dtype, shape)


@operation(np.zeros_like, collective=When.NEVER)
def zeros_like(a: ShardedTensor, dtype: DTypeLike | None = None, *, shape: Any = None) -> ShardedTensor:
    """Return a tensor of zeros, with the shape and layout of `a`."""
    return _filled_like("zeros_like", a, dtype, shape)


@operation(np.ones_like, collective=When.NEVER)
def ones_like(a: ShardedTensor, dtype: DTypeLike | None = None, *, shape: Any = None) -> ShardedTensor:
    """Return a tensor of ones, with the shape and layout of `a`."""
    return _filled_like("ones_like", a, dtype, shape)


@operation(np.full_like, collective=When.IF_MOVING)
def full_like(
    a: ShardedTensor, fill_value: Any, dtype: DTypeLike | None = None, *, shape: Any = None
) -> ShardedTensor:
    """Return a tensor filled with `fill_value`, with the shape and layout of `a`."""

    def fill(xp: ModuleType, parts: list[Any], into: tuple[Any, ...]) -> None:
        xp.copyto(into[0], parts[0], casting="unsafe")

    return elementwise("full_like", fill, [fill_value], empty_like(a, dtype, shape=shape))


def _filled_like(name: str, a: ShardedTensor, dtype: DTypeLike | None, shape: Any) -> ShardedTensor:
    if shape is not None and (shape := as_shape(shape)) != a.shape:
        a = allocate(a, shape, slabs(a.layout.mesh.ranks, len(shape)), a.dtype)
    # The values are not read, so a pending sum need not be taken.
    addend = ShardedTensor(a.local, a.shape, a.layout.resolved(), a.group)
    return apply_function(name, addend, dtype=dtype)


@operation(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Any:
    """Return evenly spaced values between tensors."""
    lead = first_tensor([start, stop])
    result, step = evenly_spaced(start, stop, positions(num, lead), endpoint, dtype, axis)
    return (result, step) if retstep else result
