"""Decides which dimension of each operator a mode cuts."""

import math
from collections.abc import Sequence
from functools import cached_property

from ..rules import SUM, Rule, Statistic, Unknown, dim_of
from ..rules.shifted import Reshape
from .lowering import spanned
from .settings import CHANNEL_MODES, Settings
from .tracing import Trace

# Every rank may hold all of a statistic of this size, and of what is computed from it.
_SMALL_BYTES = 1 << 20

# The modes whose dimensions a rank may divide as well, to make its tiles smaller.
_CROSSINGS = ("N", "H", "MIDDLE", "W")


class CutDims:
    """The dimension that a mode cuts in each operator and tensor.

    Convolutions and pooling give the mode its meaning. Other operators keep the cut of their inputs. `rules`
    are the trace's, but with those lowered that take statistics across the cut. Rules that are given are
    taken as they are.
    """

    def __init__(
        self, trace: Trace, mode: str | None, settings: Settings, rules: Sequence[Rule] | None = None
    ) -> None:
        self.trace, self.values, self.mode, self._settings = trace, trace.values, mode, settings
        self.dims: dict[Rule, int | None] = {}
        self.stored: dict[str, int | None] = {}
        """The dimension along which the ranks hold each tensor."""
        self.replicated: set[str] = set()
        """The tensors that every rank holds whole: inputs that are read so, and all from `shared` rules."""
        self.shared: set[Rule] = set()
        """The operators on statistics, which every rank runs."""
        self.changes: dict[Rule, int | None] = {}
        """The operators that can't keep a cut, each with the dimension of its input that was cut."""
        self._wanted = self._wanted_dims(rules or trace.rules)
        for rule in rules or trace.rules:
            for part in [rule] if rules else self._lowered(rule):
                self._place(part)
        self.rules = list(self.dims)
        self.writers = {name: rule for rule in self.rules for name in rule.node.writes}
        for name in trace.inputs:
            ndim = len(self.values[name].shape)
            self.stored.setdefault(name, dim_of(mode, ndim) if mode and ndim else None)

    @cached_property
    def crossings(self) -> list[dict[Rule, int]]:
        """The further directions in which work can be divided, each with its dimension in each rule."""
        taken = {rule: {dim} for rule, dim in self.dims.items() if dim is not None}
        found: list[dict[Rule, int]] = []
        for mode in _CROSSINGS:
            dims = CutDims(self.trace, mode, self._settings, self.rules).dims
            found.append(new := {})
            for rule, used in taken.items():
                if (dim := dims[rule]) is not None and dim not in used and rule.cut(dim) is not None:
                    used.add(dim)
                    new[rule] = dim
        return found

    def _wanted_dims(self, rules: Sequence[Rule]) -> dict[str, int]:
        """Return, for each tensor, the dimension that the next convolution wants cut.

        That is traced back through transposes and the like.
        """
        wanted: dict[str, int] = {}
        for rule in reversed(rules):
            dim = rule.natural_dim(self.mode) if self.mode else None
            dim = wanted.get(rule.node.writes[0]) if dim is None else dim
            if dim is not None and not isinstance(rule, Unknown):
                wanted.update({name: source for _, name, source in rule.reads(dim) if source is not None})
        return wanted

    def _lowered(self, rule: Rule) -> list[Rule]:
        if self.mode is None or isinstance(rule, Unknown) or self._is_shared(rule):
            return [rule]
        if not (axes := spanned(rule)) or (dim := self._input_dim(rule, self.mode)) not in axes:
            return [rule]
        parts = self.trace.lowered(rule)
        # It is better to cut anew than for every rank to hold statistics that outweigh its share.
        room = min(rule.input(0).nbytes // len(self._settings.rates), self._settings.memory // 4)
        statistics = (part for part in parts if isinstance(part, Statistic))
        if sum(part.messages * part.total.nbytes for part in statistics) > max(room, _SMALL_BYTES):
            return [rule]
        alike = (part for part in parts if part.domain.shape == rule.input(0).shape)
        self._wanted |= {part.node.writes[0]: dim for part in alike}
        return parts

    def _input_dim(self, rule: Rule, mode: str) -> int:
        """Return the dimension along which a rule's first input is cut, or is best cut if it isn't yet."""
        if (dim := self.stored.get(name := rule.node.inputs[0])) is not None:
            return dim
        return self._wanted.get(name, dim_of(mode, len(rule.input(0).shape)))

    def _is_shared(self, rule: Rule) -> bool:
        read = [name for name in rule.node.reads if not self.values.is_constant(name)]
        if isinstance(rule, Unknown) or not rule.is_repeatable or not read:
            return False
        if not all(name in self.replicated and name not in self.trace.inputs for name in read):
            return False
        if self.mode in CHANNEL_MODES and rule.natural_dim(self.mode) is not None:
            return False  # a rank has only its share of the weights
        room = max(_SMALL_BYTES, sum(self.values[name].nbytes for name in read))
        return not isinstance(rule, Statistic) and all(
            self.values[name].nbytes <= room for name in rule.node.writes
        )

    def _place(self, rule: Rule) -> None:
        if self._is_shared(rule):
            self.shared.add(rule)
        self.dims[rule] = dim = None if rule in self.shared else self._choose(rule)
        for _, name, source in rule.reads(dim):
            if name in self.trace.inputs and name not in self.stored:
                self.stored[name] = source
                self.replicated.update([name] if source is None and dim is not None else [])
        if dim == SUM:  # the addends are summed into the cut that COUT gives
            dim = rule.natural_dim("COUT")
        if rule in self.shared or isinstance(rule, Statistic):
            dim = None
            self.replicated.update(rule.node.writes)
        self.stored.update(dict.fromkeys(rule.node.writes, dim))

    def _choose(self, rule: Rule) -> int | None:
        if self.mode is None:
            return None
        if isinstance(rule, Unknown):
            self.changes[rule] = None
            return None
        if isinstance(rule, Statistic):
            return self._input_dim(rule, self.mode)
        if (natural := rule.natural_dim(self.mode)) is not None:
            return natural
        shape = rule.output.shape
        possible = [dim for dim in range(len(shape)) if rule.cut(dim) is not None]
        wanted = self._wanted.get(rule.node.writes[0])
        if carried := {dim: size for dim in possible if (size := self._carried(rule, dim))}:
            return wanted if wanted in carried else max(carried, key=carried.__getitem__)
        if wanted is None and isinstance(rule, Reshape) and rule.node.inputs[0] not in self.stored:
            source = dim_of(self.mode, len(rule.input(0).shape))  # the mode names a dimension of the input
            wanted = next((dim for dim in possible if rule.cut(dim) == {0: source}), None)
        wanted = dim_of(self.mode, len(shape)) if wanted is None else wanted
        was_cut = [
            dim
            for name in rule.node.reads
            if (dim := self.stored.get(name)) is not None and self.values[name].shape[dim] > 1
        ]
        if wanted in possible and not was_cut:
            return wanted
        self.changes[rule] = was_cut[0] if was_cut else None
        # Take the first dimension that keeps all ranks busy, unless the next convolution wants another.
        ranks = max(len(self._settings.rates), 2)
        return max(possible, key=lambda dim: (min(shape[dim], ranks), dim == wanted), default=None)

    def _carried(self, rule: Rule, dim: int) -> int:
        """Return how many elements of the inputs are already cut as they would be for `dim`."""
        return sum(
            math.prod(self.values[name].shape)
            for position, name, source in rule.reads(dim)
            if source is not None and self.stored.get(name) == source and not rule.broadcasts(dim, position)
        )
