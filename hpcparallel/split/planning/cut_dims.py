"""Decides which dimension of each operator a mode cuts."""

import math

from ..rules import SUM, Rule, Unknown, dim_of
from .tracing import Trace


class CutDims:
    """The dimension that a mode cuts in each operator and tensor.

    Convolutions and pooling give the mode its meaning. Other operators keep the cut of their inputs.
    """

    def __init__(self, trace: Trace, mode: str | None, ranks: int) -> None:
        self.trace, self.values, self.mode, self._ranks = trace, trace.values, mode, ranks
        self.dims: dict[Rule, int | None] = {}
        self.stored: dict[str, int | None] = {}
        """The dimension along which the ranks hold each tensor."""
        self.replicated: set[str] = set()
        """The inputs that every rank reads whole."""
        self.changes: dict[Rule, int | None] = {}
        """The operators that can't keep a cut, each with the dimension of its input that was cut."""
        self._wanted = self._wanted_dims()
        for rule in trace.rules:
            self.dims[rule] = dim = self._choose(rule)
            for _, name, source in rule.reads(dim):
                if name in trace.inputs and name not in self.stored:
                    self.stored[name] = source
                    self.replicated.update([name] if source is None and dim is not None else [])
            if dim == SUM:  # the addends are summed into the cut that COUT gives
                dim = rule.natural_dim("COUT")
            self.stored.update(dict.fromkeys(rule.node.writes, dim))
        for name in trace.inputs:
            ndim = len(self.values[name].shape)
            self.stored.setdefault(name, dim_of(mode, ndim) if mode and ndim else None)

    def _wanted_dims(self) -> dict[str, int]:
        """Return, for each tensor, the dimension that the next convolution wants cut.

        That is traced back through transposes and the like.
        """
        wanted: dict[str, int] = {}
        for rule in reversed(self.trace.rules):
            dim = rule.natural_dim(self.mode) if self.mode else None
            dim = wanted.get(rule.node.writes[0]) if dim is None else dim
            if dim is not None and not isinstance(rule, Unknown):
                wanted.update({name: source for _, name, source in rule.reads(dim) if source is not None})
        return wanted

    def _choose(self, rule: Rule) -> int | None:
        if self.mode is None:
            return None
        if isinstance(rule, Unknown):
            self.changes[rule] = None
            return None
        if (natural := rule.natural_dim(self.mode)) is not None:
            return natural
        shape = rule.output.shape
        possible = [dim for dim in range(len(shape)) if rule.sources(dim) is not None]
        wanted = self._wanted.get(rule.node.writes[0])
        if carried := {dim: size for dim in possible if (size := self._carried(rule, dim))}:
            return wanted if wanted in carried else max(carried, key=carried.__getitem__)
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
        return max(
            possible, key=lambda dim: (min(shape[dim], max(self._ranks, 2)), dim == wanted), default=None
        )

    def _carried(self, rule: Rule, dim: int) -> int:
        """Return how many elements of the inputs are already cut as they would be for `dim`."""
        return sum(
            math.prod(self.values[name].shape)
            for position, name, source in rule.reads(dim)
            if source is not None and self.stored.get(name) == source and not rule.broadcasts(dim, position)
        )
