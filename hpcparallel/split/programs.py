"""Turning some rows of a piece into an ONNX model."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx
import xxhash

from ..dtypes import Array
from ..layout.placement import Box
from .cuts import Cuts
from .pieces import Piece
from .rules import SUM, Rule
from .spans import Span, Spans
from .tiles import Tile
from .walks import walk


class Program(NamedTuple):
    """How to feed a tile's model, and where its results go. Equal models have equal signatures."""

    signature: str
    reads: dict[str, tuple[str, int | None, Box]]
    tables: dict[str, Array]
    writes: list[tuple[Rule, str, Box | None]]


def build_program(
    cuts: Cuts, piece: Piece, targets: Sequence[Spans]
) -> tuple[Program, onnx.ModelProto, dict[str, Array]]:
    """`targets` has the rows of each of the piece's exports. Also gives the model, and its constants."""
    values, tile = cuts.values, Tile(cuts.values)
    wanted = dict(zip(piece.exports, targets, strict=True))
    walked, reads, writes = walk(cuts, piece.rules, wanted), {}, []

    def box_of(rule: Rule, name: str, span: Span) -> Box | None:
        dim = cuts.dims[rule]
        return values[name].box(None if dim == SUM else dim, span) if name in values else None

    for name, dim, spans in walked.inputs():
        for box in (values[name].box(dim, span) for span in spans):
            reads[tile.read(name, box)] = (name, dim, box)
    for rule in piece.rules:
        for span in walked.spans[rule]:
            for name, local in zip(rule.node.writes, rule.emit(tile, cuts.dims[rule], span), strict=True):
                tile.provide(name, box_of(rule, name, span) or (), local)
    for rule, names in piece.exports.items():
        writes += [(rule, name, box_of(rule, name, span)) for name in names for span in wanted[rule]]
    for _, name, written in writes:
        tile.write(tile.take(name, written))
    model = tile.model()
    signature = xxhash.xxh3_128_hexdigest(model.SerializeToString())
    return Program(signature, reads, tile.tables, writes), model, tile.constants
