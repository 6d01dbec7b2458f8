"""The settings that all ranks of a split model agree on, and the shares that follow from them."""

import bisect
import functools
import itertools
import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import ArgumentError
from ...layout import Blocks, Layout
from ...layout.intervals import Interval, Intervals, length, portion
from ...layout.mesh import line_of
from ...layout.runs import size_of
from ...layout.shapes import is_list, whole_number

MODES = ("N", "H", "W", "CIN", "COUT", "auto", None)
CHANNEL_MODES = ("CIN", "COUT")

# Larger tiles are no faster, because at this size they recompute only a few per cent.
_TILE_BUDGET = 192 << 20


@dataclass(frozen=True)
class Settings:
    mode: str | None
    rates: tuple[float, ...]
    tile: int | None
    max_chain: int | None
    memory: int

    @property
    def ranks(self) -> range:
        return range(len(self.rates))

    @property
    def tile_budget(self) -> int:
        return min(_TILE_BUDGET, self.memory // 4)

    @functools.cached_property
    def fastest(self) -> int:
        """The rank with the highest rate. It runs what isn't cut, and gets the row if there is only one."""
        return self.rates.index(max(self.rates))

    @property
    def samples(self) -> set[int]:
        """Two typical ranks: the one with the largest share, and one with two neighbours."""
        return {self.fastest, min(1, len(self.rates) - 1)}

    def layout(self, dim: int | None) -> Layout:
        if dim is None:
            return Layout(line_of([self.fastest]))
        return Layout(line_of(self.ranks), *[None] * dim, self._blocks)

    def share(self, span: Interval, ranks: range) -> Interval:
        """Return the part of `span` that some consecutive ranks together have."""
        start, stop = span
        return start + self._border(stop - start, ranks.start), start + self._border(stop - start, ranks.stop)

    def owners(self, span: Interval, part: Interval) -> range:
        """Return the ranks from the first to the last whose shares of `span` lie in `part` of it."""
        first, last = (
            bisect.bisect_right(
                self.ranks, row - span[0], key=functools.partial(self._border, span[1] - span[0])
            )
            for row in (part[0], part[1] - 1)
        )
        return range(first - 1, last)

    def largest_share(self, rows: int) -> int:
        return min(rows, math.ceil(rows * self.rates[self.fastest] / self._total_rate))

    def slowest(self, rows: int) -> float:
        """Return the longest time that a rank takes for its share, if a rank of rate 1 takes 1 for a row."""
        if not self._blocks.weights:
            return self.largest_share(rows) / self.rates[0]
        return float((np.diff(_borders(self._blocks, rows)) / self._blocks.weights).max())

    def typical_share(self, rows: Intervals) -> Intervals:
        """Return a share of the largest size, placed where it has as many neighbours as a rank can have."""
        size = self.largest_share(total := length(rows))
        first = (total - size) // 2 if len(self.rates) > 2 else 0
        return portion(rows, first, first + size)

    @functools.cached_property
    def _blocks(self) -> Blocks:
        return Blocks("x", weights=self.rates if len(set(self.rates)) > 1 else None)

    @functools.cached_property
    def _total_rate(self) -> float:
        return sum(self.rates)

    def _border(self, rows: int, rank: int) -> int:
        """Return the row at which a rank's share starts."""
        if self._blocks.weights:
            return _borders(self._blocks, rows)[rank]
        small, larger = divmod(rows, len(self.rates))
        return rank * small + min(rank, larger)


@functools.lru_cache(maxsize=256)
def _borders(blocks: Blocks, rows: int) -> list[int]:
    pieces = blocks.apply((rows,), 0, (len(blocks.weights or ()),))
    return list(itertools.accumulate(map(size_of, map(pieces.runs, range(pieces.count))), initial=0))


def checked_mode(mode: Any) -> str | None:
    if not (mode is None or (isinstance(mode, str) and mode in MODES)):
        raise ArgumentError(f"mode is one of {', '.join(map(repr, MODES))}, not {mode!r}.")
    return mode


def checked_rates(rates: Any, ranks: int) -> tuple[float, ...]:
    if rates is None:
        return (1,) * ranks
    listed: list[Any] = list(rates) if is_list(rates) else [None]
    if not all(
        isinstance(r, numbers.Real) and not isinstance(r, bool) and 0 < float(r) < math.inf for r in listed
    ):
        raise ArgumentError(f"rates is a list of positive numbers, such as [1, 3], not {rates!r}.")
    if len(listed) != ranks:
        raise ArgumentError(
            f"rates={listed} has {len(listed)} entries, but the group has {ranks} ranks.\n"
            "Give one rate for each rank, or leave rates out for equal shares."
        )
    return tuple(int(rate) if int(rate) == rate else float(rate) for rate in listed)


def checked_count(count: Any, name: str) -> int | None:
    try:
        return None if count is None else whole_number(count, name, 1)
    except ValueError as error:
        raise ArgumentError(f"{error}\nLeave it out to have it picked for you.") from None
