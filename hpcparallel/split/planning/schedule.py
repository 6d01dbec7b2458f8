"""A rank's rows of each piece, and the moves that bring it the rows that it lacks."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ...layout import Layout, Plan, plan
from ...layout.boxes import shape_of
from ...layout.mesh import line_of
from ...layout.placement import Box, Boxes, Placement
from ...layout.planner.move import Move
from ..areas import Area, boxes_of, union
from ..rules import SUM, Rule, Statistic, Unknown
from ..value_info import ValueInfo
from .costs import CostEstimate
from .cut_dims import CutDims
from .domain import Domain
from .passes import ModelPass
from .pieces import Piece, PieceSearch
from .placements import Lacking, Shares
from .receptive_field import receptive_field
from .settings import Settings
from .tiling import Targets, Tiling

MAX_SESSIONS = 6
"""How many sessions a piece keeps. The first, middle and last tiles differ in their padding."""

# A tensor that is stored for a later pass keeps its overlap if that adds at most this part to a rank's rows.
_AFFORDABLE_OVERLAP = 1 / 20

Needs: TypeAlias = dict[tuple[str, int | None], Area]
"""What is read, by the tensor's name and the dimension in which the ranks' needs differ."""


class Halo(NamedTuple):
    """What the ranks must fetch of a tensor, with a move from each placement that holds it."""

    lacking: Lacking
    moves: list[Move]


class Usage(NamedTuple):
    """The bytes that a piece costs one rank."""

    received: int
    weights: int
    memory: int


class Schedule:
    """The pieces of some passes, and any rank's rows, tiles, halos and costs in each.

    A rank works out its own, and those of the ranks that it exchanges rows with. The schedule of another band
    of the same passes is `like`, if there is one, and gives the pieces.
    """

    def __init__(
        self,
        cuts: CutDims,
        settings: Settings,
        passes: Sequence[ModelPass],
        domain: Domain,
        like: "Schedule | None" = None,
    ) -> None:
        self.cuts, self.values, self.settings = cuts, cuts.values, settings
        self.passes, self.domain = passes, domain
        self.pieces: list[Piece] = like.pieces if like else []
        self.time: float = like.time if like else 0.0
        self.estimate = functools.cache(self._estimate)
        self.tiling = functools.cache(self._tiling)
        self.halo = functools.cache(self._halo)
        self._parts: dict[tuple[int, range], tuple[Targets, Needs]] = {}
        self._placements: dict[str, tuple[Placement, ...]] = {}
        self._readers: dict[int, dict[str, list[int]]] = {}
        """The tensors that each piece stores with their overlap, and the pieces that read each."""
        if not like:
            self._search()
        if len(passes) > 1 and not settings.max_chain:
            self._keep_overlaps()

    @property
    def unknown(self) -> Rule | None:
        """The first operator whose memory can't be estimated."""
        rules = (rule for piece in self.pieces for rule in piece.rules if rule not in self.cuts.shared)
        return next((rule for rule in rules if type(rule) in (Rule, Unknown)), None)

    def layout(self, name: str) -> Layout:
        """Return the layout in which an input is best given, or in which a result is left."""
        if name in self.cuts.replicated or self.values.is_constant(name):
            return Layout(line_of(self.settings.ranks))
        return self.settings.layout(self.cuts.stored[name])

    def targets(self, piece: int, rank: int) -> Targets:
        return self._part(piece, range(rank, rank + 1))[0]

    def needs(self, piece: int, rank: int) -> Needs:
        return self._part(piece, range(rank, rank + 1))[1]

    def placements(self, name: str) -> tuple[Placement, ...]:
        """Return where the ranks hold a tensor: one placement for each box of its domain."""
        if name not in self._placements:
            self._placements[name] = self._place(name)
        return self._placements[name]

    def outputs(self, piece: int, name: str, rank: int) -> tuple[Placement, ...]:
        """Return the placements in which a rank stores a result of a piece."""
        if name not in self._readers.get(piece, ()):
            return self.placements(name)
        value, area = self.values[name], self.targets(piece, rank).get(self.cuts.writers[name])
        return tuple(Boxes(value.shape, {rank: value.box(spans)}) for spans in boxes_of(area))

    def fetches(self, piece: int) -> list[tuple[str, int | None]]:
        """Return the reads of a piece for which any rank may lack rows."""
        overlapping = {
            name
            for by_name in self._readers.values()
            for name, readers in by_name.items()
            if piece in readers
        }
        return [read for read in self.pieces[piece].reads if read[0] not in overlapping]

    def summation(self, value: ValueInfo, layout: Layout) -> Plan:
        """Return the plan from each rank's addend to its share of the sum."""
        return plan(value.shape, Layout(line_of(self.settings.ranks), partial="x"), layout)

    def weights(self, piece: int, rank: int) -> dict[str, list[Box]]:
        """Return the boxes of constants that a rank needs."""
        found: dict[str, dict[Box, None]] = {}
        for rule, area in self.estimate(piece, rank).share.areas.items():
            for spans in boxes_of(area):
                for name, box in rule.weights(spans):
                    found.setdefault(name, {})[box] = None
        return {name: list(boxes) for name, boxes in found.items()}

    def usage(self, rank: int) -> list[Usage]:
        """Return a rank's costs for each piece, if the inputs are given in their best layouts."""
        pieces, values = range(len(self.pieces)), self.values
        weights = [
            sum(
                math.prod(shape_of(box)) * values[name].dtype.itemsize
                for name, boxes in self.weights(piece, rank).items()
                for box in boxes
            )
            for piece in pieces
        ]
        # Each session has its own copy of the weights.
        kept = sum(weights[piece] * (1 + self._sessions(piece, rank)) for piece in pieces)
        stored = {name: self._bytes(name, self.placements(name), rank) for name in self.domain.inputs}
        result = []
        for piece in pieces:
            received, fetched = map(sum, zip((0, 0), *self._transfers(piece, rank), strict=True))
            for names in self.pieces[piece].exports.values():
                for name in filter(values.__contains__, names):
                    stored[name] = self._bytes(name, self.outputs(piece, name, rank), rank)
            memory = sum(stored.values()) + fetched + self.estimate(piece, rank).memory + kept
            result.append(Usage(received, weights[piece], memory))
            for name in set(self.pieces[piece].releases).difference(self.domain.inputs):
                stored.pop(name, None)
        return result

    @functools.cached_property
    def peak_memory(self) -> int:
        return max((usage.memory for rank in self.settings.samples for usage in self.usage(rank)), default=0)

    def _search(self) -> None:
        held = {name: self.domain.typical_bytes(name) for name in self.domain.inputs}
        for step in self.passes:
            search = PieceSearch(self.cuts, self.settings, step, self.domain, sum(held.values()))
            self.pieces += search.pieces
            self.time += search.time
            held |= {name: self.domain.typical_bytes(name) for name in step.outputs if name in self.values}
            for name in set(step.releases).difference(self.domain.inputs):
                del held[name]

    def _keep_overlaps(self) -> None:
        """Pick the stored tensors of which a rank computes all that it will read, in place of an exchange."""
        cuts, lasting = self.cuts, {name for step in self.passes for name in step.outputs}
        lasting -= {*cuts.trace.graph.outputs, *cuts.replicated}
        readers: dict[str, list[tuple[int, int | None]]] = {}
        for piece in reversed(range(len(self.pieces))):
            for rule, (name, *_) in self.pieces[piece].exports.items():
                reads, dim = readers.pop(name, []), cuts.dims[rule]
                is_plain = len(rule.node.writes) == 1 and dim not in (None, SUM)
                if name in lasting and is_plain and {along for _, along in reads} == {dim}:
                    later = [at for at, _ in reads]
                    if all(self._can_afford(name, later, rank) for rank in self.settings.samples):
                        self._readers.setdefault(piece, {})[name] = later
                lasting.discard(name)  # an earlier pass may have made it too, for its own use
            for name, along in self.pieces[piece].reads:
                readers.setdefault(name, []).append((piece, along))

    def _can_afford(self, name: str, readers: list[int], rank: int) -> bool:
        rule, ranks = self.cuts.writers[name], range(rank, rank + 1)
        share = self.domain.share(rule, ranks)
        grown = self._with_overlap(share, name, readers, ranks)
        return self.values[name].bytes_of(grown) <= (1 + _AFFORDABLE_OVERLAP) * self.values[name].bytes_of(
            share
        )

    def _with_overlap(self, share: Area | None, name: str, readers: list[int], ranks: range) -> Area | None:
        read = name, self.cuts.stored[name]
        return functools.reduce(union, (self._part(later, ranks)[1].get(read) for later in readers), share)

    def _part(self, piece: int, ranks: range) -> tuple[Targets, Needs]:
        """Return what some ranks together compute and read in a piece."""
        pending = [piece]  # recursion would go as deep as the model has passes
        while pending:
            readers = self._readers.get(at := pending[-1], {})
            if missing := [
                later for each in readers.values() for later in each if (later, ranks) not in self._parts
            ]:
                pending += missing
            elif (pending.pop(), ranks) not in self._parts:
                targets: Targets = {}
                for rule, (name, *_) in self.pieces[at].exports.items():
                    area = self._with_overlap(
                        self.domain.share(rule, ranks), name, readers.get(name, []), ranks
                    )
                    targets |= {} if area is None else {rule: area}
                field = receptive_field(self.cuts, self.pieces[at].rules, targets)
                self._parts[at, ranks] = targets, {(name, dim): area for name, dim, area in field.inputs()}
        return self._parts[piece, ranks]

    def _halo(self, piece: int, name: str, dim: int | None, sources: tuple[Placement, ...]) -> Halo | None:
        """Return what the ranks must fetch of a tensor, or None if each holds all of it."""
        ranks = self.settings.ranks
        if all(
            source.cell_count == 1 and source.mesh.size == len(ranks) and source.box_of(0) is not None
            for source in sources
        ):
            return None
        lacking = Lacking(
            self.values[name], dim, sources, ranks, lambda some: self._part(piece, some)[1].get((name, dim))
        )
        return Halo(lacking, [Move(source, lacking) for source in sources])

    def _transfers(self, piece: int, rank: int) -> Iterator[tuple[int, int]]:
        """Yield, for each exchange of a piece, the bytes that a rank receives and that it holds for that."""
        for name, dim in self.fetches(piece):
            if halo := self.halo(piece, name, dim, self.placements(name)):
                value = self.values[name]
                yield _received(halo.moves, rank, value), value.bytes_of(halo.lacking.area(rank))
        for rule, (name, *_) in self.pieces[piece].exports.items():
            if isinstance(rule, Statistic):
                steps = self.summation(rule.total, self.layout(name)).steps
                yield (
                    rule.messages * _received(steps, rank, rule.total),
                    3 * rule.messages * rule.total.nbytes,
                )
            elif self.cuts.dims[rule] == SUM:
                steps = self.summation(rule.output, self.layout(name)).steps
                yield _received(steps, rank, rule.output), rule.output.nbytes

    def _sessions(self, piece: int, rank: int) -> int:
        estimate = self.estimate(piece, rank)
        return min(estimate.tiles, MAX_SESSIONS if estimate.columns else 3)

    def _bytes(self, name: str, placements: Sequence[Placement], rank: int) -> int:
        return (
            sum(math.prod(each.local_shape(rank)) for each in placements) * self.values[name].dtype.itemsize
        )

    def _estimate(self, piece: int, rank: int) -> CostEstimate:
        estimate, targets = CostEstimate(self.cuts, self.settings), self.targets(piece, rank)
        for rule in reversed(self.pieces[piece].rules):
            estimate.step(rule, targets.get(rule))
        estimate.divide()
        return estimate

    def _tiling(self, piece: int, rank: int) -> Tiling:
        estimate, targets = self.estimate(piece, rank), self.targets(piece, rank)
        shares = {rule: own for rule in targets if (own := self.domain.share(rule, range(rank, rank + 1)))}
        counts = estimate.layers, *estimate.columns
        return Tiling(self.cuts, self.pieces[piece].rules, targets, counts, shares, self.settings.tile)

    def _place(self, name: str) -> tuple[Placement, ...]:
        value, dim, area = self.values[name], self.cuts.stored[name], self.domain.of(name)
        if dim is None or not self.domain.is_band:
            return (self.layout(name).place(value.shape),)
        return tuple(Shares(value.shape, value.box(spans), dim, self.settings) for spans in boxes_of(area))


def _received(moves: Sequence[Move], rank: int, value: ValueInfo) -> int:
    return sum(transfer.size for move in moves for transfer in move.receives(rank)) * value.dtype.itemsize
