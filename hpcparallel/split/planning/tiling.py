"""Divides the results of some operators into a grid: a rank's share into tiles, or a file into bands."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ...layout.intervals import Intervals, length, portion
from ..areas import Area, with_rows
from ..rules import Rule
from .cut_dims import CutDims

Targets: TypeAlias = dict[Rule, Area]
"""The area to compute of each rule that has one."""


class Tiling:
    """A grid over `targets`, which `rules` compute.

    It has about `counts` cells along the cut and along each of its crossings. Along the cut, a cell has at
    most `most` rows. Where the targets are `shares` with some overlap, the grid is laid over the shares, so
    that a cell has the same rows of each. If several `ranks` share a cell, its rows divide evenly among them.
    """

    def __init__(
        self,
        cuts: CutDims,
        rules: Sequence[Rule],
        targets: Targets,
        counts: Sequence[int],
        shares: Targets | None = None,
        most: int | None = None,
        ranks: int = 1,
    ) -> None:
        self._targets = targets
        cut = {rule: dim for rule in rules if (dim := cuts.dims[rule]) is not None}
        self._rulers = [
            _Ruler(cut, rules, targets, counts[0], shares if counts[0] > 1 else None, most, ranks)
        ]
        if counts[1:]:
            crossed = zip(cuts.crossings, counts[1:], strict=True)
            self._rulers += [_Ruler(dims, rules, targets, count) for dims, count in crossed if count > 1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(ruler.steps) for ruler in self._rulers)

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self._targets else 0

    @property
    def middle(self) -> Targets:
        """A typical cell. A target with too few rows to be in the middle one gives its nearest instead."""
        targets = self._targets
        for ruler in self._rulers:
            targets = {rule: ruler.middle(rule, area) for rule, area in targets.items()}
        return targets

    def __iter__(self) -> Iterator[Targets]:
        return filter(None, map(self._cell, itertools.product(*(ruler.steps for ruler in self._rulers))))

    def _cell(self, steps: Sequence[int]) -> Targets:
        targets = self._targets
        for ruler, step in zip(self._rulers, steps, strict=True):
            cut = ((rule, ruler.cut(rule, area, step)) for rule, area in targets.items())
            targets = {rule: area for rule, area in cut if area is not None}
        return targets


class _Stretch(NamedTuple):
    """A target's `rows` along `dim`. The ruler spans `measured` of them, after the first `skipped`."""

    dim: int
    rows: Intervals
    skipped: int
    measured: int


class _Ruler:
    """The `steps` of a grid in one direction. Each takes the same fraction of every target."""

    def __init__(
        self,
        dims: Mapping[Rule, int],
        rules: Sequence[Rule],
        targets: Targets,
        count: int,
        shares: Targets | None = None,
        most: int | None = None,
        ranks: int = 1,
    ) -> None:
        self._stretches: dict[Rule, _Stretch] = {}
        for rule in filter(dims.__contains__, targets):
            dim = dims[rule]
            rows = rule.rows_in(targets[rule], dim)
            own = shares[rule][dim] if shares and rule in shares else rows
            skipped = sum(max(min(stop, own[0][0]) - start, 0) for start, stop in rows)
            self._stretches[rule] = _Stretch(dim, rows, skipped, length(own))
        stretches = self._stretches.values()
        self._rows = max((stretch.measured for stretch in stretches), default=1)
        size, period = most or math.ceil(self._rows / max(count, 1)), _period(dims, rules, targets)
        period *= ranks if period * ranks <= size else 1
        if period <= size < self._rows:
            size = (size if most or size < 4 * period else size + period - 1) // period * period
        self._size = size
        first = min((-each.skipped * self._rows // (each.measured * size) for each in stretches), default=0)
        last = max(
            (
                -((each.skipped - length(each.rows)) * self._rows // (each.measured * size))
                for each in stretches
            ),
            default=1,
        )
        self.steps = range(first, last)

    def middle(self, rule: Rule, area: Area) -> Area:
        if rule not in self._stretches:
            return area
        at = (len(self.steps) - 1) // 2
        steps = itertools.chain(self.steps[at:], reversed(self.steps[:at]))
        return next(filter(None, (self.cut(rule, area, step) for step in steps)))

    def cut(self, rule: Rule, area: Area, step: int) -> Area | None:
        if rule not in self._stretches:
            return None if step else area
        dim, rows, skipped, measured = self._stretches[rule]
        first, last = (skipped + edge * self._size * measured // self._rows for edge in (step, step + 1))
        return with_rows(area, dim, portion(rows, first, last))


def _period(dims: Mapping[Rule, int], rules: Sequence[Rule], targets: Targets) -> int:
    """Return the period of the rules' strides.

    Tiles that lie a multiple of it apart have equal graphs, and so can share a session.
    """
    extents = {rule: rule.extent(dims[rule]) for rule in rules if rule in dims}
    finest = max((extents.get(rule, 1) for rule in targets), default=1)
    coarsest = min((extent for extent in extents.values() if extent > 1), default=finest)
    return 1 << max(round(math.log2(finest / coarsest)), 0)
