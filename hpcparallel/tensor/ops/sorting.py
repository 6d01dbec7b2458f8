"""Sorting."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import ArgumentError
from ...layout.shapes import as_dimension
from ..primitives.lanes import along_lanes
from ..primitives.operands import as_tensors, spread, whole_value
from ..primitives.ordering import argsort_vector, sort_vector
from ..primitives.slices import flat_or_along
from ..registry import call_numpy_function, operation
from ..sharded import ShardedTensor


def _rearranged(call: str, t: ShardedTensor, axis: int | None, local: Any, distributed: Any) -> ShardedTensor:
    t, dim = flat_or_along(t, axis)
    result: ShardedTensor = along_lanes(call, t, dim, local, distributed)
    return spread(result) if t.layout.cuts or t.layout.boxes else result


@operation(np.sort)
def sort(
    a: ShardedTensor, axis: int | None = -1, kind: Any = None, *, stable: bool | None = None
) -> ShardedTensor:
    """Return a sorted copy, with NaN last."""
    np.sort(np.empty((0,) * a.ndim), axis, kind, stable=stable)  # This checks the arguments.
    is_stable = stable or (kind or "q")[0] in "sm"

    def distributed(lane: Any) -> Any:
        # Only the signs of zeros can show whether a sort of numbers was stable.
        has_zeros = (
            is_stable
            and lane.dtype.kind in "fc"
            and (lane.dtype.kind == "c" or np.signbit(lane[lane == 0]).any())
        )
        return lane[argsort_vector(lane)] if has_zeros else sort_vector(lane)

    return _rearranged(
        "sort",
        a,
        axis,
        lambda block, dim: np.sort(block, dim, kind="stable" if is_stable else None),
        distributed,
    )


@operation(np.argsort, method="argsort")
def argsort(
    a: ShardedTensor, axis: int | None = -1, kind: Any = None, *, stable: bool | None = None
) -> ShardedTensor:
    """Return the indices that sort. It is always stable, so the layout can't change the result."""
    np.argsort(np.empty(0), kind=kind, stable=stable)  # This checks the arguments.
    return _rearranged(
        "argsort", a, axis, lambda block, dim: np.argsort(block, dim, kind="stable"), argsort_vector
    )


@operation(np.partition)
def partition(a: ShardedTensor, kth: Any, axis: int | None = -1, kind: Any = "introselect") -> ShardedTensor:
    """Return a sorted copy, which is partitioned at every place."""
    _check_places(a, kth, axis)
    return sort(a, axis)


@operation(np.argpartition, method="argpartition")
def argpartition(
    a: ShardedTensor, kth: Any, axis: int | None = -1, kind: Any = "introselect"
) -> ShardedTensor:
    """Return the indices that sort, and so partition at every place."""
    _check_places(a, kth, axis)
    return argsort(a, axis)


def _check_places(t: ShardedTensor, kth: Any, axis: int | None) -> None:
    length, places = (
        t.size if axis is None else t.shape[as_dimension(axis, t.ndim)],
        np.asarray(whole_value(kth)),
    )
    if places.dtype.kind not in "iu" or (t.size and np.any((places < -length) | (places >= length))):
        raise ArgumentError(f"kth must be integers within the {length} indices of the axis, not {places}.")


@operation(method="sort")
def _sort_in_place(t: ShardedTensor, axis: int = -1, kind: Any = None, *, stable: bool | None = None) -> None:
    """Sort in place.

    Parameters
    ----------
    axis : int
        The dimension to sort along.
    kind, stable : optional
        As in `numpy.sort`.
    """
    t[...] = call_numpy_function(np.sort, (t, as_dimension(axis, t.ndim), kind), {"stable": stable})


@operation(method="partition")
def _partition_in_place(t: ShardedTensor, kth: Any, axis: int = -1) -> None:
    """Sort in place, which partitions at every place.

    Parameters
    ----------
    kth : int or sequence of int
        The places that must get their sorted values.
    axis : int
        The dimension to partition along.
    """
    t[...] = call_numpy_function(np.partition, (t, kth, as_dimension(axis, t.ndim)), {})


@operation(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> ShardedTensor:
    """Return the indices that sort by several keys, of which the last counts most."""
    first, *others = as_tensors("lexsort", *np.unstack(keys) if isinstance(keys, ShardedTensor) else keys)
    if any(key.shape != first.shape for key in others):
        raise ArgumentError(
            f"The keys of lexsort must have one shape, not {[key.shape for key in (first, *others)]}."
        )
    order: Any = argsort(first, axis)
    for key in others:
        order = np.take_along_axis(order, np.argsort(np.take_along_axis(key, order, axis), axis), axis)
    return order  # type: ignore[no-any-return]


@operation(np.sort_complex)
def sort_complex(a: ShardedTensor) -> ShardedTensor:
    """Sort by real parts, and then by imaginary parts."""
    return sort(a).astype(np.sort_complex(np.empty(0, a.dtype)).dtype, copy=False)
