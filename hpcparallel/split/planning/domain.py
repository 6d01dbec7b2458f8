"""What all ranks together compute, and each one's share of it."""

from ...layout.intervals import merged
from ..areas import Area, union, with_rows
from ..rules import SUM, Rule
from .cut_dims import CutDims
from .passes import ModelPass
from .receptive_field import receptive_field
from .settings import Settings
from .tiling import Targets


class Domain:
    """The areas that all ranks together compute and read: all of the model, or a `band` of a pass."""

    def __init__(
        self, cuts: CutDims, settings: Settings, band: tuple[ModelPass, Targets] | None = None
    ) -> None:
        self._cuts, self._settings, self.is_band = cuts, settings, band is not None
        self.inputs: dict[str, Area | None] = {}
        if band is None:  # keep unread rows too, so that each tensor has a plain layout
            self.rules = {rule: rule.whole(dim) for rule, dim in cuts.dims.items()}
            self.inputs = {name: self._whole(name) for name in cuts.trace.inputs}
            return
        step, targets = band
        field = receptive_field(cuts, step.rules, targets)
        self.rules = field.areas
        for name in step.inputs:
            area = None
            for needed in field.needs.get(name, {}).values():
                area = union(area, needed)
            is_whole = cuts.stored[name] is None
            self.inputs[name] = (
                self._whole(name) if is_whole else None if area is None else {**self._whole(name), **area}
            )

    def of(self, name: str) -> Area | None:
        """Return the area of a tensor that the ranks hold."""
        if name in self.inputs:
            return self.inputs[name]
        writer = self._cuts.writers[name]
        is_whole = self._cuts.stored[name] is None or self._cuts.dims[writer] == SUM
        return self._whole(name) if is_whole else self.rules.get(writer)

    def share(self, rule: Rule, ranks: range) -> Area | None:
        """Return what some consecutive ranks together compute of a rule."""
        area, dim = self.rules.get(rule), self._cuts.dims[rule]
        if area is None or dim is None:
            return area if rule in self._cuts.shared or self._settings.fastest in ranks else None
        return with_rows(area, dim, merged(self._settings.share(span, ranks) for span in area[dim]))

    def typical_share(self, area: Area | None, dim: int | None) -> Area | None:
        if area is None or dim is None:
            return area
        return with_rows(area, dim, self._settings.typical_share(area[dim]))

    def typical_bytes(self, name: str) -> int:
        """Return the bytes of the largest share of a tensor."""
        return self._cuts.values[name].bytes_of(self.typical_share(self.of(name), self._cuts.stored[name]))

    def _whole(self, name: str) -> Area:
        return self._cuts.values[name].whole(self._cuts.stored[name])


def whole_targets(cuts: CutDims, step: ModelPass) -> Targets:
    return {(rule := cuts.writers[name]): rule.whole(cuts.dims[rule]) for name in step.outputs}


def is_local(cuts: CutDims, step: ModelPass) -> bool:
    """Return whether some rows of what a pass makes need only some rows of what it computes on the way."""
    if any(cuts.dims[rule] in (None, SUM) for rule in step.rules):
        return step.is_shared
    return receptive_field(cuts, step.rules, whole_targets(cuts, step)).is_local
