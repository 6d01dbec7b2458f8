"""Distinct values and sets."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...device.backends.cuda_calls import lacking
from ...layout.shapes import as_dimension
from ..lost_writes import unwatched
from ..primitives.elementwise import elementwise
from ..primitives.operands import as_tensors, is_small, namespace_for, whole_value
from ..primitives.rows import as_rows, from_rows
from ..registry import operation
from ..sharded import ShardedTensor

# NumPy's named tuples have no public names.
_ALL, _COUNTS, _INVERSE = (type(each([0])) for each in (np.unique_all, np.unique_counts, np.unique_inverse))


@operation(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """Return the distinct values in order, and their first indices, inverse and counts if asked."""
    dim = None if axis is None else as_dimension(axis, ar.ndim)
    xp = namespace_for("unique", ar.device, ar)
    if is_of_slabs := dim is not None and ar.ndim > 1:
        if xp is not np:
            raise lacking("sort of records, which numpy.unique needs for axis=")
        slabs: Any = np.moveaxis(ar, dim or 0, 0)
    flat: Any = _as_records(slabs) if is_of_slabs else as_rows(ar, ar.ndim)
    if return_index or return_inverse:
        flat = flat[order := np.argsort(flat)]
    else:
        if not return_counts:  # Repeats need not travel.
            flat = from_rows(np.unique(flat.local, equal_nan=equal_nan), flat.group, flat.layout.mesh)
        flat = np.sort(flat)
    is_first = _starts_of_runs(flat, equal_nan)
    results = [flat[is_first]]
    if is_of_slabs:
        results[0] = unwatched(np.moveaxis(_from_records(results[0], slabs), 0, dim or 0))
    if return_index:
        results.append(order[is_first])
    if return_inverse:
        inverse = np.empty_like(order)
        inverse[order] = is_first.cumsum() - 1
        results.append(inverse if dim is not None else unwatched(inverse.reshape(ar.shape)))
    if return_counts:
        results.append(np.diff(np.flatnonzero(is_first), append=len(flat)))
    return tuple(results) if len(results) > 1 else results[0]


def _starts_of_runs(ordered: Any, equal_nan: bool) -> Any:
    before = ordered[:-1]
    differs = ordered[1:] != before
    if equal_nan and ordered.dtype.kind in "fcmM":
        differs &= ~np.isnan(before)
    return np.concatenate([np.ones(min(1, len(ordered)), bool), differs])


def _as_records(t: ShardedTensor) -> ShardedTensor:
    """Return a record for each index of the first dimension. Records compare field by field."""
    rows, width = as_rows(t), math.prod(t.shape[1:])
    records = np.zeros(len(rows.local), [("", t.dtype)] * max(1, width))
    if rows.local.size:
        records.view(t.dtype).reshape(rows.local.shape)[...] = rows.local
    return ShardedTensor(records, (len(t),), rows.layout, t.group)


def _from_records(records: ShardedTensor, like: ShardedTensor) -> Any:
    shape = (len(records), *like.shape[1:])
    held = records.layout.local_shape(shape, like.group.rank)
    block = records.local.view(like.dtype)[: math.prod(held)].reshape(held)
    return ShardedTensor(block, shape, records.layout, like.group)


@operation(np.unique_values)
def unique_values(x: ShardedTensor) -> Any:
    """Return the distinct values in order. Each NaN counts as distinct."""
    return unique(x, equal_nan=False)


@operation(np.unique_counts)
def unique_counts(x: ShardedTensor) -> Any:
    """Return the distinct values and their counts."""
    return _COUNTS(*unique(x, return_counts=True, equal_nan=False))


@operation(np.unique_inverse)
def unique_inverse(x: ShardedTensor) -> Any:
    """Return the distinct values, and the indices that rebuild `x` from them."""
    return _INVERSE(*unique(x, return_inverse=True, equal_nan=False))


@operation(np.unique_all)
def unique_all(x: ShardedTensor) -> Any:
    """Return the distinct values, their first indices, the inverse and the counts."""
    return _ALL(*unique(x, True, True, True, equal_nan=False))


@operation(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Any:
    """Return where the values are among `test_elements`."""
    t, table = as_tensors("isin", element, test_elements)
    if table is not test_elements or is_small(table):
        whole = whole_value(test_elements)
        return elementwise(
            "isin", lambda xp, parts, _: xp.isin(parts[0], xp.asarray(whole), invert=invert), [t]
        )
    table = unique(table)
    found = table[np.minimum(np.searchsorted(table, t), len(table) - 1)] == t
    return ~found if invert else found


@operation(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Any:
    """Return the distinct values that are in either operand."""
    return np.unique(np.concatenate([ar1, ar2], axis=None))


@operation(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    """Return the distinct values that are in both operands."""
    both = np.sort(np.concatenate([np.unique(ar1), np.unique(ar2)]))
    return both[1:][both[1:] == both[:-1]]


@operation(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    """Return the distinct values of the first operand that are not in the second."""
    values = (np.ravel if assume_unique else np.unique)(as_tensors("setdiff1d", ar1, ar2)[0])
    return values[np.isin(values, ar2, invert=True)]


@operation(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    """Return the distinct values that are in exactly one operand."""
    values, counts = np.unique_counts(np.concatenate([np.unique(ar1), np.unique(ar2)]))
    return values[counts == 1]
