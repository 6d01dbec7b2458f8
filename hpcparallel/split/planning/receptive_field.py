"""Works backwards from some output rows to the rows that they need, and to what those cost."""

import math
from collections.abc import Iterator, Sequence

from ...layout.intervals import Intervals, length, merged, portion
from ..rules import SUM, Rule, Unknown
from .cut_dims import CutDims
from .settings import Settings


class ReceptiveField:
    """The rows that some rules compute and read.

    `step` adds the rules from last to first. `needs` is what the rules so far read from outside.
    """

    def __init__(self, cuts: CutDims) -> None:
        self._cuts, self._values = cuts, cuts.values
        self.spans: dict[Rule, Intervals] = {}
        self.needs: dict[str, dict[int | None, Intervals]] = {}
        self.work = 0.0
        self.read = self.written = self._peak = 0
        self.is_local = True
        """False once a rule must compute all its rows, because its result is read along another dimension."""

    @property
    def memory(self) -> int:
        """An estimate of the most bytes that a session holds to run all these rules at once."""
        return self._peak + max(self.read, self.written)

    def step(self, rule: Rule, target: Intervals = ()) -> None:
        """Add the next earlier rule.

        `target` has the rows that it must compute, beside those that later rules need.
        """
        dim, values = self._cuts.dims[rule], self._values
        extent, rows, freed = rule.extent(dim), list(target), 0
        for name in rule.node.writes:
            for along, spans in self.needs.pop(name, {}).items():
                self.is_local &= along == dim is not None
                rows += spans if along == dim else [(0, extent)]
                freed += values[name].bytes_of(along, spans) if name in values else 0
        self.spans[rule] = computed = merged(rows)
        for span in computed:
            for name, along, spans in rule.needs(dim, span, constant=False):
                self._need(name, along, spans)
        self.read -= freed
        if computed and not isinstance(rule, Unknown):
            part = length(computed) / extent
            size = sum(values[name].nbytes for name in rule.node.writes)
            self.work += rule.work * part
            self.written += (size if dim == SUM else size * length(target) // extent) if target else 0
            held = size + rule.scratch if dim == SUM else int((size + rule.scratch) * part)
            self._peak = max(self._peak, self.read + held)

    def inputs(self) -> Iterator[tuple[str, int | None, Intervals]]:
        for name, by_dim in self.needs.items():
            yield from ((name, dim, spans) for dim, spans in by_dim.items() if spans)

    def _need(self, name: str, dim: int | None, spans: Intervals) -> None:
        by_dim = self.needs.setdefault(name, {})
        before = by_dim.get(dim, ())
        by_dim[dim] = merged(before + spans)
        if value := self._values.get(name):
            self.read += value.bytes_of(dim, by_dim[dim]) - value.bytes_of(dim, before)


def receptive_field(cuts: CutDims, rules: Sequence[Rule], targets: dict[Rule, Intervals]) -> ReceptiveField:
    result = ReceptiveField(cuts)
    for rule in reversed(rules):
        result.step(rule, targets.get(rule, ()))
    return result


class CostEstimate:
    """The costs of a rank's share in any number of tiles.

    They are interpolated between the costs of the whole share and of one row.
    """

    def __init__(self, cuts: CutDims, settings: Settings) -> None:
        self.share, self._row, self._settings = ReceptiveField(cuts), ReceptiveField(cuts), settings
        self.rows = 0

    def step(self, rule: Rule, target: Intervals) -> None:
        self.rows = max(self.rows, length(target))
        self.share.step(rule, target)
        self._row.step(rule, portion(target, length(target) // 2, length(target) // 2 + 1))

    @property
    def tiles(self) -> int:
        settings, fixed = self._settings, self._row.memory
        if settings.tile:
            return math.ceil(self.rows / settings.tile)
        # A tile much smaller than its overlap would save little memory, and cost much time.
        room = max(settings.tile_budget - fixed, min(fixed, settings.memory // 4), 1)
        return min(self.rows, max(1, math.ceil((self.share.memory - fixed) / room)))

    @property
    def work(self) -> float:
        return self.tiles * self._of_a_tile(self._row.work, self.share.work)

    @property
    def read(self) -> float:
        return self.tiles * self._of_a_tile(self._row.read, self.share.read)

    @property
    def written(self) -> float:
        return self.tiles * self._of_a_tile(self._row.written, self.share.written)

    @property
    def memory(self) -> int:
        return int(self._of_a_tile(self._row.memory, self.share.memory))

    def _of_a_tile(self, row: float, share: float) -> float:
        if self.rows <= 1:
            return share
        return row + (share - row) * (self.rows / self.tiles - 1) / (self.rows - 1)
