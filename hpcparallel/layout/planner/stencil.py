"""The move that brings each rank what a stencil reads beyond its own shard, which stays where it is."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self, TypeAlias

from ..boxes import intersection
from ..intervals import Interval, Intervals, length, merged
from ..placement import Box, Placement
from ..runs import Region, interval
from ..shapes import c_strides
from .index_maps import IndexMap
from .move import Move
from .transfer import LocalIndexer, Product, Span, Transfer, transfer_of


class Subscript(NamedTuple):
    """The index that is read along one dimension of a source, as a function of the target's index.

    Each piece is (start, stop, offset): where the target's index along `dim` is in [start, stop), the
    source's is that plus the offset. A constant has no `dim`, and one piece as if that index were 0.
    """

    dim: int | None
    pieces: tuple[tuple[int, int, int], ...]

    def shifted(self, by: int) -> Self:
        return self._replace(pieces=tuple((start, stop, offset + by) for start, stop, offset in self.pieces))

    def rolled(self, by: int, extent: int) -> Self:
        """Return the subscript before a roll of a dimension of `extent`, where `by` is from 0 to that."""
        pieces: list[tuple[int, int, int]] = []
        for start, stop, offset in self.pieces:
            wrapped = start, min(stop, by - offset), offset - by + extent
            for low, high, shift in (wrapped, (max(start, by - offset), stop, offset - by)):
                if low < high:  # Joined pieces make a roll and its inverse equal to no roll.
                    pieces.append(
                        (pieces.pop()[0] if pieces and pieces[-1][2] == shift else low, high, shift)
                    )
        return self._replace(pieces=tuple(pieces))

    def image(self, box: Box) -> list[Interval]:
        """Return the source's indices that are read for a box of the target."""
        low, high = (0, 1) if self.dim is None else box[self.dim]
        ends = ((max(start, low) + offset, min(stop, high) + offset) for start, stop, offset in self.pieces)
        return [(start, stop) for start, stop in ends if start < stop]

    def preimage(self, low: int, high: int) -> list[Interval]:
        """Return the target's indices for which the source's is in [low, high)."""
        ends = ((max(start, low - offset), min(stop, high - offset)) for start, stop, offset in self.pieces)
        return [(start, stop) for start, stop in ends if start < stop]


Access: TypeAlias = tuple[Subscript, ...]
"""One read of a source, with a subscript for each of its dimensions."""


def constant(index: int) -> Subscript:
    return Subscript(None, ((0, 1, index),))


def reads_within(access: Access, box: Box, part: Box) -> bool:
    """Return whether, for a box of the target, an access reads anything in a part of the source."""
    return all(_clipped(each.image(box), *ends) for each, ends in zip(access, part, strict=True))


def bounds_of(region: Region) -> Box:
    """Return the box of a contiguous region."""
    return tuple((runs[0].start, runs[-1].stop) if runs else (0, 0) for runs in region)


class StencilMap(IndexMap):
    """The map in which each index in a window of the target reads the source at several places.

    Both ends must be contiguous. What one shard takes from another is packed in row-major order, so a
    target's stride is one element in every dimension.
    """

    def __init__(self, window: Box, accesses: Sequence[Access]) -> None:
        self.window, self.accesses = window, accesses

    def needed(self, source: Region, target: Region) -> list[Intervals]:
        """Return intervals for each dimension, whose product has all that `target` reads of `source`."""
        found: list[list[Interval]] = [[] for _ in source]
        if box := intersection(bounds_of(target), self.window):
            held = bounds_of(source)
            for access in self.accesses:
                parts = [_clipped(each.image(box), *ends) for each, ends in zip(access, held, strict=True)]
                if all(parts):
                    found = [known + new for known, new in zip(found, parts, strict=True)]
        return [merged(each) for each in found]

    def match(self, source: Region, target: Region) -> Product:
        needed = self.needed(source, target)
        return tuple(
            tuple(
                Span(1, stop - start, LocalIndexer(start - origin, 0, 1), LocalIndexer(at * step, 0, step))
                for (start, stop), at in _end_to_end(parts)
            )
            for parts, (origin, _), step in zip(needed, bounds_of(source), _packing(needed), strict=True)
        )

    def sources_of(self, target: Region) -> Region:
        box = intersection(bounds_of(target), self.window)
        return _region(
            [part for each in subscripts for part in each.image(box)] if box else []
            for subscripts in zip(*self.accesses, strict=True)
        )

    def targets_of(self, source: Region) -> Region:
        found: list[list[Interval]] = [[] for _ in self.window]
        for access in self.accesses:
            ends = zip(access, bounds_of(source), strict=True)
            parts = [(each.dim, each.preimage(*held)) for each, held in ends]
            if all(part for _, part in parts):
                for dim, whole in enumerate(self.window):
                    found[dim] += dict(parts).get(dim, [whole])
        return _region(found)


class Holding(NamedTuple):
    """A box of a source, and where its elements lie in a buffer."""

    box: Box
    offset: int
    strides: tuple[int, ...]


class StencilMove(Move):
    """A move into one flat buffer on each rank, where what it gets from its peers lies end to end."""

    index_map: StencilMap

    def __init__(self, source: Placement, target: Placement, window: Box, reads: Sequence[Access]) -> None:
        super().__init__(source, target, StencilMap(window, reads))

    def keeps(self, rank: int) -> Transfer:
        return Transfer(rank, 0)

    def receives(self, rank: int) -> Iterator[Transfer]:
        offset = 0
        for got in super().receives(rank):
            ((first, *others),) = got.products
            moved = (s._replace(target=s.target._replace(start=s.target.start + offset)) for s in first)
            yield transfer_of(got.peer, (tuple(moved), *others))
            offset += got.size

    def ghosts(self, rank: int, itemsize: int) -> tuple[list[Holding], int]:
        """Return the boxes in the buffer of `rank`, with offsets and strides in bytes, and its length."""
        holdings, size = [], 0
        for got in super().receives(rank):
            held, wanted = self.source.region_of(got.peer), self.target.region_of(rank)
            needed = self.index_map.needed(held or (), wanted or ())
            steps = _packing(needed)
            for parts in itertools.product(*map(_end_to_end, needed)):
                box, places = zip(*parts, strict=True)
                offset = size + sum(map(math.prod, zip(places, steps, strict=True)))
                holdings.append(Holding(box, offset * itemsize, tuple(n * itemsize for n in steps)))
            size += got.size
        return holdings, size


def _clipped(parts: list[Interval], low: int, high: int) -> list[Interval]:
    return [(max(start, low), min(stop, high)) for start, stop in parts if max(start, low) < min(stop, high)]


def _region(dims: Iterable[list[Interval]]) -> Region:
    return tuple(tuple(run for part in merged(parts) for run in interval(*part)) for parts in dims)


def _end_to_end(parts: Intervals) -> Iterator[tuple[Interval, int]]:
    return zip(parts, itertools.accumulate((stop - start for start, stop in parts), initial=0), strict=False)


def _packing(needed: list[Intervals]) -> tuple[int, ...]:
    return c_strides(tuple(map(length, needed)))
