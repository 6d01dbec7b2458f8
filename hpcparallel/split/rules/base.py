"""`Rule`, which holds what a split model needs to know of an operator."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeAlias

from ...errors import ArgumentError
from ...layout.intervals import Interval, Intervals
from ...layout.placement import Box
from ..graph.builder import TileBuilder
from ..graph.nodes import Node
from ..graph.values import ValueTable
from ..value_info import ValueInfo

SUM = -1
"""A value for `dim`: the operator's inner sum is cut, and each rank computes one addend."""

ALL: Intervals = ((0, 1),)

Sources: TypeAlias = dict[int, int]
"""The dimension that is cut in each input, by the input's position. Inputs not listed are read whole."""

# Work is counted in multiply-adds of a convolution. Reading and writing an element takes as long as this
# many.
_WORK_OF_AN_ELEMENT = 25


class Rule:
    """An operator that runs whole. Subclasses say how it runs on a span of one output dimension."""

    is_convolution = False
    has_neighbours = False
    """Whether an output row may read other rows than its own, so that a chain of these has an overlap."""
    obstacle = "no rule says how to cut this operator"

    def __init__(self, node: Node, values: ValueTable) -> None:
        self.node, self.values = node, values
        self._reads: dict[int | None, list[tuple[int, str, int | None]]] = {}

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
        return ALL if self.broadcasts(dim, position) else (span,)

    def broadcasts(self, dim: int, position: int) -> bool:
        """Return whether the input at `position` has a single row, which serves all output rows."""
        return False

    def emit(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        """Add the nodes that compute `span`, and return their results."""
        for name in self.node.captured:
            tile.take_by_name(name)
        return tile.repeat(self.node, self.taken(tile, dim, span))

    def natural_dim(self, mode: str) -> int | None:
        """Return the dimension that `mode` means for this operator, or None if it has no such meaning."""
        return None

    @property
    def work(self) -> float:
        return _WORK_OF_AN_ELEMENT * math.prod(self.output.shape)

    @property
    def scratch(self) -> int:
        """The bytes that ONNX Runtime holds while it runs all of the node, beside inputs and outputs."""
        return 0

    @cached_property
    def output(self) -> ValueInfo:
        return self.values[self.node.writes[0]]

    def input(self, position: int) -> ValueInfo:
        return self.values[self.node.inputs[position]]

    def parameter(self, position: int, attribute: str = "") -> list[Any] | None:
        """Return the numbers in a constant input, or in the attribute that older operator sets use."""
        if name := self.node.input(position):
            return self.values.constant(name).ravel().tolist() or None
        return self.node.get(attribute) or None

    def extent(self, dim: int | None) -> int:
        if dim == SUM:
            return self.input(0).shape[(self.sources(SUM) or {})[0]]
        return 1 if dim is None else self.output.shape[dim]

    def reads(self, dim: int | None) -> list[tuple[int, str, int | None]]:
        """Return the position, name and cut dimension of each tensor that the node reads."""
        if dim not in self._reads:
            sources = {} if dim is None else self.sources(dim) or {}
            names = enumerate(self.node.inputs + self.node.captured)
            self._reads[dim] = [(position, name, sources.get(position)) for position, name in names if name]
        return self._reads[dim]

    def needs(
        self, dim: int | None, span: Interval, constant: bool
    ) -> Iterator[tuple[str, int | None, Intervals]]:
        """Yield the rows that `span` needs: of the constants if `constant`, and else of the other inputs."""
        for position, name, source in self.reads(dim):
            if self.values.is_constant(name) == constant:
                yield name, source, ALL if dim is None or source is None else self.rows(dim, position, span)

    def weights(self, dim: int | None, span: Interval) -> Iterator[tuple[str, Box]]:
        for name, source, spans in self.needs(dim, span, constant=True):
            yield from ((name, self.values[name].box(source, rows)) for rows in spans)

    def taken(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        """Return the local names of the inputs for `span`. Each must be a single interval of its tensor."""
        inputs = [""] * len(self.node.inputs)
        for position, name, source in self.reads(dim)[: sum(map(bool, self.node.inputs))]:
            if dim is None or source is None:
                inputs[position] = tile.take(name)
            else:
                inputs[position] = tile.take(
                    name, self.values[name].box(source, *self.rows(dim, position, span))
                )
        return inputs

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
    """Return the dimension that a mode cuts in a tensor of shape (N, C, ...)."""
    return {"N": 0, "H": 2 if ndim > 2 else 0, "W": ndim - 1}.get(mode, min(1, ndim - 1))
