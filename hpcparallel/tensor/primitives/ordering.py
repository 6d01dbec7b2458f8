"""Sorts a cut vector, and finds its k-th smallest values.

Both rest on one exact selection, which tells each rank how many of its values are among the k smallest of
all. Ties go to the lower ranks first, so a sort is stable and balanced whatever the data.
"""

import math
from typing import Any

import numpy as np

from ...comm import Group
from ...device import blocks
from ...device.blocks import Block
from ...device.pivoting import sort_window
from ...dtypes import Array
from ...layout import Layout
from ..sharded import ShardedTensor
from .rows import as_rows, row_borders, row_layout, sums_before

# A round of the selection takes this many samples from each rank. It narrows the search about 32-fold.
_SAMPLES = 64
_MOST_SELECTED = 64  # For more values, a sort is faster.


def sort_vector(t: ShardedTensor) -> ShardedTensor:
    """Return the sorted vector in even blocks. Collective."""
    block, (layout, targets) = _own_copy(t), _even_targets(t)
    points, _ = _partition(t.group, block, targets, len(t))
    block = t.group.alltoall(block, sizes=_sizes(points, block, t.group))
    block.sort()
    blocks.synchronize(t.device)
    return ShardedTensor(block, t.shape, layout, t.group)


def argsort_vector(t: ShardedTensor) -> ShardedTensor:
    """Return the indices of a stable sort, in even blocks. Collective."""
    rows, group, (layout, targets) = as_rows(t), t.group, _even_targets(t)
    order = np.argsort(rows.local, kind="stable")
    values = rows.local[order]
    order += int(row_borders(rows.layout, len(t), group.size)[group.rank])
    sizes = _sizes(_select(group, values, targets, 0, len(values))[0], values, group)
    values = group.alltoall(values, sizes=sizes)
    order = group.alltoall(order, sizes=sizes)[np.argsort(values, kind="stable")]
    blocks.synchronize(t.device)
    return ShardedTensor(order, t.shape, layout, group)


def order_statistics(t: ShardedTensor, places: Array) -> Array:
    """Return `np.sort(t)[places]` of a vector, on every rank. Collective."""
    targets, inverse = np.unique(places, return_inverse=True)
    if len(targets) > _MOST_SELECTED:
        result: Array = sort_vector(t)[places].gather()
        return result
    return _partition(t.group, _own_copy(t), targets, len(t))[1][inverse].reshape(places.shape)


def _own_copy(t: ShardedTensor) -> Block:
    own = as_rows(t).local
    block = blocks.empty_shard(own.shape, own.dtype, t.device)
    block[...] = own
    return block


def _even_targets(t: ShardedTensor) -> tuple[Layout, Array]:
    """Return the layout of the result, and the first index of each rank but the first, while any is left."""
    layout = row_layout(t.layout.mesh)
    starts = row_borders(layout, len(t), t.group.size)[1:]
    return layout, starts[starts < len(t)]


def _sizes(points: Array, block: Block, group: Group) -> list[int]:
    return np.diff([0, *points, *[len(block)] * (group.size - len(points))]).tolist()  # type: ignore[no-any-return]


def _partition(group: Group, block: Block, targets: Array, total: int) -> tuple[Array, Array]:
    """Rearrange `block` so that `_select` works on it, and return the result of that.

    Where the ranks' data is alike, a target falls at about the same fraction of every shard. It is then
    enough to sort a window around that place, which takes linear time.
    """
    length, margin = len(block), 4 * math.isqrt(len(block)) + 2
    centres = (targets * (length / total)).astype(np.intp)
    low, high = np.maximum(centres - margin, 0), np.minimum(centres + margin, length)
    windows = np.stack([low, high], 1)
    apart = np.flatnonzero(low[1:] > high[:-1]) + 1
    _sort_windows(
        block, [(int(each[0, 0]), int(each[-1, 1])) for each in np.split(windows, apart) if len(each)]
    )
    points, values = _select(group, block, targets, low, high)
    if group.allreduce(
        np.all(((points > low) | (low == 0)) & ((points < high) | (high == length))), op="min"
    ):
        return points, values
    block.sort()
    return _select(group, block, targets, 0, length)


def _sort_windows(block: Block, windows: list[tuple[int, int]]) -> None:
    """Put in each window the values that a sort would. They are apart, and ascend."""
    if not isinstance(block, np.ndarray):  # On a GPU, one sort serves all windows.
        block.sort()
    elif windows:
        start, stop = windows[middle := len(windows) // 2]
        sort_window(block, start, stop)
        _sort_windows(block[:start], windows[:middle])
        _sort_windows(block[stop:], [(a - stop, b - stop) for a, b in windows[middle + 1 :]])


def _select(group: Group, block: Block, targets: Array, low: Any, high: Any) -> tuple[Array, Array]:
    """Return, for each k in `targets`, how many of the k smallest values are here, and the next value.

    Only `block[low:high]` is searched for a target, and must be in its sorted order and place.
    """
    xp = blocks.namespace(blocks.device_of(block))
    low, high = np.broadcast_to(low, targets.shape), np.broadcast_to(high, targets.shape)
    values, is_found = np.zeros(len(targets), block.dtype), np.zeros(len(targets), bool)
    while not is_found.all():
        pivots = _bracket(group, block, targets, low, high)
        sides = [np.searchsorted(block, xp.asarray(pivots), side) for side in ("left", "right")]
        own = np.clip([blocks.on_host(side) for side in sides], low, high)
        below, through = sums = group.allreduce(own)
        low = np.where(sums <= targets, own, low).max((0, 1))
        high = np.where(sums > targets, own, high).min((0, 1))
        for pivot, is_hit in zip(pivots, (below <= targets) & (targets < through), strict=True):
            values[is_hit], is_found[is_hit] = pivot[is_hit], True
    ties = high - low
    return low + np.clip(targets - group.allreduce(low) - sums_before(group, ties), 0, ties), values


def _bracket(group: Group, block: Block, targets: Array, low: Array, high: Array) -> Array:
    """Return two rows of pivots that closely enclose each target. Each rank picks those of some targets."""
    borders = low[:, None] + (high - low)[:, None] * np.arange(_SAMPLES + 1) // _SAMPLES
    samples = np.zeros(
        (len(targets), _SAMPLES), [("value", block.dtype), ("start", np.intp), ("weight", np.intp)]
    )
    samples["start"], samples["weight"] = borders[:, :-1], np.diff(borders)
    if len(block):
        places = np.minimum(borders[:, :-1], len(block) - 1)
        samples["value"] = blocks.on_host(block[blocks.namespace(blocks.device_of(block)).asarray(places)])
    own = np.array_split(targets, group.size)[group.rank]
    table = group.alltoall(samples).reshape(group.size, len(own), _SAMPLES)
    pivots = np.zeros((2, len(own)), block.dtype)
    for at, target in enumerate(own):
        offered = table[:, at]
        lacking, doubt = target - offered["start"][:, 0].sum(), offered["weight"].max(1).sum()
        offered = offered[offered["weight"] > 0]
        offered = offered[np.argsort(offered["value"])]
        places = np.searchsorted(offered["weight"].cumsum(), [lacking, lacking + doubt], "right")
        pivots[:, at] = offered["value"][np.minimum(places, len(offered) - 1)]
    result: Array = group.allgather(pivots, axis=1)
    return result
