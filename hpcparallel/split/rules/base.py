"""`Rule`, which holds what a split model needs to know of an operator."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeAlias

from ...errors import ArgumentError
from ...layout.intervals import Interval, Intervals, length, merged
from ...layout.placement import Box
from ..areas import WHOLE, Area, Spans, area_of, boxes_of
from ..graph.builder import TileBuilder
from ..graph.nodes import Node
from ..graph.values import ValueTable
from ..value_info import ValueInfo

SUM = -1
"""A value for `dim`: the operator's inner sum is cut, and each rank computes one addend."""

Sources: TypeAlias = dict[int, int]
"""The dimension that is cut in each input, by the input's position. Inputs not listed are read whole."""

# Work is counted in multiply-adds of a convolution. Reading and writing an element takes as long as this
# many.
WORK_OF_AN_ELEMENT = 25


class Rule:
    """An operator that runs whole. Subclasses say how it runs on a box of its output.

    They describe one dimension at a time, and a cut in one must not change what another needs.
    """

    is_convolution = False
    has_neighbours = False
    """Whether an output row may read other rows than its own, so that a chain of these has an overlap."""
    obstacle = "no rule says how to cut this operator"

    def __init__(self, node: Node, values: ValueTable) -> None:
        self.node, self.values = node, values
        self._sources: dict[int | None, Sources | None] = {None: None}
        names = enumerate(node.inputs + node.captured)
        self._named = [(position, name) for position, name in names if name]

    def infer(self) -> list[ValueInfo] | None:
        """Return the shapes and dtypes of the node's outputs, or None if only running it tells them."""
        return self.values.inferred(self.node)

    def sources(self, dim: int) -> Sources | None:
        """Return how the inputs are cut if the output is cut along `dim`, or None if it can't be."""
        return None

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        """Return the rows that `span` needs of the input at `position`.

        A part of `span` never needs rows outside these.
        """
        return ((0, 1),) if self.broadcasts(dim, position) else (span,)

    def broadcasts(self, dim: int, position: int) -> bool:
        """Return whether the input at `position` has a single row, which serves all output rows."""
        return False

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        """Add the nodes that compute a box, and return their results."""
        for name in self.node.captured:
            tile.take_by_name(name)
        return tile.repeat(self.node, self.taken(tile, spans))

    def natural_dim(self, mode: str) -> int | None:
        """Return the dimension that `mode` means for this operator, or None if it has no such meaning."""
        return None

    @property
    def is_repeatable(self) -> bool:
        """Whether it gives the same result each time, on any rank."""
        return not (self.node.is_random or self.node.has_subgraphs)

    @property
    def work(self) -> float:
        return WORK_OF_AN_ELEMENT * math.prod(self.domain.shape)

    @property
    def scratch(self) -> int:
        """The bytes that ONNX Runtime holds while it runs all of the node, beside inputs and outputs."""
        return 0

    def scratch_for(self, area: Area) -> float:
        return self.scratch * self.part_made(area)

    @cached_property
    def output(self) -> ValueInfo:
        return self.values[self.node.writes[0]]

    @property
    def domain(self) -> ValueInfo:
        """The tensor whose rows are divided to divide the work."""
        return self.output

    def input(self, position: int) -> ValueInfo:
        return self.values[self.node.inputs[position]]

    def parameter(self, position: int, attribute: str = "") -> list[Any] | None:
        """Return the numbers in a constant input, or in the attribute that older operator sets use."""
        if name := self.node.input(position):
            return self.values.constant(name).ravel().tolist() or None
        return self.node.get(attribute) or None

    def extent(self, dim: int | None) -> int:
        if dim == SUM:
            return self.input(0).shape[(self.cut(SUM) or {})[0]]
        return self.domain.extent(dim)

    def whole(self, dim: int | None) -> Area:
        return WHOLE if dim is None else {dim: ((0, self.extent(dim)),)}

    def rows_in(self, area: Area, dim: int) -> Intervals:
        """Return an area's rows along `dim`, which are all rows if it isn't cut there."""
        return area.get(dim) or ((0, self.extent(dim)),)

    def fraction(self, area: Area) -> float:
        return math.prod(length(rows) / self.extent(dim) for dim, rows in area.items())

    def part_made(self, area: Area) -> float:
        """Return the fraction of the result that an area makes. An addend is as large as the sum."""
        return self.fraction({dim: rows for dim, rows in area.items() if dim != SUM} if SUM in area else area)

    def cut(self, dim: int | None) -> Sources | None:
        """Return `sources`, which is asked for often. A further output may have more dimensions."""
        if dim not in self._sources:
            self._sources[dim] = (
                self.sources(dim) if dim is not None and dim < len(self.domain.shape) else None
            )
        return self._sources[dim]

    def reads(self, dim: int | None) -> list[tuple[int, str, int | None]]:
        """Return the position, name and cut dimension of each tensor that the node reads."""
        sources = self.cut(dim) or {}
        return [(position, name, sources.get(position)) for position, name in self._named]

    def needed(self, position: int, area: Area) -> Area | None:
        """Return what `area` needs of the input at `position`."""
        found = {}
        for dim, spans in area.items():
            if (source := (self.cut(dim) or {}).get(position)) is not None:
                found[source] = merged(rows for span in spans for rows in self.rows(dim, position, span))
        return found if all(found.values()) else None

    def boxes(self, position: int, spans: Spans) -> list[Box]:
        """Return the boxes that one box of the output needs of the input at `position`."""
        value = self.values[dict(self._named)[position]]
        return [value.box(each) for each in boxes_of(self.needed(position, area_of(spans)))]

    def weights(self, spans: Spans) -> Iterator[tuple[str, Box]]:
        for position, name in self._named:
            if self.values.is_constant(name):
                yield from ((name, box) for box in self.boxes(position, spans))

    def taken(self, tile: TileBuilder, spans: Spans) -> list[str]:
        """Return the local names of the inputs for a box. Each must be a single box of its tensor."""
        return [
            tile.take(name, *self.boxes(position, spans)) if name and spans else tile.take(name)
            for position, name in enumerate(self.node.inputs)
        ]

    def unfit(self, fault: str) -> ArgumentError:
        """Return the error for an input whose shape this node can't take."""
        shapes = ", ".join(str(self.values[name].shape) for name in self.node.reads)
        return ArgumentError(
            f"The input doesn't fit the model: {self.node} would get shapes {shapes}, "
            f"and {fault.rstrip('.')}.\nGive an input of a shape that the model was made for."
        )


class Unknown(Rule):
    """An operator whose output shape is known only once it runs, or one that reads such an output."""

    obstacle = "its shape is known only once the model runs"
    work = 0.0


def dim_of(mode: str, ndim: int) -> int:
    """Return the dimension that a mode cuts in a tensor of shape (N, C, ...).

    Only tiles use "MIDDLE", which is the second of three spatial dimensions.
    """
    first = 2 if ndim > 2 else 0
    return {"N": 0, "H": first, "MIDDLE": max(first, ndim - 2), "W": ndim - 1}.get(mode, min(1, ndim - 1))


def each(names: str, rule: type[Rule], domain: str = "") -> dict[str, type[Rule]]:
    """Return the entries of a module's `RULES` for some operators."""
    return {f"{domain}.{name}" if domain else name: rule for name in names.split()}
