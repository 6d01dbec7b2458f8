"""Runs a schedule: for each piece, a rank fetches the rows that it lacks, and computes its tiles."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import onnx
import xxhash

from ... import dtypes
from ...comm import CommContext, broadcast_json, check_collective, prepare, propagate_errors, run_move
from ...dtypes import Array
from ...errors import UnsupportedError
from ...layout.boxes import contains, intersection, part_of, shape_of, slices_within
from ...layout.intervals import Interval, Intervals
from ...layout.placement import Box, Placement
from ..graph.builder import TileBuilder
from ..graph.sessions import Session, SessionConfig
from ..planning.cut_dims import CutDims
from ..planning.pieces import Piece
from ..planning.receptive_field import receptive_field
from ..planning.schedule import Schedule, halos, whole_rows
from ..planning.settings import CHANNEL_MODES
from ..rules import SUM, Rule

LocalBlocks: TypeAlias = list[tuple[Placement, Array]]
"""A tensor, or a band of one, as placements with this rank's block of each."""

_Parts: TypeAlias = list[tuple[Box, Array]]

# The first, middle and last tiles differ in their padding. Each session has a copy of the piece's weights.
_MAX_SESSIONS = 6
_MAX_PROGRAMS = 256

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


class Program(NamedTuple):
    """The inputs of a tile's model, and where its results go. Equal models have equal signatures."""

    signature: str
    reads: dict[str, tuple[str, int | None, Box]]
    tables: dict[str, Array]
    writes: list[tuple[Rule, str, Box | None]]


def build_program(
    cuts: CutDims, piece: Piece, targets: Sequence[Intervals]
) -> tuple[Program, onnx.ModelProto, dict[str, Array]]:
    """Return the program, the ONNX model and the constants for one tile.

    `targets` has the tile's rows of each of the piece's exports.
    """
    values, tile = cuts.values, TileBuilder(cuts.values)
    wanted = dict(zip(piece.exports, targets, strict=True))
    field, reads, writes = receptive_field(cuts, piece.rules, wanted), {}, []

    def box_of(rule: Rule, name: str, span: Interval) -> Box | None:
        dim = cuts.dims[rule]
        return values[name].box(None if dim == SUM else dim, span) if name in values else None

    for name, dim, spans in field.inputs():
        for box in (values[name].box(dim, span) for span in spans):
            reads[tile.read(name, box)] = (name, dim, box)
    for rule in piece.rules:
        for span in field.spans[rule]:
            for name, local in zip(rule.node.writes, rule.emit(tile, cuts.dims[rule], span), strict=True):
                tile.provide(name, box_of(rule, name, span) or (), local)
    for rule, names in piece.exports.items():
        writes += [(rule, name, box_of(rule, name, span)) for name in names for span in wanted[rule]]
    for _, name, written in writes:
        tile.write(tile.take(name, written))
    model = tile.model()
    signature = xxhash.xxh3_128_hexdigest(model.SerializeToString())
    return Program(signature, reads, tile.tables, writes), model, tile.constants


class Runner:
    """The sessions for one list of pieces, which can run the schedule of any band of a file."""

    def __init__(self, context: CommContext, config: SessionConfig, schedule: Schedule) -> None:
        self._context, self._engine, self.schedule = context, config, schedule
        self._cuts, self._values = schedule.cuts, schedule.values
        self._sessions: list[dict[str, Session]] = [{} for _ in schedule.pieces]
        self._programs: list[dict[tuple[Intervals, ...], Program]] = [{} for _ in schedule.pieces]

    def keep_weights(self) -> None:
        """Load the weights that this rank needs, and in the channel modes drop the rest. Not collective."""
        weights, needed = self._values.graph.weights, dict[str, dict[Box, None]]()
        for piece in range(len(self.schedule.pieces)):
            for name, boxes in self.schedule.weights(piece, self._context.rank).items():
                needed.setdefault(name, {}).update(dict.fromkeys(boxes))
        read = {name for rule in self._cuts.trace.rules for name in rule.node.reads} & weights.values.keys()
        if self._cuts.mode not in CHANNEL_MODES:
            read = {name for name in read if list(needed.get(name, ())) == [weights.values[name].box()]}
        weights.keep({name: list(needed.get(name, ())) for name in read})

    def run(
        self,
        schedule: Schedule,
        stored: dict[str, LocalBlocks],
        progress: Callable[[float], None] | None = None,
    ) -> None:
        """Run all pieces, and add the outputs to `stored`.

        Collective. `progress` is called with each further fraction of the work that is done.
        """
        rank = self._context.rank
        works = [schedule.estimate(piece, rank).work + 1 for piece in range(len(schedule.pieces))]
        for piece, (_, exports, releases) in enumerate(schedule.pieces):
            with propagate_errors(self._context, "SplitModel"):
                needed = schedule.needs(piece).items()
                held = {key: self._fetch(stored[key[0]], *key, needs) for key, needs in needed}
                results = {
                    name: self._allocate(schedule, rule, name)
                    for rule, names in exports.items()
                    for name in names
                }
                for targets in (tiles := schedule.tiles(piece, rank)):
                    self._compute(piece, targets, held, results)
                    if progress:
                        progress(works[piece] / sum(works) / len(tiles))
            del held
            for name in releases:
                stored.pop(name, None)
            for rule, names in exports.items():
                stored.update({name: self._finish(schedule, rule, name, results.pop(name)) for name in names})

    def _fetch(self, tensor: LocalBlocks, name: str, dim: int | None, needs: tuple[Intervals, ...]) -> _Parts:
        context, value = self._context, self._values[name]
        parts = [
            (value.box(dim, rows), block)
            for placement, block in tensor
            if (rows := whole_rows(placement, context.rank, dim))
        ]
        for halo in halos(tuple(placement for placement, _ in tensor), value, dim, needs):
            block = np.empty(halo.moves[0].target.local_shape(context.rank), value.dtype)
            for move, (_, source) in zip(halo.moves, tensor, strict=True):
                run_move(context, move, source, block)
            if context.rank in halo.boxes:
                parts.append((halo.boxes[context.rank], block))
        return parts

    def _allocate(self, schedule: Schedule, rule: Rule, name: str) -> list[tuple[Box | None, Array]]:
        if name not in self._values:
            return []
        value, rank = self._values[name], self._context.rank
        if self._cuts.dims[rule] == SUM:
            return [(value.box(), np.zeros(value.shape, value.dtype))]
        return [
            (placement.box_of(rank), np.empty(placement.local_shape(rank), value.dtype))
            for placement in schedule.placements(name)
        ]

    def _compute(
        self,
        piece: int,
        targets: tuple[Intervals, ...],
        held: dict[tuple[str, int | None], _Parts],
        results: dict[str, list[tuple[Box | None, Array]]],
    ) -> None:
        program, session = self._program(piece, targets)
        feeds = {local: _assemble(held[name, dim], box) for local, (name, dim, box) in program.reads.items()}
        for (rule, name, box), result in zip(
            program.writes, session.run(feeds | program.tables), strict=True
        ):
            _check_result(rule, result, box)
            if box is None:
                results[name].append((None, np.array(result)))
                continue
            own, block = next((own, b) for own, b in results[name] if own is not None and contains(own, box))
            if self._cuts.dims[rule] == SUM:
                block += result
            else:
                block[slices_within(own, box)] = result

    def _finish(
        self, schedule: Schedule, rule: Rule, name: str, parts: list[tuple[Box | None, Array]]
    ) -> LocalBlocks:
        context, blocks = self._context, [block for _, block in parts]
        if name not in self._values:
            told = [(block.shape, dtypes.to_json(block.dtype)) for block in blocks]
            ((shape, dtype),) = broadcast_json(context, told, schedule.settings.fastest)
            placement = schedule.settings.layout(None).place(tuple(shape))
            with check_collective(context, "SplitModel"):
                absent = np.empty(placement.local_shape(context.rank), dtypes.from_json(dtype))
            return [(placement, blocks[0] if blocks else absent)]
        if self._cuts.dims[rule] == SUM:
            with check_collective(context, "SplitModel") as agreement:
                share = np.empty(schedule.placements(name)[0].local_shape(context.rank), blocks[0].dtype)
                agreement.then(prepare(context, schedule.summation(name), blocks[0], share).run)
            blocks = [share]
        return list(zip(schedule.placements(name), blocks, strict=True))

    def _program(self, piece: int, targets: tuple[Intervals, ...]) -> tuple[Program, Session]:
        sessions, program = self._sessions[piece], self._programs[piece].get(targets)
        if program is None or program.signature not in sessions:
            program, model, constants = build_program(self._cuts, self.schedule.pieces[piece], targets)
            _remember(self._programs[piece], targets, program, _MAX_PROGRAMS)
            if program.signature not in sessions:
                what = str(self.schedule.pieces[piece])
                sessions[program.signature] = Session(self._engine, model, constants, what)
        _remember(sessions, program.signature, session := sessions[program.signature], _MAX_SESSIONS)
        return program, session


def _assemble(parts: _Parts, box: Box) -> Array:
    for own, block in parts:
        if contains(own, box):
            return np.asarray(part_of(block, own, box), order="C")
    joined = np.empty(shape_of(box), parts[0][1].dtype)
    for own, block in parts:
        if shared := intersection(own, box):
            joined[slices_within(box, shared)] = block[slices_within(own, shared)]
    return joined


def _check_result(rule: Rule, result: object, box: Box | None) -> None:
    if not isinstance(result, np.ndarray) or (box is not None and result.shape != shape_of(box)):
        expected = "a tensor" if box is None else f"shape {shape_of(box)}"
        raise UnsupportedError(
            f"{rule.node} should give {expected}, but ONNX Runtime made {getattr(result, 'shape', result)}.\n"
            "This version of it departs from the ONNX standard there, in a way that hpcparallel doesn't know."
        )


def _remember(cache: dict[_Key, _Item], key: _Key, item: _Item, most: int) -> None:
    cache.pop(key, None)
    cache[key] = item
    if len(cache) > most:
        del cache[next(iter(cache))]
