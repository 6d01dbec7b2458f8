"""What a rank's share of a piece costs in time and memory, and into how many tiles it must be divided.

Times are counted in the multiply-adds that a core could do meanwhile, about 50 in a nanosecond.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...layout.intervals import Intervals, length, portion
from ..areas import Area
from ..rules import Rule
from .cut_dims import CutDims
from .receptive_field import ReceptiveField
from .settings import Settings


class BytePrices(NamedTuple):
    """The times to store a byte, and to read it."""

    written: float
    read: float


IN_MEMORY, ON_DISK = BytePrices(60, 30), BytePrices(100, 50)
PIECE_TIME, TILE_TIME, BYTE_RECEIVED = 2e7, 2e6, 50

# A tile that fits in a processor's cache is the quickest, unless its overlap is more than a small part of it.
_CACHE_BYTES, _OVERLAPS_IN_A_TILE = 32 << 20, 32

# A row is not divided below this size, nor if its overlap would leave more than this part of its memory.
_SMALLEST_ROW = 32 << 10
_WORTH_DIVIDING = 0.85


class CostEstimate:
    """The costs of a rank's share in tiles.

    A tile is some rows of a column of the share. That column is all of the share, unless one row would take
    too much memory. A tile's costs are interpolated between those of the column and of one of its rows.
    """

    def __init__(self, cuts: CutDims, settings: Settings) -> None:
        self._cuts, self._settings = cuts, settings
        self.share = self._column = ReceptiveField(cuts)
        self._row = ReceptiveField(cuts)
        self._steps: list[tuple[Rule, Area | None]] = []
        self._indivisible = 0
        self.rows = 0
        self.columns: tuple[int, ...] = ()
        """The number of columns along each of the cut's crossings, or none if there is only one."""

    def step(self, rule: Rule, target: Area | None) -> None:
        """Add the next earlier rule, as in `ReceptiveField`."""
        self._steps.append((rule, target))
        if target is not None:
            dim = self._cuts.dims[rule]
            self.rows = max(self.rows, 1 if dim is None else length(target[dim]))
        self.share.step(rule, target)
        if self.columns:
            self._column.step(rule, target := self._narrowed(rule, target, self.columns))
        self._row.step(rule, self._middle_row(rule, target))

    def divide(self) -> None:
        """Make the columns narrower, until a row fits in memory. Call this before asking for costs."""
        while self._row.memory > max(self._settings.memory // 4, _SMALLEST_ROW, self._indivisible):
            for columns in self._finer():
                narrow = [(rule, self._narrowed(rule, target, columns)) for rule, target in self._steps]
                row = self._field([(rule, self._middle_row(rule, target)) for rule, target in narrow])
                if row.memory < _WORTH_DIVIDING * self._row.memory:
                    self.columns, self._row, self._column = columns, row, self._field(narrow)
                    break
            else:
                self._indivisible = int(self._row.memory / _WORTH_DIVIDING)

    @property
    def layers(self) -> int:
        """The number of tiles in a column."""
        settings, fixed = self._settings, self._row.memory
        if settings.tile:
            return math.ceil(self.rows / settings.tile)
        room = min(settings.tile_budget - fixed, max(_CACHE_BYTES, _OVERLAPS_IN_A_TILE * fixed))
        # A tile much smaller than its overlap would save little memory, and cost much time.
        room = max(room, min(fixed, settings.memory // 4), 1)
        return min(self.rows, max(1, math.ceil((self._column.memory - fixed) / room)))

    @property
    def tiles(self) -> int:
        return self.layers * math.prod(self.columns)

    @property
    def work(self) -> float:
        return self.tiles * self._of_a_tile(self._row.work, self._column.work)

    @property
    def time(self) -> float:
        read = self._of_a_tile(self._row.read, self._column.read)
        written = self._of_a_tile(self._row.written, self._column.written)
        return self.work + self.tiles * (TILE_TIME + IN_MEMORY.written * written + IN_MEMORY.read * read)

    @property
    def memory(self) -> int:
        return int(self._of_a_tile(self._row.memory, self._column.memory))

    def _of_a_tile(self, row: float, column: float) -> float:
        if self.rows <= 1:
            return column
        return row + (column - row) * (self.rows / self.layers - 1) / (self.rows - 1)

    def _finer(self) -> list[tuple[int, ...]]:
        """Return the ways to halve the columns: along the batch, which has no overlap, then the widest."""
        crossings = self._cuts.crossings
        columns, widths = self.columns or (1,) * len(crossings), []
        for dims, count in zip(crossings, columns, strict=True):
            rows = (rule.rows_in(area, dims[rule]) for rule, area in self._steps if area and rule in dims)
            widths.append(math.ceil(max(map(length, rows), default=1) / count))
        order = sorted(range(len(widths)), key=lambda at: (at > 0, -widths[at]))
        return [doubled(columns, at) for at in order if widths[at] > 1]

    def _field(self, steps: Sequence[tuple[Rule, Area | None]]) -> ReceptiveField:
        field = ReceptiveField(self._cuts)
        for step in steps:
            field.step(*step)
        return field

    def _narrowed(self, rule: Rule, target: Area | None, columns: Sequence[int]) -> Area | None:
        for dims, count in zip(self._cuts.crossings, columns, strict=True):
            if target is not None and count > 1 and rule in dims:
                rows = rule.rows_in(target, dims[rule])
                target = {**target, dims[rule]: _middle(rows, math.ceil(length(rows) / count))}
        return target

    def _middle_row(self, rule: Rule, target: Area | None) -> Area | None:
        dim = self._cuts.dims[rule]
        return target if target is None or dim is None else {**target, dim: _middle(target[dim], 1)}


def doubled(counts: Sequence[int], at: int) -> tuple[int, ...]:
    return (*counts[:at], 2 * counts[at], *counts[at + 1 :])


def _middle(rows: Intervals, size: int) -> Intervals:
    first = (length(rows) - size + 1) // 2
    return portion(rows, first, first + size)
