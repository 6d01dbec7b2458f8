"""Placements that are worked out only for the ranks that are asked about, however many there are."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...layout import Shape
from ...layout.boxes import contains, intersection, shape_of, with_interval
from ...layout.intervals import without
from ...layout.mesh import line_of
from ...layout.placement import Box, Cell, OneCellEach, Placement
from ...layout.planner.stencil import bounds_of
from ...layout.runs import Region, interval
from ..areas import Area, with_rows
from ..value_info import ValueInfo
from .settings import Settings


class Shares(OneCellEach):
    """A `box` of a tensor, shared out along `dim`. Only what lies within `clip` counts."""

    def __init__(self, shape: Shape, box: Box, dim: int, settings: Settings, clip: Box | None = None) -> None:
        super().__init__(shape, line_of(settings.ranks))
        self.box, self.dim, self._settings, self.clip = box, dim, settings, clip or box

    def clipped(self, clip: Box) -> "Shares":
        return Shares(self.shape, self.box, self.dim, self._settings, clip)

    def box_of(self, rank: int) -> Box | None:
        share = self._settings.share(self.box[self.dim], range(rank, rank + 1))
        return intersection(with_interval(self.box, self.dim, share), self.clip)

    def cell(self, rank: int) -> Cell | None:
        return (rank,) if self.box_of(rank) else None

    def region(self, cell: Cell) -> Region:
        return tuple(interval(*span) for span in self.box_of(cell[0]) or ())

    def cells_touching(self, region: Region) -> Iterable[Cell]:
        if not all(region) or not (shared := intersection(bounds_of(region), self.clip)):
            return []
        ranks = self._settings.owners(self.box[self.dim], shared[self.dim])
        return filter(None, map(self.cell, ranks))

    def largest(self) -> int:
        shape, (start, stop) = shape_of(self.clip), self.box[self.dim]
        rows = min(shape[self.dim], self._settings.largest_share(stop - start))
        return math.prod(shape) // shape[self.dim] * rows


class Lacking(OneCellEach):
    """What each rank reads of a tensor, less the rows along `dim` that it holds in `sources`.

    `needs` gives what a range of ranks reads. That covers what each of them reads, so a search by halves
    finds the ranks that read a region.
    """

    def __init__(
        self,
        value: ValueInfo,
        dim: int | None,
        sources: Sequence[Placement],
        ranks: range,
        needs: Callable[[range], Area | None],
    ) -> None:
        super().__init__(value.shape, line_of(ranks))
        self._value, self._dim, self._sources, self._ranks, self._needs = value, dim, sources, ranks, needs
        self.area = functools.cache(self._area)

    def cell(self, rank: int) -> Cell | None:
        return None if self.area(rank) is None else (rank,)

    def region(self, cell: Cell) -> Region:
        area = self.area(cell[0]) or {}
        rows = (area.get(dim, ((0, extent),)) for dim, extent in enumerate(self.shape))
        return tuple(tuple(run for span in spans for run in interval(*span)) for spans in rows)

    def cells_touching(self, region: Region) -> Iterable[Cell]:
        return list(self._touching(bounds_of(region), self._ranks)) if all(region) else []

    def largest(self) -> int:
        return 0  # This only tunes the transport, which the sources' shards then decide.

    def _touching(self, box: Box, ranks: range) -> Iterator[Cell]:
        area = self.area(ranks[0]) if len(ranks) == 1 else self._needs(ranks)
        if area is None:
            return
        if all(any(a < box[dim][1] and box[dim][0] < b for a, b in rows) for dim, rows in area.items()):
            if len(ranks) == 1:
                yield (ranks[0],)
                return
            yield from self._touching(box, ranks[: len(ranks) // 2])
            yield from self._touching(box, ranks[len(ranks) // 2 :])

    def _area(self, rank: int) -> Area | None:
        area, dim = self._needs(range(rank, rank + 1)), self._dim
        for source in self._sources:
            if area is None or (held := source.box_of(rank)) is None:
                continue
            hull = self._value.box({each: (rows[0][0], rows[-1][1]) for each, rows in area.items()})
            if contains(held, hull):
                return None
            if dim in area and dim is not None and contains(with_interval(held, dim, hull[dim]), hull):
                area = with_rows(area, dim, without(area[dim], held[dim]))
        return area
