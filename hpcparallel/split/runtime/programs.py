"""The graph of a tile, and the sessions that tiles share."""

from typing import NamedTuple, TypeVar

import xxhash

from ...dtypes import Array
from ...layout.placement import Box
from ..areas import boxes_of
from ..graph.builder import TileBuilder
from ..graph.sessions import Session, SessionConfig
from ..planning.cut_dims import CutDims
from ..planning.pieces import Piece
from ..planning.receptive_field import receptive_field
from ..planning.schedule import MAX_SESSIONS
from ..planning.tiling import Targets
from ..rules import Rule, Statistic

_MAX_PROGRAMS = 256

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


class Program(NamedTuple):
    """The inputs of a tile's model, and where its results go. Equal models have equal signatures."""

    signature: str
    reads: dict[str, tuple[str, int | None, Box]]
    tables: dict[str, Array]
    writes: list[tuple[Rule, str, Box | None]]
    """Each result's rule, name and box. For a statistic, that is the box that it was taken of."""


class Programs:
    """The latest programs and sessions of one piece."""

    def __init__(self, config: SessionConfig, cuts: CutDims, piece: Piece) -> None:
        self._config, self._cuts, self._piece = config, cuts, piece
        self._programs: dict[object, Program] = {}
        self._sessions: dict[str, Session] = {}

    def get(self, targets: Targets) -> tuple[Program, Session]:
        key = tuple((rule, *area.items()) for rule, area in targets.items())
        program = self._programs.get(key)
        if program is None or program.signature not in self._sessions:
            _remember(self._programs, key, program := self._build(targets), _MAX_PROGRAMS)
        _remember(
            self._sessions, program.signature, session := self._sessions[program.signature], MAX_SESSIONS
        )
        return program, session

    def _build(self, targets: Targets) -> Program:
        """Return the program of a tile, and make its session if there is none."""
        values, piece = self._cuts.values, self._piece
        tile = TileBuilder(values, self._config.needs_even_pads)
        field, reads = receptive_field(self._cuts, piece.rules, targets), {}
        writes: list[tuple[Rule, str, Box | None]] = []
        for name, dim, area in field.inputs():
            for box in map(values[name].box, boxes_of(area)):
                reads[tile.read(name, box)] = (name, dim, box)
        for rule in piece.rules:
            for spans in boxes_of(field.areas.get(rule)):
                results = rule.emit(tile, spans)
                if isinstance(rule, Statistic):
                    tile.write(*results)
                    writes.append((rule, "", rule.domain.box(spans)))
                    continue
                for name, local in zip(rule.node.writes, results, strict=True):
                    tile.provide(name, values[name].box(spans) if name in values else (), local)
        for rule, area in targets.items():
            for name in () if isinstance(rule, Statistic) else piece.exports[rule]:
                for spans in boxes_of(area):
                    writes.append(
                        (rule, name, written := values[name].box(spans) if name in values else None)
                    )
                    tile.write(tile.take(name, written))
        model = tile.model()
        if (signature := xxhash.xxh3_128_hexdigest(model.SerializeToString())) not in self._sessions:
            self._sessions[signature] = Session(self._config, model, tile.constants, str(piece))
        return Program(signature, reads, tile.tables, writes)


def _remember(cache: dict[_Key, _Item], key: _Key, item: _Item, most: int) -> None:
    cache.pop(key, None)
    cache[key] = item
    if len(cache) > most:
        del cache[next(iter(cache))]
