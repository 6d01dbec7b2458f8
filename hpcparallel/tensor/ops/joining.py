"""Joining and splitting."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...comm import check_collective
from ...device import blocks
from ...errors import ArgumentError, IndexingError
from ...layout.propagation import cut_dims, resized
from ...layout.shapes import as_dimension, whole_number
from ..lost_writes import unwatched, watch_copy
from ..primitives.lanes import whole_along
from ..primitives.operands import (
    NumpyErrors,
    Operand,
    as_array_operand,
    as_tensor,
    common_group_and_device,
    first_tensor,
    signatures_of,
    spread_if_growing,
    whole_value,
)
from ..primitives.slices import allocate, flat_or_along, index_along, with_dims, write_slices
from ..ranges import positions
from ..registry import operation
from ..sharded import ShardedTensor, in_layout


@operation(np.concatenate)
def concatenate(
    arrays: Sequence[Any], axis: int | None = 0, *, dtype: DTypeLike | None = None, casting: Any = "same_kind"
) -> ShardedTensor:
    """Join tensors and arrays along a dimension. The result is cut like the largest tensor that is cut."""
    context = first_tensor(arrays).group.context
    with check_collective(context, "concatenate") as agreement, NumpyErrors("concatenate"):
        parts = [as_array_operand(each) for each in arrays]
        blocks.namespace(common_group_and_device("concatenate", parts)[1])
        dim = 0 if axis is None else _joining_dimension(parts, axis)
        dtype = np.concatenate(
            [np.empty(0, part.dtype) for part in parts], dtype=dtype, casting=casting
        ).dtype
        agreement.update(parts=signatures_of(parts), axis=None if axis is None else dim, dtype=dtype)
    if axis is None:
        parts = [part if part.ndim == 1 else part.reshape(-1) for part in parts]
    # If a small replicated tensor set the layout, every rank would get the whole result.
    lead = max(
        (part for part in parts if isinstance(part, ShardedTensor)),
        key=lambda part: (bool(cut_dims(part.layout, part.shape)), part.size),
    )
    shape = (*lead.shape[:dim], sum(part.shape[dim] for part in parts), *lead.shape[dim + 1 :])
    result = allocate(lead, shape, resized(lead.layout.resolved(), lead.shape, shape), dtype)
    start = 0
    for part in parts:
        picks = [range(extent) for extent in shape]
        picks[dim] = range(start, start := start + part.shape[dim])
        write_slices(
            result, tuple(picks), part.astype(dtype, copy=False) if isinstance(part, ShardedTensor) else part
        )
    return result


@operation(np.stack)
def stack(
    arrays: Sequence[Any], axis: int = 0, *, dtype: DTypeLike | None = None, casting: Any = "same_kind"
) -> ShardedTensor:
    """Join tensors and arrays along a new dimension."""
    blocks.namespace(common_group_and_device("stack", arrays)[1])

    def with_new_dim(part: Operand) -> Operand:
        dim = as_dimension(axis, part.ndim + 1)
        if isinstance(part, ShardedTensor):
            return with_dims(part, (*range(dim), None, *range(dim, part.ndim)))
        return part.reshape(*part.shape[:dim], 1, *part.shape[dim:])

    return concatenate(
        [with_new_dim(as_array_operand(each)) for each in arrays], axis, dtype=dtype, casting=casting
    )


def _joining_dimension(parts: list[Operand], axis: int) -> int:
    dim = as_dimension(axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) > 1:
        raise ArgumentError(
            f"Tensors that are joined along dimension {dim} must match in all the others, but these have "
            f"shapes {', '.join(str(part.shape) for part in parts)}."
        )
    return dim


@operation(np.vstack)
def vstack(
    tup: Sequence[Any], *, dtype: DTypeLike | None = None, casting: Any = "same_kind"
) -> ShardedTensor:
    """Join along the first dimension, with vectors as rows."""
    return concatenate(list(map(np.atleast_2d, tup)), dtype=dtype, casting=casting)


@operation(np.hstack)
def hstack(
    tup: Sequence[Any], *, dtype: DTypeLike | None = None, casting: Any = "same_kind"
) -> ShardedTensor:
    """Join along the second dimension, or vectors end to end."""
    parts = list(map(np.atleast_1d, tup))
    return concatenate(parts, int(parts[0].ndim > 1), dtype=dtype, casting=casting)


@operation(np.dstack)
def dstack(tup: Sequence[Any]) -> ShardedTensor:
    """Join along the third dimension."""
    return concatenate(list(map(np.atleast_3d, tup)), 2)


@operation(np.column_stack)
def column_stack(tup: Sequence[Any]) -> ShardedTensor:
    """Join along the second dimension, with vectors as columns."""
    return concatenate([each if np.ndim(each) > 1 else np.atleast_2d(each).T for each in tup], 1)


@operation(np.block)
def block(arrays: Any) -> Any:
    """Assemble a tensor from nested lists of blocks."""

    def stand_ins(nested: Any) -> Any:
        if isinstance(nested, list | tuple):
            return type(nested)(map(stand_ins, nested))
        return np.empty((1,) * np.ndim(nested))

    def joined(nested: Any) -> tuple[Any, int]:
        if not isinstance(nested, list):
            return np.expand_dims(nested, tuple(range(ndim - np.ndim(nested)))), 0
        parts, depths = zip(*map(joined, nested), strict=True)
        return np.concatenate(parts, -1 - depths[0]), depths[0] + 1

    ndim = np.block(stand_ins(arrays)).ndim  # This also checks the nesting.
    return unwatched(joined(arrays)[0])


@operation(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> ShardedTensor:
    """Add values at the end."""
    return concatenate([arr, values], axis)


@operation(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    """Insert values before some indices."""
    t, dim = flat_or_along(as_tensor(arr, first_tensor([arr, obj, values])), axis)
    length = t.shape[dim]
    places = np.arange(*obj.indices(length)) if isinstance(obj, slice) else np.asarray(whole_value(obj))
    places = (
        np.flatnonzero(places)
        if places.dtype == bool
        else places.astype(np.intp, casting="same_kind" if places.size else "unsafe")
    )
    if places.ndim > 1 or np.any((places < -length) | (places > length)):
        raise IndexingError(f"insert takes a vector of indices from {-length} to {length}, not {places}.")
    if places.size == 1:  # All the values go to one place.
        values = np.expand_dims(values, tuple(range(t.ndim - np.ndim(values))))
        values = values if places.ndim else np.moveaxis(values, 0, dim)
        places = np.repeat(places, values.shape[dim])
    places = np.where(places < 0, places + length, places)
    places[np.argsort(places, kind="stable")] += np.arange(len(places))
    shape = (*t.shape[:dim], length + len(places), *t.shape[dim + 1 :])
    t = spread_if_growing(t, math.prod(shape))
    result: Any = allocate(t, shape, resized(t.layout.resolved(), t.shape, shape), t.dtype)
    result[index_along(dim, places)] = values
    result[index_along(dim, _all_but(places, shape[dim], t))] = t
    return result


@operation(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    """Remove some indices of a dimension."""
    t, dim = flat_or_along(as_tensor(arr, first_tensor([arr, obj])), axis)
    return t[index_along(dim, _all_but(obj, t.shape[dim], t))]


def _all_but(index: Any, length: int, like: ShardedTensor) -> Any:
    mask = positions(length, like) >= 0
    mask[index, ...] = False
    return mask


@operation(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    """Split into nearly equal sections, or at some indices."""
    dim, cuts = as_dimension(axis, np.ndim(ary)), whole_value(indices_or_sections)
    if not np.ndim(cuts):
        small, larger = divmod(ary.shape[dim], whole_number(int(cuts), "The number of sections", 1))
        cuts = [at * small + min(at, larger) for at in range(1, int(cuts))]
    return [ary[index_along(dim, slice(*ends))] for ends in itertools.pairwise([0, *cuts, None])]


@operation(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    """Split into equal sections, or at some indices."""
    cuts, length = whole_value(indices_or_sections), ary.shape[as_dimension(axis, ary.ndim)]
    if not np.ndim(cuts) and cuts and length % cuts:
        raise ArgumentError(f"{length} indices don't split into {cuts} equal sections.\nUse np.array_split.")
    return array_split(ary, cuts, axis)


@operation(np.vsplit)
def vsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    """Split along the first dimension."""
    as_dimension(1, ary.ndim)
    return split(ary, indices_or_sections, 0)


@operation(np.hsplit)
def hsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    """Split along the second dimension, or a vector along its only one."""
    return split(ary, indices_or_sections, int(ary.ndim > 1))


@operation(np.dsplit)
def dsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    """Split along the third dimension."""
    return split(ary, indices_or_sections, 2)


@operation(np.unstack)
def unstack(x: ShardedTensor, *, axis: int = 0) -> tuple[Any, ...]:
    """Return a tensor for each index of a dimension."""
    dim = as_dimension(axis, x.ndim)
    if x.ndim == 1:
        return tuple(x.gather())
    # An index of a cut dimension is replicated, and all of them together would be the whole tensor.
    t = in_layout(x, whole_along(x.layout, x.shape, (dim,)))
    return tuple(watch_copy(t[index_along(dim, at)], x, "a slice of") for at in range(x.shape[dim]))
