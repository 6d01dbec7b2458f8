"""Each rank's rows of each piece, and the moves that bring it the rows that it lacks."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...layout import Layout, Plan, plan
from ...layout.boxes import shape_of
from ...layout.intervals import Interval, Intervals, length, merged, portion, without
from ...layout.mesh import line_of
from ...layout.placement import Box, Boxes, Placement
from ...layout.planner.move import Move
from ..rules import SUM, Rule
from ..value_info import ValueInfo
from .cut_dims import CutDims
from .pieces import Piece, PieceSearch
from .receptive_field import CostEstimate, receptive_field
from .settings import Settings


class Halo(NamedTuple):
    """Rows that the ranks must fetch: at most one box for each rank.

    `moves` has a move into the boxes from each placement that holds the tensor.
    """

    boxes: dict[int, Box]
    moves: list[Move]


class Usage(NamedTuple):
    """The bytes that a piece costs one rank."""

    received: int
    weights: int
    memory: int


class Domain:
    """The rows that all ranks together compute and read, for band `band` of `bands` of the outputs."""

    def __init__(self, cuts: CutDims, band: int = 0, bands: int = 1) -> None:
        trace, targets = cuts.trace, {}
        for rule in trace.rules:
            if set(trace.graph.outputs).intersection(rule.node.writes):
                extent = rule.extent(cuts.dims[rule])
                targets[rule] = merged([(extent * band // bands, extent * (band + 1) // bands)])
        field = receptive_field(cuts, trace.rules, targets)
        self.rules = field.spans
        self.inputs: dict[str, Intervals] = {
            name: ((0, trace.values[name].extent(cuts.stored[name])),) for name in trace.inputs
        }
        self.is_local = field.is_local and all(cuts.dims[rule] not in (None, SUM) for rule in trace.rules)
        if bands == 1:  # keep unread rows too, so that each tensor has a plain layout
            self.rules = {rule: ((0, rule.extent(cuts.dims[rule])),) for rule in trace.rules}
            return
        for name in trace.inputs:
            if (needs := field.needs.get(name, {})).keys() <= {cuts.stored[name]}:
                self.inputs[name] = needs.get(cuts.stored[name], ())


def search_pieces(cuts: CutDims, settings: Settings, domain: Domain) -> PieceSearch:
    values = cuts.values
    inputs = sum(
        values[name].bytes_of(cuts.stored[name], settings.typical_share(rows))
        for name, rows in domain.inputs.items()
    )
    return PieceSearch(cuts, settings, domain.rules, inputs)


class Schedule:
    """The rows, tiles, halos and costs of every rank, for each of `pieces`."""

    def __init__(self, cuts: CutDims, settings: Settings, domain: Domain, pieces: Sequence[Piece]) -> None:
        self.cuts, self.values, self.settings = cuts, cuts.values, settings
        self.domain, self.pieces = domain, pieces
        self._writers = {name: rule for rule in cuts.trace.rules for name in rule.node.writes}
        self.shares = functools.cache(settings.shares)
        self.estimate = functools.cache(self._estimate)
        self.tiles = functools.cache(self._tiles)
        self.needs = functools.cache(self._needs)
        self.placements = functools.cache(self._placements)

    def layout(self, name: str) -> Layout:
        """Return the layout in which an input is best given, or in which a result is left."""
        if name in self.cuts.replicated or self.values.is_constant(name):
            return Layout(line_of(self.settings.ranks))
        return self.settings.layout(self.cuts.stored[name])

    def targets(self, piece: int, rank: int) -> dict[Rule, Intervals]:
        return {rule: self.shares(self.domain.rules[rule])[rank] for rule in self.pieces[piece].exports}

    def summation(self, name: str) -> Plan:
        """Return the plan from each rank's addend to its share of the sum."""
        return plan(
            self.values[name].shape, Layout(line_of(self.settings.ranks), partial="x"), self.layout(name)
        )

    def weights(self, piece: int, rank: int) -> dict[str, list[Box]]:
        """Return the boxes of constants that a rank needs."""
        found: dict[str, dict[Box, None]] = {}
        for rule, spans in self.estimate(piece, rank).share.spans.items():
            for span in spans:
                for name, box in rule.weights(self.cuts.dims[rule], span):
                    found.setdefault(name, {})[box] = None
        return {name: list(boxes) for name, boxes in found.items()}

    def usage(self, rank: int) -> list[Usage]:
        """Return a rank's costs for each piece, if the inputs are given in their best layouts."""
        pieces, values = range(len(self.pieces)), self.values
        weights = [
            sum(
                math.prod(shape_of(box)) * values[name].dtype.itemsize
                for name, boxes in each
                for box in boxes
            )
            for each in (self.weights(piece, rank).items() for piece in pieces)
        ]
        # Each session has its own copy of the weights. The first, middle and last tiles each have a session.
        kept = sum(weights[piece] * (1 + min(self.estimate(piece, rank).tiles, 3)) for piece in pieces)
        stored, result = {name: self._stored(name, rank) for name in self.cuts.trace.inputs}, []
        for piece in pieces:
            received = fetched = 0
            for (name, dim), needs in self.needs(piece).items():
                for halo in halos(self.placements(name), values[name], dim, needs):
                    received += _received(halo.moves, rank, values[name])
                    fetched += (
                        math.prod(shape_of(halo.boxes.get(rank, ((0, 0),)))) * values[name].dtype.itemsize
                    )
            for rule, names in self.pieces[piece].exports.items():
                for name in filter(values.__contains__, names):
                    stored[name] = self._stored(name, rank)
                    if self.cuts.dims[rule] == SUM:
                        received += _received(self.summation(name).steps, rank, values[name])
                        fetched += values[name].nbytes
            memory = sum(stored.values()) + fetched + self.estimate(piece, rank).memory + kept
            result.append(Usage(received, weights[piece], memory))
            for name in set(self.pieces[piece].releases).difference(self.cuts.trace.inputs):
                stored.pop(name, None)
        return result

    def _stored(self, name: str, rank: int) -> int:
        elements = sum(math.prod(placement.local_shape(rank)) for placement in self.placements(name))
        return elements * self.values[name].dtype.itemsize

    def _estimate(self, piece: int, rank: int) -> CostEstimate:
        estimate, targets = CostEstimate(self.cuts, self.settings), self.targets(piece, rank)
        for rule in reversed(self.pieces[piece].rules):
            estimate.step(rule, targets.get(rule, ()))
        return estimate

    def _tiles(self, piece: int, rank: int) -> list[tuple[Intervals, ...]]:
        """Return, for each tile, its rows of each of the piece's exports."""
        estimate, targets = self.estimate(piece, rank), self.targets(piece, rank)
        if not (rows := estimate.rows):
            return []
        size, period = self.settings.tile or math.ceil(rows / estimate.tiles), self._period(piece)
        if period <= size < rows:
            size = size // period * period if self.settings.tile else -(-size // period) * period
        return [
            tuple(
                portion(spans, first * length(spans) // rows, (first + size) * length(spans) // rows)
                for spans in targets.values()
            )
            for first in range(0, rows, size)
        ]

    def _period(self, piece: int) -> int:
        """Return the period of a piece's strides.

        Tiles that lie a multiple of it apart have equal graphs, and so can share a session.
        """
        rules, exports, _ = self.pieces[piece]
        extents = {rule: rule.extent(self.cuts.dims[rule]) for rule in rules}
        finest = max(map(extents.__getitem__, exports))
        coarsest = min((extent for extent in extents.values() if extent > 1), default=finest)
        return 1 << max(round(math.log2(finest / coarsest)), 0)

    def _needs(self, piece: int) -> dict[tuple[str, int | None], tuple[Intervals, ...]]:
        """Return the rows that each rank reads, by the tensor's name and the dimension of the rows."""
        ranks = self.settings.ranks
        found: dict[tuple[str, int | None], list[Intervals]] = {}
        for rank in ranks:
            for name, dim, spans in receptive_field(
                self.cuts, self.pieces[piece].rules, self.targets(piece, rank)
            ).inputs():
                found.setdefault((name, dim), [()] * len(ranks))[rank] = spans
        return {key: tuple(spans) for key, spans in found.items()}

    def _placements(self, name: str) -> tuple[Placement, ...]:
        """Return where the ranks hold a tensor: one placement for each interval of its domain."""
        value, dim, writer = self.values[name], self.cuts.stored[name], self._writers.get(name)
        rows = self.domain.rules[writer] if writer else self.domain.inputs[name]
        if rows == ((0, value.extent(dim)),) or (writer and self.cuts.dims[writer] == SUM):
            return (self.layout(name).place(value.shape),)
        boxes: list[dict[int, Box]] = [{} for _ in rows]
        for rank, share in enumerate(self.shares(rows)):
            for span in share:
                boxes[sum(stop <= span[0] for _, stop in rows)][rank] = value.box(dim, span)
        return tuple(Boxes(value.shape, each) for each in boxes)


def whole_rows(placement: Placement, rank: int, dim: int | None) -> Interval | None:
    """Return the rows along `dim` that a rank holds, or None unless its shard is exactly such rows."""
    if (box := placement.box_of(rank)) is None:
        return None
    if any(span != (0, placement.shape[each]) for each, span in enumerate(box) if each != dim):
        return None
    return (0, 1) if dim is None else box[dim]


def lacking(sources: Sequence[Placement], rank: int, dim: int | None, needed: Intervals) -> Intervals:
    """Return the `needed` rows that a rank doesn't hold whole."""
    for source in sources:
        if rows := whole_rows(source, rank, dim):
            needed = without(needed, rows)
    return needed


@functools.lru_cache(maxsize=1024)
def halos(
    sources: tuple[Placement, ...], value: ValueInfo, dim: int | None, needs: tuple[Intervals, ...]
) -> list[Halo]:
    """Return what the ranks must fetch. The whole rows that a rank already holds are used in place."""
    slots: list[dict[int, Box]] = []
    for rank, needed in enumerate(needs):
        spans = lacking(sources, rank, dim, needed)
        slots += [{} for _ in spans[len(slots) :]]
        for slot, span in zip(slots, spans, strict=False):
            slot[rank] = value.box(dim, span)
    targets = [Boxes(value.shape, slot) for slot in slots]
    return [
        Halo(slot, [Move(source, target) for source in sources])
        for slot, target in zip(slots, targets, strict=True)
    ]


def _received(moves: Sequence[Move], rank: int, value: ValueInfo) -> int:
    return sum(transfer.size for move in moves for transfer in move.receives(rank)) * value.dtype.itemsize
