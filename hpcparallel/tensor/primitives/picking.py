"""Reads and writes what an index with masks or integer arrays picks."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...comm import check_collective, propagate_errors
from ...device import blocks
from ...device.blocks import Block
from ...errors import IndexingError, UnsupportedError, also_a
from ...layout import Layout, Shape
from ...layout.propagation import broadcast_layout, cut_dims, even_blocks, have_equal_shards, propagate_layout
from ..lost_writes import unwatched
from ..sharded import ShardedTensor, in_layout, resolved
from .lanes import whole_along
from .lookup import Write, put_rows, set_values, take_rows
from .operands import (
    Operand,
    align_operand,
    as_tensor,
    common_group_and_device,
    namespace_for,
    signatures_of,
    tensors_in,
    whole_block,
    whole_value,
)
from .replicated import on_device
from .rows import as_rows, balanced, counted_layout, from_rows, own_rows, writing_rows
from .slices import allocate, fitted_shape, with_extents

_WHOLE = slice(None)
_TILE = 1 << 15


class _ArrayIndex(NamedTuple):
    """An index, as slices that apply first, and an integer array for some dimensions of their result."""

    slices: tuple[slice | None, ...]
    arrays: dict[int, Operand]
    shape: Shape
    """The shape to which the arrays broadcast."""
    at: int
    """Where that shape stands among the other dimensions."""

    def result_shape(self, sliced: Shape) -> Shape:
        rest = [extent for dim, extent in enumerate(sliced) if dim not in self.arrays]
        return (*rest[: self.at], *self.shape, *rest[self.at :])

    @property
    def dims(self) -> range:
        return range(self.at, self.at + len(self.shape))


def has_arrays(index: Any) -> bool:
    """Return whether NumPy would take `index` for an advanced one."""
    return any(
        isinstance(entry, bool | list | tuple | range)
        or getattr(entry, "ndim", 0)
        or getattr(entry, "dtype", None) == np.bool_
        for entry in (index if isinstance(index, tuple) else (index,))
    )


def not_an_index(what: str) -> Exception:
    return also_a(
        UnsupportedError,
        IndexError,
        f"An index is made of integers, slices, None, `...`, masks and integer arrays, not of {what}.",
    )


def read_picked(t: ShardedTensor, index: Any) -> Any:
    """Return `t[index]`. Collective."""
    entries = _agreed_entries("indexing", t, index)
    if (mask := _leading_mask(t, entries)) is not None:
        rows = as_rows(t, mask.ndim)
        kept = _compressed(own_rows(rows), _own_mask(mask, rows))
        return balanced(from_rows(kept, t.group, rows.layout.mesh))
    picked = _parse(entries, t.shape)
    part = resolved(_sliced(t, picked))
    if (layouts := _layouts_for_local_pick(part, picked)) is None:
        found = take_rows(
            _moved(part, list(picked.arrays), range(len(picked.arrays))),
            len(picked.arrays),
            _places(part, picked),
        )
        return _moved(found, range(len(picked.shape)), picked.dims)
    is_placed = have_equal_shards(part.layout, layouts[0], part.shape)  # as with a mesh axis of one rank
    key, own = _local_key(part, picked), (part if is_placed else in_layout(part, layouts[0])).local
    result = allocate(part, picked.result_shape(part.shape), layouts[1], t.dtype)
    if result.local.size:
        _pick_into(result.local, own, key, picked)
    blocks.synchronize(t.device)
    return result


def _pick_into(target: Block, source: Block, key: tuple[Any, ...], picked: _ArrayIndex) -> None:
    is_plain = isinstance(source, np.ndarray) and source.flags.c_contiguous  # Or else take would copy it.
    if is_plain and list(picked.arrays) == [picked.at]:
        # The indices are in range. In the mode that checks them, take holds a second copy of the result.
        source.take(key[picked.at], picked.at, target, "clip")
    else:
        target[...] = np.moveaxis(source[key], _numpys_dims(picked), picked.dims)


def write_picked(t: ShardedTensor, index: Any, value: Operand, write: Write = set_values) -> None:
    """Assign `value` to `t[index]`, or combine them as `write` does. Collective.

    Where an index repeats, the values are written in global order. `value` may be None for a unary `write`.
    """
    entries = _agreed_entries("assignment", t, index, value)
    if write is set_values and (mask := _leading_mask(t, entries)) is not None:
        _write_masked(t, mask, value)
        return
    picked = _parse(entries, t.shape)
    part = resolved(_sliced(t, picked))
    shape = picked.result_shape(part.shape)
    if is_array := bool(getattr(value, "ndim", 0)):
        value = with_extents(resolved(as_tensor(value, t)), fitted_shape(value.shape, shape))
    else:
        value = whole_value(value)
    if layouts := _layouts_for_local_pick(part, picked):
        key, part = _local_key(part, picked), in_layout(part, layouts[0])
        own = align_operand(value, layouts[1], shape, t.group, t.device) if is_array else value
        with propagate_errors(t.group.context, "an assignment"):
            if math.prod(layouts[1].local_shape(shape, t.group.rank)):
                write(
                    part.local, key, np.moveaxis(own, picked.dims, _numpys_dims(picked)) if is_array else own
                )
            blocks.synchronize(t.device)
    else:
        places, front = as_rows(_places(part, picked), len(picked.shape)), range(len(picked.arrays))
        if is_array:
            value = _moved(
                value if value.shape == shape else np.broadcast_to(value, shape),
                picked.dims,
                range(len(picked.shape)),
            )
            value = value.reshape((len(places), *value.shape[len(picked.shape) :]), layout=places.layout)
        target = _moved(part, list(picked.arrays), front)
        put_rows(target, len(front), places, value, write)
        part = _moved(target, front, list(picked.arrays))
    if part is not t:
        t[picked.slices] = part


def _agreed_entries(call: str, t: ShardedTensor, index: Any, value: Any = None) -> list[Any]:
    """Return the entries of an index, with all but slices, None and `...` as arrays or tensors."""
    with check_collective(t.group.context, call) as agreement:
        entries = [_as_entry(each) for each in (index if isinstance(index, tuple) else (index,))]
        namespace_for(f"{call} by arrays", common_group_and_device(call, [t, *entries])[1], t)
        agreement.update(
            operands=signatures_of([t, *tensors_in(entries), *tensors_in([value])]),
            value=getattr(value, "shape", ()),
            index=tuple(map(_summary, entries)),
        )
    return entries


def _as_entry(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if not (isinstance(entry, ShardedTensor) and entry.ndim):
        is_typed = hasattr(entry, "dtype")
        entry = blocks.on_host(whole_value(entry))
        entry = entry if is_typed or entry.size else entry.astype(np.intp)
    if entry.dtype.kind not in "biu":
        raise not_an_index(f"values of dtype {entry.dtype}")
    return entry


def _summary(entry: Any) -> str:
    if isinstance(entry, slice):
        return str(
            [end if end is None else operator.index(end) for end in (entry.start, entry.stop, entry.step)]
        )
    if not isinstance(entry, np.ndarray):
        return "tensor" if isinstance(entry, ShardedTensor) else str(entry)
    return f"array {entry.shape} with hash {xxhash.xxh3_64_hexdigest(np.ascontiguousarray(entry).data)}"


def _is_mask(entry: Any) -> bool:
    return bool(getattr(entry, "dtype", None) == np.bool_)


def _leading_mask(t: ShardedTensor, entries: list[Any]) -> Operand | None:
    """Return the mask, if the index is only that, and it covers every cut."""
    mask, *rest = entries
    if not (_is_mask(mask) and mask.ndim and mask.shape == t.shape[: mask.ndim]):
        return None
    is_alone = (
        all(isinstance(each, slice) and each == _WHOLE for each in rest) and len(rest) <= t.ndim - mask.ndim
    )
    return mask if is_alone and all(dim < mask.ndim for dim in cut_dims(t.layout, t.shape)) else None


def _own_mask(mask: Operand, rows: ShardedTensor) -> Block:
    mask = as_tensor(mask, rows)
    if cut_dims(mask.layout, mask.shape) or mask.ndim == 1:
        return in_layout(mask if mask.ndim == 1 else as_rows(mask, mask.ndim), rows.layout).local
    return mask.reshape(-1, layout=rows.layout).local


def _compressed(rows: Block, mask: Block) -> Block:
    """Return `rows[mask]`. NumPy first lists the places, so it gets a tile at a time that fits the cache."""
    if not isinstance(rows, np.ndarray) or not rows.size:
        return rows[mask]
    kept, filled = blocks.empty_shard((int(np.count_nonzero(mask)), *rows.shape[1:]), rows.dtype, "cpu"), 0
    for start in range(0, len(rows), step := max(1, _TILE * len(rows) // rows.size)):
        tile = rows[start : start + step].compress(mask[start : start + step], 0)
        kept[filled : filled + len(tile)] = tile
        filled += len(tile)
    return kept


def _write_masked(t: ShardedTensor, mask: Operand, value: Operand) -> None:
    with writing_rows(t, mask.ndim) as rows:
        own = _own_mask(mask, rows)
        layout, count = counted_layout(t.group, rows.layout.mesh, int(np.count_nonzero(own)))
        shape = (count, *rows.shape[1:])
        value = with_extents(resolved(as_tensor(value, t)), fitted_shape(value.shape, shape))
        new = align_operand(value, layout, shape, t.group, t.device)
        if t.is_member:
            rows.local[own] = new.copy() if blocks.may_overlap(new, rows.local) else new
        blocks.synchronize(t.device)


def _parse(entries: list[Any], shape: Shape) -> _ArrayIndex:
    if sum(entry is ... for entry in entries) > 1:
        raise IndexingError("The index may have at most one `...`.")
    named = sum(
        entry.ndim if _is_mask(entry) else entry is not None and entry is not ... for entry in entries
    )
    if named > len(shape):
        raise IndexingError(f"The index has {named} entries, but shape {shape} has {len(shape)} dimensions.")
    slices: list[slice | None] = []
    arrays: dict[int, Operand] = {}
    for entry in entries:
        if entry is ...:
            slices += [_WHOLE] * (len(shape) - named)
        elif entry is None or isinstance(entry, slice):
            slices.append(entry)
        elif _is_mask(entry) and not entry.ndim:  # It picks once, or not at all, from a new dimension.
            arrays[len(slices)] = np.zeros(int(entry), np.intp)
            slices.append(None)
        else:
            dim = len(slices) - slices.count(None)
            if _is_mask(entry) and not _fits(entry.shape, shape[dim : dim + entry.ndim]):
                raise IndexingError(
                    f"A mask of shape {entry.shape} doesn't fit shape {shape} at dimension {dim}."
                )
            for array in np.nonzero(entry) if _is_mask(entry) else [entry]:
                arrays[len(slices)] = array
                slices.append(_WHOLE)
    shapes = [array.shape for array in arrays.values()]
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexingError(f"The index arrays have shapes {shapes}, which don't broadcast.") from None
    places = [place for place, entry in enumerate(entries) if hasattr(entry, "dtype")]
    are_adjacent = places[-1] - places[0] < len(places)
    return _ArrayIndex(tuple(slices), arrays, common, min(arrays) if are_adjacent else 0)


def _fits(mask: Shape, covered: Shape) -> bool:
    # NumPy lets an extent of 0 pass.
    return all(own in (0, extent) for own, extent in zip(mask, covered, strict=True))


def _sliced(t: ShardedTensor, picked: _ArrayIndex) -> Any:
    return t if all(entry == _WHOLE for entry in picked.slices) else unwatched(t[picked.slices])


def _moved(t: Any, source: Any, destination: Any) -> Any:
    return t if list(source) == list(destination) else unwatched(np.moveaxis(t, source, destination))


def _layouts_for_local_pick(t: ShardedTensor, picked: _ArrayIndex) -> tuple[Layout, Layout] | None:
    """Return the layouts of the source and the result, if each rank had best pick from its own shard.

    That is so if the indexed dimensions are whole or too short to cut, and the index is small beside a shard.
    """
    dims, cut, ranks = tuple(picked.arrays), cut_dims(t.layout, t.shape), t.layout.mesh.size
    rest = [dim for dim in range(t.ndim) if dim not in dims]
    rows, width = (math.prod(t.shape[dim] for dim in each) for each in (dims, rest))
    is_cut = any(cut_dims(each.layout, each.shape) for each in tensors_in(picked.arrays.values()))
    if (cut & set(dims) and not rows < ranks <= width) or (
        is_cut and not (cut and rows * width >= ranks * math.prod(picked.shape))
    ):
        return None
    source = whole_along(t.layout, t.shape, dims)
    origins = (*rest[: picked.at], *[None] * len(picked.shape), *rest[picked.at :])
    return source, propagate_layout(source, t.shape, origins, picked.result_shape(t.shape))


def _numpys_dims(picked: _ArrayIndex) -> range:
    """Return where NumPy puts the arrays' dimensions when it gets `_local_key`."""
    first = min(picked.arrays) if max(picked.arrays) - min(picked.arrays) < len(picked.arrays) else 0
    return range(first, first + len(picked.shape))


def _local_key(t: ShardedTensor, picked: _ArrayIndex) -> tuple[Any, ...]:
    key: list[Any] = [_WHOLE] * t.ndim
    for dim, array in picked.arrays.items():
        whole = whole_block(array, t.device) if isinstance(array, ShardedTensor) else array
        key[dim] = on_device(
            _in_range(whole, dim, t.shape) if math.prod(picked.shape) or not whole.ndim else whole, t.device
        )
    return tuple(key)


def _places(t: ShardedTensor, picked: _ArrayIndex) -> ShardedTensor:
    """Return the row-major position of each pick among the indexed dimensions, as a tensor that is cut."""
    shape, tensors = (
        picked.shape,
        tuple((each.layout, each.shape) for each in tensors_in(picked.arrays.values())),
    )
    layout = broadcast_layout(tensors, shape) if tensors else Layout(t.layout.mesh)
    if not cut_dims(layout, shape):
        layout = even_blocks(t.layout.mesh, shape, range(len(shape)))
    parts = {
        dim: align_operand(array, layout, shape, t.group, t.device) for dim, array in picked.arrays.items()
    }
    places = allocate(t, shape, layout, np.dtype(np.intp))
    with propagate_errors(t.group.context, "indexing"):
        blocks.fill(own := places.local, 0)
        for dim, part in parts.items():
            if own.size or not part.ndim:
                own *= t.shape[dim]
                own += _in_range(part, dim, t.shape)
        blocks.synchronize(t.device)
    return places


def _in_range(indices: Block, dim: int, shape: Shape) -> Block:
    """Return indices that count from the front."""
    lowest, highest = int(indices.min()), int(indices.max())
    if lowest < -shape[dim] or highest >= shape[dim]:
        wrong = highest if highest >= shape[dim] else lowest
        raise IndexingError(f"Index {wrong} is out of range for dimension {dim} of shape {shape}.")
    indices = indices.astype(np.intp, copy=False)
    return indices % shape[dim] if lowest < 0 else indices
