"""Indexing, to read and to assign."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from ...comm import check_collective, guard_collective
from ...device import blocks
from ...errors import ArgumentError, IndexingError, UnsupportedError
from ...layout import Layout, Shape
from ...layout.propagation import Origins, propagate_layout
from ...layout.shapes import expand_index
from ..lost_writes import note_write, watch_copy
from ..primitives.elementwise import elementwise
from ..primitives.lookup import combine_values
from ..primitives.operands import (
    NumpyErrors,
    Operand,
    TensorOrScalar,
    as_operand,
    common_group_and_device,
    signatures_of,
    tensors_in,
)
from ..primitives.picking import has_arrays, not_an_index, read_picked, write_picked
from ..primitives.slices import Picks, fitted_shape, read_slices, with_dims, with_extents, write_slices
from ..registry import operation
from ..sharded import MAKE_IT_A_TENSOR, ShardedTensor, resolved


class BasicIndex(NamedTuple):
    picks: Picks
    origins: Origins
    """Where each dimension of the result comes from. An integer drops one, and None adds one."""
    is_scalar: bool

    @property
    def shape(self) -> Shape:
        return tuple(1 if dim is None else len(self.picks[dim]) for dim in self.origins)

    def picked_layout(self, layout: Layout, shape: Shape) -> Layout:
        """Return the layout of what it picks from a tensor, before dimensions are added or dropped."""
        kept = tuple(dim if dim in self.origins else None for dim in range(len(shape)))
        return propagate_layout(layout, shape, kept, tuple(map(len, self.picks)))

    def entries(self) -> tuple[Any, ...]:
        """Return an index that selects the same, if no step is negative."""
        entries: list[Any] = [
            slice(pick.start, pick.stop, pick.step) if dim in self.origins else pick.start
            for dim, pick in enumerate(self.picks)
        ]
        for at in (at for at, dim in enumerate(self.origins) if dim is None):
            kept = [place for place, entry in enumerate(entries) if type(entry) is not int]
            entries.insert(kept[at - 1] + 1 if at else 0, None)
        return tuple(entries)


@operation(method="__getitem__")
def get_item(t: ShardedTensor, index: Any) -> TensorOrScalar:
    """Return a copy of what an index selects.

    Parameters
    ----------
    index : int, slice, None, Ellipsis, mask, integer array or tuple of them
        Global indices. Masks and integer arrays may be tensors.
    """
    if has_arrays(index):
        with guard_collective(t.group.context, "indexing"), NumpyErrors("an index"):
            picked = read_picked(t, index)
        with check_collective(t.group.context, "the end of indexing"):
            return picked
    with check_collective(t.group.context, "indexing") as agreement:
        blocks.namespace(t.device)
        selection = select(index, t.shape)
        agreement.update(tensor=signatures_of([t]), selection=selection)
    with guard_collective(t.group.context, "indexing"):
        summed = resolved(t)
        part = read_slices(summed, selection.picks, selection.picked_layout(summed.layout, t.shape))
    result = with_dims(part, selection.origins)
    return result.gather()[()] if selection.is_scalar else watch_copy(result, t, "a slice of")


@operation(method="__setitem__")
def set_item(t: ShardedTensor, index: Any, value: Any) -> None:
    """Assign to what an index selects.

    Parameters
    ----------
    index : int, slice, None, Ellipsis, mask, integer array or tuple of them
        Global indices. Masks and integer arrays may be tensors. Where an index repeats, the last value stays.
    value : ShardedTensor, array or scalar
        An array stands for the whole selection, so all ranks pass the same one.
    """
    is_mask = isinstance(index, ShardedTensor | np.ndarray) and index.dtype == bool
    if is_mask and index.shape == t.shape and not isinstance(value, list | tuple) and not np.ndim(value):
        _fill_where(t, index, _assignable(value, t))
        return
    if has_arrays(index):
        _change_picked(t, index, value)
        return
    with check_collective(t.group.context, "assignment") as agreement:
        blocks.namespace(t.device)
        selection = select(index, t.shape)
        value = _assignable(value, t)
        shape = fitted_shape(value.shape, selection.shape)
        operands = [t, value] if isinstance(value, ShardedTensor) else [t]
        agreement.update(operands=signatures_of(operands), shape=value.shape, selection=selection)
    places = [selection.origins.index(dim) if dim in selection.origins else None for dim in range(t.ndim)]
    extents = tuple(1 if place is None else shape[place] for place in places)
    with guard_collective(t.group.context, "assignment"):
        if isinstance(value, ShardedTensor):
            value = with_extents(value.astype(t.dtype, copy=False), extents)
        else:
            value = value.reshape(extents)
        target = resolved(t)
        write_slices(target, selection.picks, value)
    if target is not t:
        target.redistribute(t.layout, out=t)
    note_write(t)


def select(index: Any, shape: Shape) -> BasicIndex:
    entries, has_ellipsis = expand_index(index, shape, "The index")
    picks: list[range] = []
    origins: list[int | None] = []
    for entry in entries:
        if entry is None or isinstance(entry, slice):
            origins.append(entry and len(picks))
        if entry is not None:
            picks.append(_pick(entry, len(picks), shape))
    return BasicIndex(tuple(picks), tuple(origins), not origins and not has_ellipsis)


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
        raise not_an_index(f"a {type(entry).__name__}")
    if not -shape[dim] <= number < shape[dim]:
        raise IndexingError(f"Index {number} is out of range for dimension {dim} of shape {shape}.")
    return range(number % shape[dim], number % shape[dim] + 1)


def _change_picked(t: ShardedTensor, index: Any, value: Any) -> None:
    with guard_collective(t.group.context, "assignment"), NumpyErrors("an assignment"):
        write_picked(t, index, _assignable(value, t).astype(t.dtype, copy=False))
    with check_collective(t.group.context, "the end of assignment"):
        note_write(t)


@operation(np.ufunc.at)
def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    """Apply a ufunc in place, once for each time that an index occurs."""
    if not isinstance(a, ShardedTensor):
        raise UnsupportedError(f"{ufunc.__name__}.at can't write a tensor into an array.\n{MAKE_IT_A_TENSOR}")
    _check_writable(a)
    if (b is None) != (ufunc.nin == 1):
        raise ArgumentError(f"{ufunc.__name__}.at takes {'no' if b is not None else 'a'} second operand.")
    common_group_and_device(f"{ufunc.__name__}.at", [a, b := as_operand(b)])
    if not has_arrays(indices):
        a[indices] = ufunc(a[indices]) if b is None else ufunc(a[indices], b)
    else:
        write_picked(a, indices, b, functools.partial(combine_values, ufunc))
    note_write(a)


def _check_writable(t: ShardedTensor) -> None:
    if not blocks.is_writable(t.local):
        raise ArgumentError("The shard that is assigned to is read-only.\nAssign to t.copy().")


def _assignable(value: Any, t: ShardedTensor) -> Operand:
    _check_writable(t)
    if hasattr(value, "dims") and isinstance(getattr(value, "data", None), ShardedTensor):
        value = value.data  # As NumPy does, take the values of xarray's objects.
    if isinstance(value, list | tuple) and any(True for _ in tensors_in(value)):
        value = np.stack([_assignable(each, t) for each in value])
    if isinstance(value, ShardedTensor):
        common_group_and_device("an assignment", [t, value])
        return value
    with NumpyErrors("an assignment"):
        return as_operand(value) if blocks.is_block(value) else np.asarray(value, t.dtype)


def _fill_where(t: ShardedTensor, mask: Any, value: Any) -> None:
    def fill(xp: Any, parts: list[Any], into: tuple[Any, ...]) -> None:
        xp.copyto(into[0], parts[0], casting="unsafe", where=parts[1])

    elementwise("an assignment", fill, [value, mask], t)
