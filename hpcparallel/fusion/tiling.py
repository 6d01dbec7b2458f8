"""Cuts a rank's part of a pass into tiles, in each of which every read lies in one buffer.

That is how a kernel reads a shard where it lies, and its ghost cells from elsewhere.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ..dtypes import Array
from ..layout.boxes import intersection, shape_of, slices_within, with_interval
from ..layout.placement import Box
from ..layout.planner.stencil import Access, Holding
from ..layout.shapes import Shape, c_strides
from .forms import Unfusable
from .kernels.binding import Tiles

Holdings: TypeAlias = Sequence[tuple[int, Holding]]
"""The boxes of a source that a rank has, each with the number of its buffer."""

_MOST_TILES = 8192
# A slab of this size is still in the cache when it is written back.
_SLAB_BYTES = 256 << 10
_MOST_SLABS = 256


def tile(box: Box, pointers: Sequence[tuple[Access, Holdings]]) -> tuple[Array, Tiles]:
    """Return the first index of each tile of `box`, and the tiles."""
    found: list[tuple[Box, list[list[int]]]] = [(box, [])]
    for access, holdings in pointers:
        parts = list(_parts(box, access, holdings))
        found = [
            (common, [*known, where])
            for own, known in found
            for part, where in parts
            if (common := intersection(own, part))
        ]
        if len(found) > _MOST_TILES:
            raise Unfusable(f"its shifts cut a shard into more than {_MOST_TILES} tiles")
    boxes, places = (np.array(each, np.int64) for each in zip(*found, strict=True))
    starts, strides = boxes[..., 0], places[..., 2:].swapaxes(1, 2)
    offsets = places[..., 1] + (starts[..., None] * strides).sum(1)
    return starts, Tiles(boxes[..., 1] - starts, places[..., 0], offsets, strides)


def _parts(box: Box, access: Access, holdings: Holdings) -> Iterator[tuple[Box, list[int]]]:
    """Yield each part of `box` that is read from one place: its buffer, offset at index 0, and strides."""
    for (base, holding), pieces in itertools.product(
        holdings, itertools.product(*(s.pieces for s in access))
    ):
        part, origin, strides = list(box), holding.offset, [0] * len(box)
        for (dim, _), (start, stop, offset), (low, high), stride in zip(
            access, pieces, holding.box, holding.strides, strict=True
        ):
            first, last = (0, 1) if dim is None else box[dim]
            ends = max(start, low - offset, first), min(stop, high - offset, last)
            if ends[0] >= ends[1]:
                break
            origin += (offset - low) * stride
            if dim is not None:
                part[dim], strides[dim] = ends, stride
        else:
            yield tuple(part), [base, origin, *strides]


class Slab(NamedTuple):
    """A range of tiles, and the (index of the shard, index of the slots) that can be copied after it."""

    first: int
    last: int
    finished: list[tuple[tuple[slice, ...], tuple[int | slice, ...]]]


class WriteBehind:
    """A schedule for a pass that overwrites what it reads at other places, as `a[1:] += a[:-1]` does.

    The box is computed slab by slab into a few slots. A slab is copied to the shard once the last slab that
    reads its old values is done. `shard` is the box of the whole shard.
    """

    def __init__(self, box: Box, shard: Box, hazards: list[Access], itemsize: int) -> None:
        self._box, self._shard, self._itemsize = box, shard, itemsize
        extents = shape_of(box)
        self._dim = dim = next((dim for dim, extent in enumerate(extents) if extent > 1), 0)
        (low, high), plane = box[dim], math.prod(extents[dim + 1 :]) * itemsize
        rows = min(high - low, max(_SLAB_BYTES // plane, -((low - high) // _MOST_SLABS)))
        self._ends = [(start, min(start + rows, high)) for start in range(low, high, rows)]

        last_readers = list(range(len(self._ends)))
        for number, ends in enumerate(self._ends):
            slab = with_interval(box, dim, ends)
            for start, stop in (part for access in hazards for part in access[dim].image(slab)):
                for read in range((max(start, low) - low) // rows, -((low - min(stop, high)) // rows)):
                    last_readers[read] = max(last_readers[read], number)
        self._finished: list[list[int]] = [[] for _ in self._ends]
        self._slots: list[int] = []
        free: list[int] = []
        for number, last_reader in enumerate(last_readers):
            self._slots.append(free.pop() if free else max(self._slots, default=-1) + 1)
            self._finished[last_reader].append(number)
            free += (self._slots[each] for each in self._finished[number])
        self.shape: Shape = (max(self._slots) + 1, *extents[:dim], rows, *extents[dim + 1 :])

    def apply(self, starts: Array, tiles: Tiles, base: int, offset: int) -> tuple[Tiles, list[Slab]]:
        """Cut tiles into slabs, and point their results at the slots, which lie at `offset` in a buffer."""
        dim, (slot_bytes, *strides) = self._dim, c_strides(self.shape, self._itemsize)
        parts: list[Tiles] = []
        slabs: list[Slab] = []
        for (low, high), slot, finished in zip(self._ends, self._slots, self._finished, strict=True):
            first = np.maximum(starts[:, dim], low)
            lengths = np.minimum(starts[:, dim] + tiles.extents[:, dim], high) - first
            part = Tiles(*(each[lengths > 0] for each in tiles))
            skipped, within = (first - starts[:, dim])[lengths > 0], starts[lengths > 0]
            part.extents[:, dim] = lengths[lengths > 0]
            part.offsets[:] += skipped[:, None] * part.strides[:, dim]
            within -= [start for start, _ in self._box]
            within[:, dim] = first[lengths > 0] - low
            part.bases[:, 0], part.strides[:, :, 0] = base, strides
            part.offsets[:, 0] = offset + slot * slot_bytes + within @ strides
            done = slabs[-1].last if slabs else 0
            slabs.append(Slab(done, done + len(within), list(map(self._copy, finished))))
            parts.append(part)
        return Tiles(*map(np.concatenate, zip(*parts, strict=True))), slabs

    def _copy(self, number: int) -> tuple[tuple[slice, ...], tuple[int | slice, ...]]:
        box = with_interval(self._box, self._dim, self._ends[number])
        return slices_within(self._shard, box), (self._slots[number], *map(slice, shape_of(box)))
