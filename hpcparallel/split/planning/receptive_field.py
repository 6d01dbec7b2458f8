"""Works backwards from some output rows to the rows that they need, and to the work and memory of those."""

from collections.abc import Iterator, Mapping, Sequence

from ..areas import Area, union
from ..rules import Rule, Statistic, Unknown
from .cut_dims import CutDims

# ONNX Runtime's arena has gaps, and its kernels copy tensors into other orders. This factor is measured.
_SLACK = 1.5


class ReceptiveField:
    """The areas that some rules compute and read.

    `step` adds the rules from last to first. `needs` is what the rules so far read from outside, by the
    tensor's name and the dimension in which the ranks' needs differ.
    """

    def __init__(self, cuts: CutDims) -> None:
        self._cuts, self._values = cuts, cuts.values
        self.areas: dict[Rule, Area] = {}
        self.needs: dict[str, dict[int | None, Area]] = {}
        self.work = 0.0
        self.read = self.written = self._peak = 0
        self.is_local = True
        """False once a rule must compute all its rows, because its result is read along another dimension."""

    @property
    def memory(self) -> int:
        """An estimate of the most bytes that a session holds to run all these rules at once."""
        return int(_SLACK * self._peak) + max(self.read, self.written)

    def step(self, rule: Rule, target: Area | None) -> None:
        """Add the next earlier rule.

        `target` is what it must compute, beside what later rules need.
        """
        dim, values = self._cuts.dims[rule], self._values
        area, freed = target, 0
        for name in rule.node.writes:
            for along, needed in self.needs.pop(name, {}).items():
                self.is_local &= dim is not None and (along == dim or rule.extent(dim) == 1)
                area = union(area, needed)
                freed += values[name].bytes_of(needed) if name in values else 0
        if area is None:
            return
        # An operator computes all of a dimension that it can't cut.
        kept = (
            {} if dim is None else {each: rows for each, rows in area.items() if rule.cut(each) is not None}
        )
        self.areas[rule] = area = {**rule.whole(dim), **kept}
        for position, name, along in rule.reads(dim):
            if not values.is_constant(name) and (wanted := rule.needed(position, area)) is not None:
                self._need(name, along, wanted)
        self.read -= freed
        if not isinstance(rule, Unknown):
            self.work += rule.work * rule.fraction(area)
            self.written += 0 if target is None else _made(rule, target)
            self._peak = max(self._peak, self.read + _made(rule, area) + int(rule.scratch_for(area)))

    def inputs(self) -> Iterator[tuple[str, int | None, Area]]:
        for name, by_dim in self.needs.items():
            yield from ((name, dim, area) for dim, area in by_dim.items())

    def _need(self, name: str, dim: int | None, area: Area) -> None:
        by_dim = self.needs.setdefault(name, {})
        before = by_dim.get(dim)
        by_dim[dim] = after = union(before, area) or {}
        if value := self._values.get(name):
            self.read += value.bytes_of(after) - value.bytes_of(before)


def receptive_field(cuts: CutDims, rules: Sequence[Rule], targets: Mapping[Rule, Area]) -> ReceptiveField:
    result = ReceptiveField(cuts)
    for rule in reversed(rules):
        result.step(rule, targets.get(rule))
    return result


def _made(rule: Rule, area: Area) -> int:
    if isinstance(rule, Statistic):
        return 0
    return round(sum(rule.values[name].nbytes for name in rule.node.writes) * rule.part_made(area))
