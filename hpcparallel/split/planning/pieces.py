"""Decides where each piece ends, which is where halos are exchanged.

A longer piece recomputes more overlap. A shorter one stores a tensor, and sends its halos. This finds the
quickest sequence of pieces that fits in memory.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..rules import SUM, Rule, Unknown
from .costs import BYTE_RECEIVED, PIECE_TIME, CostEstimate
from .cut_dims import CutDims
from .domain import Domain
from .passes import ModelPass
from .settings import CHANNEL_MODES, Settings

_MAX_PIECE_LENGTH = 200  # in operators; this keeps the search linear in the model's size

# A user who sets `tile` wants little memory, so only plans near the smallest are then considered.
_NEAR_FACTOR, _NEAR_BYTES = 1.25, 32 << 20

# A plan that is smaller by this factor is preferred, if the estimates can hardly tell that it is slower.
_SMALLER, _AS_QUICK = 0.9, 1.01


class Piece(NamedTuple):
    rules: tuple[Rule, ...]
    reads: list[tuple[str, int | None]]
    """The tensors that it reads from outside, each with the dimension in which the ranks' needs differ."""
    exports: dict[Rule, list[str]]
    """The tensors that later pieces or the caller read."""
    releases: list[str]
    """The tensors that nothing reads after this piece."""

    def __str__(self) -> str:
        return " to ".join(dict.fromkeys(str(rule.node) for rule in (self.rules[0], self.rules[-1])))


class _Candidate(NamedTuple):
    start: int
    time: float
    memory: int


class PieceSearch:
    """A search for the best `pieces` of a pass. A rank holds `resident` bytes when that starts."""

    def __init__(
        self, cuts: CutDims, settings: Settings, step: ModelPass, domain: Domain, resident: int
    ) -> None:
        self._cuts, self._settings, self._domain, self._rules = cuts, settings, domain, step.rules
        rules, count = self._rules, len(self._rules)
        self._shares = [domain.typical_share(domain.rules.get(rule), cuts.dims[rule]) for rule in rules]
        self._writers = {name: at for at, rule in enumerate(rules) for name in rule.node.writes}
        self._last_reads = {name: at for at, rule in enumerate(rules) for name in rule.node.reads}
        self._last_reads.update(dict.fromkeys({*step.outputs, *step.inputs}.difference(step.releases), count))
        self._barriers = [self._barrier(rule) for rule in rules]
        self._held = self._bytes_held(resident)
        ends = [at for at in range(1, count) if self._may_start(at)] + [count] * bool(count)
        self._starts = {0, *ends}
        self._options = {end: list(self._pieces_up_to(end)) for end in ends}
        least, _ = self._best(lambda before, option: max(before, option.memory))
        limit = min(settings.memory, least * _NEAR_FACTOR + _NEAR_BYTES) if settings.tile else settings.memory
        self.time, chosen = self._quickest(max(limit, least))
        affordable = _AS_QUICK * self.time
        while chosen and (limit := int(_SMALLER * max(option.memory for option, _ in chosen))) > least:
            if (smaller := self._quickest(limit))[0] > affordable:
                break
            self.time, chosen = smaller
        self.pieces = [self._piece(option.start, end) for option, end in chosen]

    def _barrier(self, rule: Rule) -> int:
        """Return the position of the last earlier rule that can't be in the same piece, or -1."""
        cuts, dim, barrier = self._cuts, self._cuts.dims[rule], -1
        for _, name, source in rule.reads(dim):
            if (at := self._writers.get(name)) is None:
                continue
            writer = self._rules[at]
            joins = cuts.dims[writer] == source and (source is not None or dim is None)
            if joins and source is not None and cuts.mode in CHANNEL_MODES:
                # Recomputing another rank's channels would take its weights.
                is_aligned = dim == SUM or not rule.is_convolution
                joins = is_aligned and writer.extent(source) == rule.extent(dim)
            barrier = barrier if joins else max(barrier, at)
        return barrier

    def _may_start(self, at: int) -> bool:
        rule, before = self._rules[at], self._rules[at - 1]
        if isinstance(rule, Unknown):
            return not isinstance(before, Unknown)
        return self._barriers[at] >= 0 or (rule.has_neighbours and self._cuts.mode is not None)

    def _bytes_held(self, resident: int) -> list[int]:
        """Return, for each rule, the bytes that a rank stores if a piece starts there."""
        changes = [0] * (len(self._rules) + 2)
        for name, at in self._writers.items():
            if name in self._cuts.values and name in self._last_reads:
                changes[at + 1] += (nbytes := self._domain.typical_bytes(name))
                changes[self._last_reads[name] + 1] -= nbytes
        return [resident := resident + change for change in changes]

    def _pieces_up_to(self, end: int) -> Iterator[_Candidate]:
        estimate, barrier, convolutions = CostEstimate(self._cuts, self._settings), -1, 0
        for at in reversed(range(end)):
            rule = self._rules[at]
            convolutions += rule.is_convolution and self._cuts.dims[rule] is not None
            if at <= barrier or convolutions > (self._settings.max_chain or math.inf):
                return
            barrier = max(barrier, self._barriers[at])
            estimate.step(rule, self._shares[at] if self._exports(rule, end) else None)
            if at in self._starts:
                yield self._option(at, estimate)
                if end - at >= _MAX_PIECE_LENGTH:
                    return

    def _option(self, start: int, estimate: CostEstimate) -> _Candidate:
        cuts, received = self._cuts, 0
        for name, dim, area in estimate.share.inputs():
            is_held = cuts.stored[name] == dim or name in cuts.replicated
            own = self._domain.typical_bytes(name) if is_held else 0
            received += max(cuts.values[name].bytes_of(area) - own, 0)
        estimate.divide()
        memory = self._held[start] + received + estimate.share.written + estimate.memory
        return _Candidate(start, PIECE_TIME + estimate.time + BYTE_RECEIVED * received, memory)

    def _quickest(self, memory: float) -> tuple[float, list[tuple[_Candidate, int]]]:
        return self._best(lambda time, option: time + option.time if option.memory <= memory else math.inf)

    def _best(
        self, combine: Callable[[float, _Candidate], float]
    ) -> tuple[float, list[tuple[_Candidate, int]]]:
        """Find the sequence of pieces with the lowest cost, where `combine` adds one piece to a cost.

        Return that cost, and the pieces with their ends.
        """
        costs, last = {0: 0.0}, {}
        for end, options in self._options.items():
            costs[end], last[end] = min((combine(costs[option.start], option), option) for option in options)
        chosen, end = [], len(self._rules)
        while end:
            chosen.append((last[end], end))
            end = last[end].start
        return costs[len(self._rules)], chosen[::-1]

    def _exports(self, rule: Rule, end: int) -> list[str]:
        later = (name for name in rule.node.writes if self._last_reads.get(name, -1) >= end)
        # An empty result is a constant.
        return [name for name in later if not self._cuts.values.is_constant(name)]

    def _piece(self, start: int, end: int) -> Piece:
        rules = tuple(self._rules[start:end])
        exports = {rule: names for rule in rules if (names := self._exports(rule, end))}
        own, cuts = {name for rule in rules for name in rule.node.writes}, self._cuts
        reads = dict.fromkeys(
            (name, dim)
            for rule in rules
            for _, name, dim in rule.reads(cuts.dims[rule])
            if name not in own and not cuts.values.is_constant(name)
        )
        releases = [name for name, at in self._last_reads.items() if start <= at < end]
        return Piece(rules, list(reads), exports, releases)
