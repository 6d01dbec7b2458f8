"""The settings that all ranks of a split model agree on, and the shares that follow from them."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from ...errors import ArgumentError
from ...layout import Blocks, Layout
from ...layout.intervals import Intervals, length, portion
from ...layout.mesh import line_of
from ...layout.shapes import is_list, whole_number

MODES = ("N", "H", "W", "CIN", "COUT", "auto", None)
CHANNEL_MODES = ("CIN", "COUT")

# Larger tiles are no faster, because at this size they recompute only a few per cent.
_TILE_BUDGET = 128 << 20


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

    @property
    def fastest(self) -> int:
        """The rank with the highest rate. It runs what isn't cut, and gets the row if there is only one."""
        return self.rates.index(max(self.rates))

    def layout(self, dim: int | None) -> Layout:
        if dim is None:
            return Layout(line_of([self.fastest]))
        cut = Blocks("x", weights=self.rates if len(set(self.rates)) > 1 else None)
        return Layout(line_of(self.ranks), *[None] * dim, cut)

    def shares(self, rows: Intervals) -> list[Intervals]:
        """Return each rank's part of `rows`."""
        placement = self.layout(0).place((length(rows),))
        runs = [(placement.region_of(rank) or ((),))[0] for rank in self.ranks]
        return [portion(rows, own[0].start, own[-1].stop) if own else () for own in runs]

    def typical_share(self, rows: Intervals) -> Intervals:
        """Return a share of the largest size, placed where it has as many neighbours as a rank can have."""
        total = length(rows)
        size = min(total, math.ceil(total * max(self.rates) / sum(self.rates)))
        first = (total - size) // 2 if len(self.rates) > 2 else 0
        return portion(rows, first, first + size)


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
