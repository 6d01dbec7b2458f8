"""The standard's functions that create a tensor, or that differ from their namesakes in NumPy."""

from typing import Any, NamedTuple

import numpy as np

from ..device import blocks
from ..numpy import grids
from ..numpy.creation import (
    arange,
    asarray,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from ..tensor import ShardedTensor
from ..tensor.lost_writes import unwatched
from .cutting import cut_before_growing
from .wrapping import standard

__all__ = [
    "arange",
    "argsort",
    "asarray",
    "astype",
    "broadcast_arrays",
    "can_cast",
    "clip",
    "concat",
    "empty",
    "empty_like",
    "expand_dims",
    "eye",
    "finfo",
    "from_dlpack",
    "full",
    "full_like",
    "iinfo",
    "linspace",
    "meshgrid",
    "ones",
    "ones_like",
    "reshape",
    "sort",
    "stack",
    "zeros",
    "zeros_like",
]


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Any:
    """Make a tensor of a tensor, or of another library's array that every rank has."""
    is_known = isinstance(x, ShardedTensor) or blocks.is_block(x)
    return asarray(x if is_known else np.from_dlpack(x), device=device, copy=copy)


def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Any]:
    return list(grids.meshgrid(*arrays, indexing=indexing))


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: str | None = None, **options: Any) -> Any:
    # xarray converts the arrays beside a tensor. As tensors, they would bring a group and a cut of their own.
    if isinstance(x, np.ndarray) and device is None:
        return x.astype(dtype, copy=copy, **options)
    return _tensor_as(x, dtype, copy=copy, device=device, **options)


@standard
def _tensor_as(x: Any, dtype: Any, *, copy: bool, device: str | None, **options: Any) -> Any:
    return asarray(x, device=device).astype(dtype, copy=copy, **options)


def _dtype_of(value: Any) -> Any:
    return value.dtype if isinstance(value, ShardedTensor | np.ndarray | np.generic) else value


def can_cast(from_: Any, to: Any, /) -> bool:
    return bool(np.can_cast(_dtype_of(from_), to))


class FloatLimits(NamedTuple):
    """What `finfo` tells of a dtype, in Python's numbers."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: Any


def finfo(type: Any, /) -> FloatLimits:
    found = np.finfo(_dtype_of(type))
    limits = map(float, (found.eps, found.max, found.min, found.smallest_normal))
    return FloatLimits(found.bits, *limits, found.dtype)  # type: ignore[call-arg]


def iinfo(type: Any, /) -> Any:
    return np.iinfo(_dtype_of(type))


@standard
def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    return np.clip(x, min, max).astype(x.dtype, copy=False)


@standard
def broadcast_arrays(*arrays: Any) -> list[Any]:
    return list(np.broadcast_arrays(*arrays))


@standard
def concat(arrays: Any, /, axis: int | None = 0, **options: Any) -> Any:
    return np.concatenate(cut_before_growing(arrays, sum(map(np.size, arrays))), axis, **options)


@standard
def stack(arrays: Any, /, axis: int = 0, **options: Any) -> Any:
    return np.stack(cut_before_growing(arrays, sum(map(np.size, arrays))), axis, **options)


@standard
def expand_dims(x: Any, /, axis: Any = 0) -> Any:
    return np.expand_dims(x, axis)


@standard
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Any:
    result = np.reshape(x, shape, copy=copy)
    return unwatched(result) if copy and isinstance(result, ShardedTensor) else result


@standard
def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    if not descending:
        return np.sort(x, axis, stable=stable)
    return unwatched(np.flip(np.sort(np.flip(x, axis), axis, stable=stable), axis))


@standard
def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    if not descending:
        return np.argsort(x, axis, stable=True)
    # Reversed before and after, equal values keep their order.
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
