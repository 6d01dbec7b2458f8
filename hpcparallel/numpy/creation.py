"""NumPy's functions that create an array. Each is collective, and cuts the first dimension over the group.

They also take `group=`, and a `device=` of ours. They ignore the order in memory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import tensor
from ..comm import Group, as_group
from ..device import blocks
from ..device.torch_tensors import is_torch_tensor
from ..errors import ArgumentError, UnsupportedError
from ..layout import Layout
from ..layout.layout import slabs
from ..layout.shapes import as_shape
from ..tensor import ShardedTensor
from ..tensor.lost_writes import unwatched
from ..tensor.primitives.operands import tensors_in, whole_value

__all__ = [
    "arange",
    "array",
    "asanyarray",
    "asarray",
    "ascontiguousarray",
    "copy",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "geomspace",
    "identity",
    "linspace",
    "logspace",
    "ones",
    "ones_like",
    "tri",
    "zeros",
    "zeros_like",
]


def cut_over(group: Group | None, ndim: int) -> Layout:
    return slabs(range(as_group(group).size), ndim)


def _new(make: Callable[..., ShardedTensor]) -> Callable[..., ShardedTensor]:
    def new(
        shape: Any,
        dtype: DTypeLike | None = None,
        order: Any = None,
        *,
        group: Group | None = None,
        device: str | None = None,
    ) -> ShardedTensor:
        shape = as_shape(whole_value(shape))
        return make(
            shape,
            cut_over(group, len(shape)),
            float if dtype is None else dtype,
            group=group,
            device=device or "cpu",
        )

    new.__name__ = new.__qualname__ = make.__name__
    new.__doc__ = f"Call `hp.{make.__name__}`."
    return new


empty, zeros, ones = _new(tensor.empty), _new(tensor.zeros), _new(tensor.ones)


def full(
    shape: Any,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    order: Any = None,
    *,
    group: Group | None = None,
    device: str | None = None,
) -> ShardedTensor:
    """Call `hp.full`."""
    shape = as_shape(whole_value(shape))
    if not isinstance(fill_value, ShardedTensor):
        return tensor.full(
            shape, fill_value, cut_over(group, len(shape)), dtype, group=group, device=device or "cpu"
        )
    result = empty(
        shape, fill_value.dtype if dtype is None else dtype, group=fill_value.group, device=fill_value.device
    )
    result[...] = fill_value
    return result


def _placed(t: Any, device: str | None) -> ShardedTensor:
    result: ShardedTensor = t if device is None or device == t.device else t.to(device)
    return result


def _new_like(name: str) -> Callable[..., ShardedTensor]:
    def new_like(
        a: Any,
        dtype: DTypeLike | None = None,
        order: Any = None,
        subok: bool = True,
        shape: Any = None,
        *,
        device: str | None = None,
    ) -> ShardedTensor:
        return _placed(getattr(np, name)(asarray(a), dtype, shape=whole_value(shape)), device)

    new_like.__name__ = new_like.__qualname__ = name
    new_like.__doc__ = f"Call `np.{name}`, with an array taken as a tensor."
    return new_like


empty_like, zeros_like, ones_like = map(_new_like, ("empty_like", "zeros_like", "ones_like"))


def full_like(
    a: Any,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    order: Any = None,
    subok: bool = True,
    shape: Any = None,
    *,
    device: str | None = None,
) -> ShardedTensor:
    """Call `np.full_like`, with an array taken as a tensor."""
    return _placed(np.full_like(asarray(a), fill_value, dtype, shape=whole_value(shape)), device)


def array(
    object: Any,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    order: Any = None,
    subok: bool = False,
    ndmin: int = 0,
    group: Group | None = None,
    device: str | None = None,
) -> Any:
    """Make a tensor of a tensor, of nested lists that hold tensors, or of values that every rank has."""
    if isinstance(object, ShardedTensor):
        result = _placed(object if dtype is None else object.astype(dtype, copy=False), device)
    elif (lead := next(tensors_in([object]), None)) is not None:
        result = _placed(
            np.stack([asarray(each, dtype, group=lead.group, device=lead.device) for each in object]), device
        )
    elif is_torch_tensor(object) or hasattr(object, "__cuda_array_interface__"):
        block = blocks.as_block(object)
        result = array(
            tensor.distribute(block, cut_over(group, block.ndim), group=group),
            dtype,
            copy=None,
            device=device,
        )
    else:
        whole = np.asanyarray(object, dtype)
        result = _placed(tensor.distribute(whole, cut_over(group, whole.ndim), group=group), device)
    if result.ndim < ndmin:
        result = unwatched(np.expand_dims(result, tuple(range(ndmin - result.ndim))))
    if copy is False and result is not object:
        raise ArgumentError("copy=False needs a tensor that has the dtype and the device already.")
    return result.copy() if copy and result is object else result


def asarray(
    a: Any,
    dtype: DTypeLike | None = None,
    order: Any = None,
    *,
    copy: bool | None = None,
    group: Group | None = None,
    device: str | None = None,
) -> Any:
    """Return a tensor itself, and anything else as `array` makes it."""
    return array(a, dtype, copy=copy, group=group, device=device)


asanyarray = asarray


def ascontiguousarray(a: Any, dtype: DTypeLike | None = None) -> Any:
    """Call `asarray`, and give the result at least one dimension."""
    return array(a, dtype, copy=None, ndmin=1)


def copy(a: Any, order: Any = None, subok: bool = False) -> Any:
    """Call `array`."""
    return array(a)


def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    dtype: DTypeLike | None = None,
    *,
    group: Group | None = None,
    device: str | None = None,
) -> Any:
    """Call `hp.arange`."""
    return tensor.arange(start, stop, step, dtype, group=group, device=device or "cpu")


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    group: Group | None = None,
    device: str | None = None,
) -> Any:
    """Call `hp.linspace`."""
    return tensor.linspace(
        start, stop, num, endpoint, retstep, dtype, axis, group=group, device=device or "cpu"
    )


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    **placing: Any,
) -> Any:
    """Return the powers of `base` whose exponents are evenly spaced."""
    if np.ndim(base):
        raise UnsupportedError(
            "logspace takes one base.\nFor several, raise them to the powers of np.linspace."
        )
    result = np.power(base, linspace(start, stop, num, endpoint, axis=axis, **placing))
    return result if dtype is None else result.astype(dtype, copy=False)


def geomspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    **placing: Any,
) -> Any:
    """Return values with a constant ratio, between two scalars."""
    first, last = np.geomspace(whole_value(start), whole_value(stop), 2)
    low, high = np.log10([first, last] / np.sign(first))
    result = np.sign(first) * logspace(low, high, num, endpoint, **placing)
    result[:1] = first
    if endpoint and num > 1:
        result[-1] = last
    return result if dtype is None else result.astype(dtype, copy=False)


def _by_diagonal(relation: np.ufunc) -> Callable[..., ShardedTensor]:
    def make(
        N: int,
        M: int | None = None,
        k: int = 0,
        dtype: DTypeLike = float,
        order: Any = None,
        *,
        group: Group | None = None,
        device: str | None = None,
    ) -> ShardedTensor:
        shape, offset = (N, N if M is None else M), int(k)
        return tensor.fromfunction(
            lambda i, j: relation(j - i, offset),
            shape,
            cut_over(group, 2),
            float if dtype is None else dtype,
            group=group,
            device=device or "cpu",
        )

    return make


eye, tri = _by_diagonal(np.equal), _by_diagonal(np.less_equal)


def identity(n: int, dtype: DTypeLike | None = None, **placing: Any) -> ShardedTensor:
    """Call `eye`."""
    return eye(n, dtype=dtype, **placing)
