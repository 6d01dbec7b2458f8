"""Indexing by integers, slices, None and `...`."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from ...comm import check_collective, guard_collective
from ...device import blocks
from ...errors import ArgumentError, IndexingError, UnsupportedError, also_a
from ...layout import Shape
from ...layout.propagation import Origins, cut_dims, propagate_layout
from ...layout.shapes import expand_index
from ..lost_writes import note_write, watch_copy
from ..primitives.elementwise import elementwise
from ..primitives.operands import (
    NumpyErrors,
    Operand,
    TensorOrScalar,
    as_operand,
    common_group_and_device,
    signatures_of,
)
from ..primitives.slices import Picks, read_slices, with_dims, write_slices
from ..registry import operation
from ..sharded import USE_MAP_OR_GATHER, ShardedTensor, resolved


class _BasicIndex(NamedTuple):
    picks: Picks
    origins: Origins
    """Where each dimension of the result comes from. An integer drops one, and None adds one."""
    is_scalar: bool

    @property
    def shape(self) -> Shape:
        return tuple(1 if dim is None else len(self.picks[dim]) for dim in self.origins)


@operation(method="__getitem__")
def get_item(t: ShardedTensor, index: Any) -> TensorOrScalar:
    """Return a copy of what integers, slices, None and `...` select.

    Parameters
    ----------
    index : int, slice, None, Ellipsis or tuple of them
        Global indices.
    """
    with check_collective(t.group.context, "indexing") as agreement:
        blocks.namespace(t.device)
        selection = _select(index, t.shape)
        agreement.update(tensor=signatures_of([t]), selection=selection)
    with guard_collective(t.group.context, "indexing"):
        summed, picks = resolved(t), selection.picks
        kept = tuple(dim if dim in selection.origins else None for dim in range(t.ndim))
        part = read_slices(
            summed, picks, propagate_layout(summed.layout, t.shape, kept, tuple(map(len, picks)))
        )
    result = with_dims(part, selection.origins)
    return result.gather()[()] if selection.is_scalar else watch_copy(result, t, "a slice of")


@operation(method="__setitem__")
def set_item(t: ShardedTensor, index: Any, value: Any) -> None:
    """Assign to what integers, slices, None and `...` select.

    Parameters
    ----------
    index : int, slice, None, Ellipsis or tuple of them
        Global indices. A mask of full shape may be assigned a scalar.
    value : ShardedTensor, array or scalar
        An array stands for the whole selection, so all ranks pass the same one.
    """
    if isinstance(index, ShardedTensor | np.ndarray) and index.dtype == bool and index.shape == t.shape:
        _fill_where(t, index, value)
        return
    with check_collective(t.group.context, "assignment") as agreement:
        blocks.namespace(t.device)
        selection = _select(index, t.shape)
        value = _assignable(value, t)
        shape = _fitted(value.shape, selection.shape)
        operands = [t, value] if isinstance(value, ShardedTensor) else [t]
        agreement.update(operands=signatures_of(operands), shape=value.shape, selection=selection)
    places = [selection.origins.index(dim) if dim in selection.origins else None for dim in range(t.ndim)]
    extents = tuple(1 if place is None else shape[place] for place in places)
    with guard_collective(t.group.context, "assignment"):
        if isinstance(value, ShardedTensor):
            value = _with_extents(value.astype(t.dtype, copy=False), extents)
        else:
            value = value.reshape(extents)
        target = resolved(t)
        write_slices(target, selection.picks, value)
    if target is not t:
        target.redistribute(t.layout, out=t)
    note_write(t)


def _select(index: Any, shape: Shape) -> _BasicIndex:
    entries, has_ellipsis = expand_index(index, shape, "The index")
    picks: list[range] = []
    origins: list[int | None] = []
    for entry in entries:
        if entry is None or isinstance(entry, slice):
            origins.append(entry and len(picks))
        if entry is not None:
            picks.append(_pick(entry, len(picks), shape))
    return _BasicIndex(tuple(picks), tuple(origins), not origins and not has_ellipsis)


def _pick(entry: Any, dim: int, shape: Shape) -> range:
    if isinstance(entry, slice):
        with NumpyErrors(f"the index {entry}"):
            pick = range(shape[dim])[entry]
        # Equal ranges must print alike, as the ranks compare their text.
        start, step = pick.start if pick else 0, pick.step if len(pick) > 1 else 1
        return range(start, start + len(pick) * step, step)
    try:
        number = None if isinstance(entry, bool | np.bool_) else operator.index(entry)
    except TypeError:
        number = None
    if number is None:
        raise also_a(
            UnsupportedError,
            IndexError,
            f"An index is made of integers, slices, None and `...`, not of a {type(entry).__name__}.\n"
            f"To choose by a mask, use np.where. {USE_MAP_OR_GATHER}",
        )
    if not -shape[dim] <= number < shape[dim]:
        raise IndexingError(f"Index {number} is out of range for dimension {dim} of shape {shape}.")
    return range(number % shape[dim], number % shape[dim] + 1)


def _assignable(value: Any, t: ShardedTensor) -> Operand:
    if not blocks.is_writable(t.local):
        raise ArgumentError("The shard that is assigned to is read-only.\nAssign to t.copy().")
    if isinstance(value, ShardedTensor):
        common_group_and_device("an assignment", [t, value])
        return value
    with NumpyErrors("an assignment"):
        return as_operand(value) if blocks.is_block(value) else np.asarray(value, t.dtype)


def _fitted(own: Shape, shape: Shape) -> Shape:
    """Return `own` with as many dimensions as `shape`. Raise unless it broadcasts to `shape`."""
    padded = (1,) * len(shape) + own
    extra, fitted = padded[: len(own)], padded[len(own) :]
    if any(n != 1 for n in extra) or any(n not in (1, full) for n, full in zip(fitted, shape, strict=True)):
        raise ArgumentError(
            f"A value of shape {own} doesn't broadcast to the selection, of shape {shape}.\n"
            "An array stands for the whole selection. To write this rank's shard, assign to t.local."
        )
    return fitted


def _with_extents(t: ShardedTensor, shape: Shape) -> ShardedTensor:
    """Return `t` under a `shape` that differs from its own only in dimensions of extent 1."""
    if shape == t.shape:
        return t
    if any(t.shape[dim] == 1 for dim in cut_dims(t.layout, t.shape)):
        return t.reshape(shape)
    longer = (dim for dim, extent in enumerate(t.shape) if extent != 1)
    return with_dims(t, tuple(None if extent == 1 else next(longer) for extent in shape))


def _fill_where(t: ShardedTensor, mask: Any, value: Any) -> None:
    value = _assignable(value, t)
    if value.ndim:
        raise UnsupportedError(
            f"A mask can be assigned a scalar, not values of shape {value.shape}.\nUse np.where(mask, u, t)."
        )

    def fill(xp: Any, parts: list[Any], into: tuple[Any, ...]) -> None:
        xp.copyto(into[0], parts[0], casting="unsafe", where=parts[1])

    elementwise("an assignment", fill, [value, mask], t)
