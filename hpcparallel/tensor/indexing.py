"""Reading and assigning with integers, slices, None and `...`. Each is one move of the planner."""

import functools
import operator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..comm import check_collective, guard_collective, propagate_errors, run_move
from ..device import blocks
from ..errors import ArgumentError, IndexingError, UnsupportedError, also_a
from ..layout import Layout, Shape
from ..layout.planner.index_maps import AffineRange, PiecewiseAffineMap
from ..layout.planner.move import Move
from ..layout.planner.transfer import Transfer
from .elementwise import elementwise
from .lost_writes import instead_of_view, note_write
from .operands import INSTEAD, NumpyErrors, Operand, as_operand, described, home_of
from .picking import copier
from .result_layouts import Origins, carried, cut_dims
from .sharded import ShardedTensor, resolved

Picks: TypeAlias = tuple[range, ...]
"""The indices that are selected, for each dimension."""

Pattern: TypeAlias = tuple[tuple[AffineRange, ...], ...]


class _Selection(NamedTuple):
    picks: Picks
    origins: Origins
    """Where each dimension of the result comes from. An integer drops one, and None adds one."""
    is_scalar: bool

    @property
    def shape(self) -> Shape:
        return tuple(1 if dim is None else len(self.picks[dim]) for dim in self.origins)


def get_item(t: ShardedTensor, index: Any) -> Any:
    with check_collective(t.group.context, "indexing") as agreement:
        blocks.namespace(t.device)
        selection = _select(index, t.shape)
        agreement.update(tensor=described([t]), selection=selection)
    with guard_collective(t.group.context, "indexing"):
        summed, picks = resolved(t), selection.picks
        kept = tuple(dim if dim in selection.origins else None for dim in range(t.ndim))
        part = take(summed, picks, carried(summed.layout, t.shape, kept, tuple(map(len, picks))))
    result = with_dims(part, selection.origins)
    return result.gather()[()] if selection.is_scalar else instead_of_view(result, t, "a slice of")


def set_item(t: ShardedTensor, index: Any, value: Any) -> None:
    if isinstance(index, ShardedTensor | np.ndarray) and index.dtype == bool and index.shape == t.shape:
        _fill_where(t, index, value)
        return
    with check_collective(t.group.context, "assignment") as agreement:
        blocks.namespace(t.device)
        selection = _select(index, t.shape)
        value = _assignable(value, t)
        shape = _fitted(value.shape, selection.shape)
        operands = [t, value] if isinstance(value, ShardedTensor) else [t]
        agreement.update(operands=described(operands), shape=value.shape, selection=selection)
    places = [selection.origins.index(dim) if dim in selection.origins else None for dim in range(t.ndim)]
    extents = tuple(1 if place is None else shape[place] for place in places)
    with guard_collective(t.group.context, "assignment"):
        if isinstance(value, ShardedTensor):
            value = _with_extents(value.astype(t.dtype, copy=False), extents)
        else:
            value = value.reshape(extents)
        target = resolved(t)
        put(target, selection.picks, value)
    if target is not t:
        target.redistribute(t.layout, out=t)
    note_write(t)


def take(t: ShardedTensor, picks: Picks, layout: Layout) -> ShardedTensor:
    """Collective, once the ranks have agreed. A copy of part of `t`, which has no sum pending."""
    result = allocate(t, tuple(map(len, picks)), layout, t.dtype)
    copy_pattern(result, t, tuple((AffineRange(len(pick), pick.start, 0, pick.step),) for pick in picks))
    return result


def put(t: ShardedTensor, picks: Picks, value: Operand) -> None:
    """Collective, once the ranks have agreed. `value` has the dimensions of `t`, and broadcasts.

    A tensor must also have its dtype.
    """
    pattern = tuple(
        (AffineRange(len(pick), 0, pick.start, int(extent == len(pick)), pick.step),)
        for pick, extent in zip(picks, value.shape, strict=True)
    )
    if isinstance(value, ShardedTensor):
        copy_pattern(t, value, pattern)
        return
    # A rank converts only its own part, so that can fail on it alone.
    together = check_collective if value.dtype == t.dtype else propagate_errors
    with together(t.group.context, "assignment") as agreement, NumpyErrors("an assignment"):
        own = _from_array(value.shape, t.layout, t.shape, pattern, t.group.rank)
        agreement.then(copier(t.local, value, own))


def copy_pattern(target: ShardedTensor, source: ShardedTensor, pattern: Pattern) -> None:
    """Collective, once the ranks have agreed. Both have one dtype, and no sum pending."""
    block = source.local
    if blocks.may_overlap(block, target.local):
        block = blocks.copy_to(block, target.device)
    move = _move(source.layout, source.shape, target.layout, target.shape, pattern)
    run_move(target.group.context, move, block, target.local)


def allocate(like: ShardedTensor, shape: Shape, layout: Layout, dtype: Any) -> ShardedTensor:
    """Like `empty`, in the group and on the device of `like`, for ranks that have already agreed."""
    block = blocks.empty_shard(layout.local_shape(shape, like.group.rank), dtype, like.device)
    return ShardedTensor(block, shape, layout, like.group)


def with_dims(t: ShardedTensor, origins: Origins) -> ShardedTensor:
    """A view with dimensions of extent 1 added or dropped. None that is dropped may be cut."""
    shape = tuple(1 if dim is None else t.shape[dim] for dim in origins)
    layout = carried(t.layout, t.shape, origins, shape)
    return ShardedTensor(t.local.reshape(layout.local_shape(shape, t.group.rank)), shape, layout, t.group)


@functools.lru_cache(maxsize=256)
def _move(source: Layout, shape: Shape, target: Layout, new_shape: Shape, pattern: Pattern) -> Move:
    return Move(source.place(shape), target.place(new_shape), PiecewiseAffineMap(pattern))


@functools.lru_cache(maxsize=256)
def _from_array(shape: Shape, target: Layout, new_shape: Shape, pattern: Pattern, rank: int) -> Transfer:
    return _move(Layout(target.mesh), shape, target, new_shape, pattern).keeps(rank)


def _select(index: Any, shape: Shape) -> _Selection:
    entries = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    named = sum(entry is not None for entry in entries) - len(ellipses)
    if len(ellipses) > 1 or named > len(shape):
        raise IndexingError(
            f"An index has at most one `...`, and an entry for each dimension of shape {shape}, "
            f"unlike {index!r}."
        )
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [slice(None)] * (len(shape) - named)
    picks: list[range] = []
    origins: list[int | None] = []
    for entry in entries:
        if entry is None or isinstance(entry, slice):
            origins.append(entry and len(picks))
        if entry is not None:
            picks.append(_pick(entry, len(picks), shape))
    return _Selection(tuple(picks), tuple(origins), not origins and not ellipses)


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
            f"To choose by a mask, use np.where. {INSTEAD}",
        )
    if not -shape[dim] <= number < shape[dim]:
        raise IndexingError(f"Index {number} is out of range for dimension {dim} of shape {shape}.")
    return range(number % shape[dim], number % shape[dim] + 1)


def _assignable(value: Any, t: ShardedTensor) -> Operand:
    if not blocks.is_writable(t.local):
        raise ArgumentError("The shard that is assigned to is read-only.\nAssign to t.copy().")
    if isinstance(value, ShardedTensor):
        home_of("an assignment", [t, value])
        return value
    with NumpyErrors("an assignment"):
        return as_operand(value) if blocks.is_block(value) else np.asarray(value, t.dtype)


def _fitted(own: Shape, shape: Shape) -> Shape:
    """`own` with as many dimensions as `shape`, to which it must broadcast."""
    padded = (1,) * len(shape) + own
    extra, fitted = padded[: len(own)], padded[len(own) :]
    if any(n != 1 for n in extra) or any(n not in (1, full) for n, full in zip(fitted, shape, strict=True)):
        raise ArgumentError(
            f"A value of shape {own} doesn't broadcast to the selection, of shape {shape}.\n"
            "An array stands for the whole selection. To write this rank's shard, assign to t.local."
        )
    return fitted


def _with_extents(t: ShardedTensor, shape: Shape) -> ShardedTensor:
    """`shape` differs from that of `t` only in dimensions of extent 1."""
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

    elementwise("an assignment", fill, [value, mask], [t])
