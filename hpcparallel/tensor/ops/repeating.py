"""Repeating, padding and sliding windows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib import stride_tricks

from ...device import blocks
from ...errors import ArgumentError, UnsupportedError
from ...layout import Blocks, Layout, Shape
from ...layout.propagation import even_blocks
from ...layout.shapes import as_dimension, as_shape
from ..lost_writes import unwatched
from ..primitives.operands import as_tensor, as_tensors, spread_if_growing, whole_block, whole_value
from ..primitives.slices import allocate, flat_or_along, index_along, lined_up, read_overlapping
from ..ranges import positions
from ..registry import operation
from ..sharded import USE_APPLY_OR_GATHER, ShardedTensor, in_layout


@operation(np.repeat, method="repeat")
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    """Repeat each element."""
    t, dim = flat_or_along(a, axis)
    counts = as_tensor(
        np.asarray(repeats, np.intp) if isinstance(repeats, list | tuple) else repeats, t
    ).astype(np.intp, casting="same_kind")
    if counts.shape not in ((), (1,), (t.shape[dim],)) or (counts < 0).any():
        raise ArgumentError(
            f"repeat takes one count, or one for each of the {t.shape[dim]} indices, and none below 0. "
            f"These have shape {counts.shape}."
        )
    if counts.size == 1:
        return _stretched(t, dim, dim + 1, int(counts))
    sources = np.searchsorted(counts.cumsum(), positions(int(counts.sum()), t), "right")
    return t[index_along(dim, sources)]


def _in_blocks(t: ShardedTensor, shape: Shape) -> Layout:
    """Return even blocks of `shape`, over the mesh axes that cut each dimension of `t`."""
    if t.layout.boxes is not None:
        return even_blocks(t.layout.mesh, shape, range(t.ndim))
    return Layout(t.layout.mesh, *(cut and Blocks(cut.axes) for cut in t.layout.cuts))


def _stretched(t: Any, dim: int, new: int, count: int) -> Any:
    """Repeat `t` along a `new` dimension, and merge that with its neighbour `dim`."""
    t = in_layout(t, _in_blocks(t, t.shape))  # The reshape of a cyclic cut would list every repeat.
    wide = np.broadcast_to(np.expand_dims(t, new), (*t.shape[:new], count, *t.shape[new:]))
    return unwatched(wide.reshape(*t.shape[:dim], count * t.shape[dim], *t.shape[dim + 1 :]))


@operation(np.tile)
def tile(A: Any, reps: Any) -> Any:
    """Repeat the whole tensor."""
    counts = as_shape(whole_value(reps))
    result = np.expand_dims(as_tensors("tile", A, reps)[0], tuple(range(len(counts) - np.ndim(A))))
    for dim, count in enumerate(counts, result.ndim - len(counts)):
        result = result if count == 1 else _stretched(result, dim, dim, count)
    return unwatched(result)


@operation(np.resize)
def resize(a: ShardedTensor, new_shape: Any) -> Any:
    """Return a tensor of another size, filled with repeats of the flattened values."""
    shape = as_shape(new_shape)
    values = np.ravel(a) if a.size else as_tensor(np.zeros(1, a.dtype), a)
    return unwatched(values[positions(math.prod(shape), a) % len(values)].reshape(shape))


@operation(np.pad)
def pad(array: ShardedTensor, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    """Add values around the edges, by any of NumPy's named modes."""
    if callable(mode):
        raise UnsupportedError(f"pad takes the name of a mode, not a function.\n{USE_APPLY_OR_GATHER}")
    pad_width, options = whole_value(pad_width), {key: whole_value(value) for key, value in kwargs.items()}
    if isinstance(pad_width, dict):
        named = {
            as_dimension(axis, array.ndim): np.broadcast_to(width, 2) for axis, width in pad_width.items()
        }
        pad_width = [named.get(dim, (0, 0)) for dim in range(array.ndim)]
    tiny = np.zeros([min(n, 1) for n in array.shape], array.dtype)
    np.pad(tiny, np.minimum(pad_width, 1), mode, **options)  # This checks the arguments.
    odd = options.pop("reflect_type", "even") == "odd"
    settings = np.broadcast_to(np.array(next(iter(options.values()), None), object), (array.ndim, 2))
    pairs = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    result = spread_if_growing(
        array, math.prod(n + sum(pair) for n, pair in zip(array.shape, pairs, strict=True))
    )
    for dim, widths in enumerate(pairs):
        sides = [_margin(result, dim, side, widths[side], mode, settings[dim, side], odd) for side in (0, 1)]
        if any(widths):
            result = np.concatenate([sides[0], result, sides[1]], dim, dtype=array.dtype, casting="unsafe")
    return array.copy() if result is array else result


def _margin(t: Any, dim: int, side: int, width: int, mode: str, setting: Any, odd: bool) -> Any:
    """Return the values that come before dimension `dim`, or after it if `side` is 1."""
    length, shape = t.shape[dim], (*t.shape[:dim], width, *t.shape[dim + 1 :])
    if mode in ("constant", "empty") or not math.prod(shape):
        value = np.array(0 if setting is None or mode != "constant" else setting)
        return np.broadcast_to(value.astype(t.dtype), shape)

    def outermost(count: int) -> Any:
        return t[index_along(dim, slice(-count, None) if side else slice(count))]

    beyond = positions(width, t) + (length if side else -width)
    if mode == "edge" or (length == 1 and mode in ("reflect", "symmetric")):
        return np.broadcast_to(outermost(1), shape)
    if mode == "wrap":
        return t[index_along(dim, beyond % length)]
    if mode in ("reflect", "symmetric"):
        period = length - (mode == "reflect")
        turns, phase = np.divmod(beyond, 2 * period)
        values = t[index_along(dim, np.where(phase < period, phase, length + period - 1 - phase))]
        if not odd:
            return values
        first, last = (t[index_along(dim, [at])] for at in (0, -1))
        values = np.where(lined_up(phase < period, dim, t.ndim), values, 2 * last - values)
        return values + lined_up((2 * turns).astype(t.dtype), dim, t.ndim) * (last - first)
    if mode == "linear_ramp":
        ramp = np.linspace(
            setting or 0, outermost(1)[index_along(dim, 0)], width, False, dtype=t.dtype, axis=dim
        )
        return np.flip(ramp, dim) if side else ramp
    statistic = getattr(np, mode.removesuffix("imum"))
    found = statistic(t if setting is None else outermost(round(setting)), dim, keepdims=True)
    return np.broadcast_to(np.round(found) if t.dtype.kind in "iu" else found, shape)


@operation(stride_tricks.sliding_window_view)
def sliding_window_view(
    x: ShardedTensor, window_shape: Any, axis: Any = None, *, writeable: bool = False
) -> ShardedTensor:
    """Return all windows, read-only. They share one copy of the values that they cover."""
    if writeable:
        raise UnsupportedError("The windows of a ShardedTensor are a copy, so they can't be writeable.")
    shape = stride_tricks.sliding_window_view(np.broadcast_to(False, x.shape), window_shape, axis).shape
    places = shape[: x.ndim]
    layout = _in_blocks(x, places)
    covered, held = read_overlapping(x, places, layout), layout.local_shape(shape, x.group.rank)
    if not math.prod(held):
        return ShardedTensor(
            np.broadcast_to(blocks.empty(held, x.dtype, x.device), held), shape, layout, x.group
        )
    windows = blocks.namespace(x.device).lib.stride_tricks.sliding_window_view(covered, window_shape, axis)
    return ShardedTensor(windows, shape, layout, x.group)


@operation(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    """Return the convolution of two vectors. Every rank holds the shorter one."""
    vectors: list[Any] = [np.atleast_1d(each) for each in as_tensors("convolve", a, v)]
    first, second = (np.zeros([min(n, 1) for n in t.shape], t.dtype) for t in vectors)
    dtype = np.convolve(first, second, mode).dtype
    kernel, signal = sorted(vectors, key=len)
    reach = len(kernel) - 1
    signal = pad(signal, {"f": reach, "s": (reach - reach // 2, reach // 2), "v": 0}[mode[0]])
    shape = (len(signal) - reach,)
    result = allocate(signal, shape, even_blocks(signal.layout.mesh, shape, [0]), dtype)
    covered, whole = read_overlapping(signal, shape, result.layout), whole_block(kernel, result.device)
    if result.local.size:
        result.local = blocks.namespace(result.device).convolve(covered, whole, "valid")
    return result


@operation(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    """Return the cross-correlation of two vectors. Every rank holds the shorter one."""
    a, v = as_tensors("correlate", a, v)
    if len(v) > len(a):  # NumPy centres the "same" mode as if it swapped them.
        return unwatched(correlate(v, a, mode)[::-1].conj())
    return convolve(a, v[::-1].conj(), mode)
