"""Tensors of evenly spaced values. Each rank computes its own, with the rounding that NumPy has."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..comm import Group, as_group, check_collective, guard_collective
from ..dtypes import Array
from ..errors import ArgumentError, UnsupportedError, also_a
from ..layout import Layout
from ..layout.layout import slabs
from ..layout.shapes import whole_number
from .creation import fromfunction
from .lost_writes import unwatched
from .primitives.operands import NumpyErrors, whole_value
from .primitives.replicated import on_device
from .primitives.rows import row_layout
from .primitives.slices import lined_up
from .sharded import ShardedTensor, in_layout


def positions(length: int, like: ShardedTensor) -> Any:
    """Return the integers below `length`, cut evenly over the ranks of `like`. Not collective."""
    shape, layout = (whole_number(length, "A length"),), row_layout(like.layout.mesh)
    (own,) = layout.index(shape, like.group.rank)
    return ShardedTensor(on_device(np.arange(own.start, own.stop), like.device), shape, layout, like.group)


def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    dtype: DTypeLike | None = None,
    *,
    layout: Layout | None = None,
    group: Group | None = None,
    device: str = "cpu",
) -> ShardedTensor:
    """Return the values from `start` up to `stop`, `step` apart, as `numpy.arange` does.

    Collective.

    Parameters
    ----------
    start, stop, step : scalar
        A single value is the stop. The start is then 0, and the step is 1 by default.
    dtype : dtype, optional
        The default follows from the arguments.
    layout : Layout, optional
        How to cut the vector. The default is even blocks over the group.
    group : Group, optional
        The ranks that hold it. The default is `hp.world()`.
    device : str
        "cpu", "cuda" or "ascend", with or without a number.

    Returns
    -------
    ShardedTensor

    Examples
    --------
    >>> hp.arange(2, 11, 3, layout=hp.Layout(world.mesh("x"), "x")).gather()
    array([2, 5, 8])
    """
    group = as_group(group)
    with check_collective(group.context, "arange") as agreement, NumpyErrors("arange"):
        start, stop, step = whole_value([start, stop, step])
        start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
        is_time = np.dtype(dtype).kind in "mM" or any(
            np.asarray(end).dtype.kind in "mM" for end in (start, stop)
        )
        head, length = (_head_of_times if is_time else _head_of_numbers)(
            start, stop, 1 if step is None else step, dtype
        )
        agreement.update(head=str(head.tolist()), length=length)

    @np.errstate(all="ignore")
    def values(index: Any) -> Any:
        if length <= 2:
            return head[index]
        first, second = head.astype(np.float32) if head.dtype == np.float16 else head
        found = first + (index if is_time else index.astype(first.dtype)) * (second - first)
        return np.where(index < 2, head[index.clip(max=1)], found)

    layout = slabs(range(group.size), 1) if layout is None else layout
    return fromfunction(values, length, layout, head.dtype, group=group, device=device)


def _head_of_numbers(start: Any, stop: Any, step: Any, dtype: Any) -> tuple[Array, int]:
    """Return the first two values of a range, from which NumPy derives the rest, and its length."""
    if not step:
        raise also_a(ArgumentError, ZeroDivisionError, "The step of arange can't be 0.")
    dtype = np.result_type(np.intp, *map(np.asarray, (start, stop, step))) if dtype is None else dtype
    start, stop, step = (int(each) if isinstance(each, np.integer) else each for each in (start, stop, step))
    steps = (stop - start) / step
    length = max(0, math.ceil(steps)) if steps or start == stop else int(not np.signbit(steps))
    if length > 2 and np.dtype(dtype) == bool:
        raise UnsupportedError("A range of booleans has at most 2 values.")
    return np.array([start, start + step][:length], dtype), length


def _head_of_times(start: Any, stop: Any, step: Any, dtype: Any) -> tuple[Array, int]:
    # An empty range shows the unit that NumPy picks for each end.
    ends = [end for end in (start, stop) if np.asarray(end).dtype.kind not in "iu" or dtype is not None]
    unit = np.result_type(*(np.arange(end, end, step, dtype=dtype) for end in ends))
    first = np.array(start).astype(unit)[()]
    is_offset = unit.kind == "M" and np.asarray(stop).dtype.kind in "im"
    last = first + stop if is_offset else np.array(stop).astype(unit)[()]
    stride = np.array(step).astype(unit.str.replace("M8", "m8"))
    return np.array([first, first + stride]), max(0, -int((first - last) // stride))


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    layout: Layout | None = None,
    group: Group | None = None,
    device: str = "cpu",
) -> Any:
    """Return `num` evenly spaced values from `start` to `stop`, as `numpy.linspace` does.

    Collective.

    Parameters
    ----------
    start, stop : scalar, array or ShardedTensor
        The ends.
    num : int
        How many values there are.
    endpoint : bool
        Whether `stop` is the last of them.
    retstep : bool
        Whether to return the spacing too.
    dtype : dtype, optional
        The default follows from the ends, and is never an integer.
    axis : int
        Where the new dimension goes, if the ends have dimensions.
    layout : Layout, optional
        How to cut the result. The default is even blocks of the new dimension over the group.
    group : Group, optional
        The ranks that hold it. The default is `hp.world()`.
    device : str
        "cpu" or "cuda", with or without a number.

    Returns
    -------
    ShardedTensor
        Or the tensor and the spacing, with `retstep`.

    Examples
    --------
    >>> hp.linspace(0, 1, 5, layout=hp.Layout(world.mesh("x"), "x")).gather()
    array([0.  , 0.25, 0.5 , 0.75, 1.  ])
    """
    group = as_group(group)
    with guard_collective(group.context, "linspace"), NumpyErrors("linspace"):
        index = arange(whole_number(whole_value(num), "num"), group=group, device=device)
        result, step = evenly_spaced(start, stop, index, endpoint, dtype, axis)
    with check_collective(group.context, "linspace") as agreement:
        agreement.update(ends=tuple(str(each) for each in (start, stop) if np.isscalar(each)), layout=layout)
    result = result if layout is None else in_layout(result, layout)
    return (result, step) if retstep else result


def evenly_spaced(
    start: Any, stop: Any, index: Any, endpoint: bool, dtype: Any, axis: int
) -> tuple[Any, Any]:
    """Return the values of `np.linspace` at the positions `index`, and their spacing. Collective."""
    start, stop = (np.asarray(each) if isinstance(each, list | tuple) else each for each in (start, stop))
    working = np.result_type(start, stop, 1.0)
    span = np.subtract(stop, start, dtype=working)
    steps = max(1, len(index) - bool(endpoint))
    counts, step = lined_up(index, 0, 1 + span.ndim), span / steps
    # A step can underflow where the values don't.
    result = (
        counts.astype(working) / steps * span if np.any(step == 0) else counts.astype(working) * step
    ) + start
    if endpoint and len(index) > 1:
        result = np.where(counts == steps, stop, result).astype(working, copy=False)
    if dtype is not None:
        result = (np.floor(result) if np.dtype(dtype).kind in "iu" else result).astype(dtype, copy=False)
    return unwatched(np.moveaxis(result, 0, axis)) if axis else result, step if len(index) > bool(
        endpoint
    ) else np.nan
