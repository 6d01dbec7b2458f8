"""Builds the ONNX graph that computes one tile of a piece."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...dtypes import Array
from ...layout.boxes import contains, shape_of, slices_within
from ...layout.placement import Box
from ..areas import WHOLE, Area, Spans
from ..value_info import ValueInfo
from .nodes import Node
from .values import ValueTable


class TileBuilder:
    """The graph of one tile, to which rules add nodes.

    They ask for a tensor by its name in the model and a box, and get a local name.

    Local names hold no positions, so tiles that differ only in where they lie have equal graphs.
    """

    def __init__(self, values: ValueTable, needs_even_pads: bool) -> None:
        self.values, self.opset, self.needs_even_pads = values, values.graph.opset, needs_even_pads
        self._inputs: dict[str, ValueInfo] = {}
        self.tables: dict[str, Array] = {}
        self.constants: dict[str, Array] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._parts: dict[str, list[tuple[Box, str]]] = defaultdict(list)
        self._outputs: list[str] = []
        self._computed: set[str] = set()
        self._count = 0

    def read(self, name: str, box: Box) -> str:
        """Make part of a tensor an input of the tile."""
        self._inputs[local := self._new_name()] = ValueInfo(shape_of(box), self.values[name].dtype)
        self.provide(name, box, local)
        return local

    def provide(self, name: str, box: Box, local: str) -> None:
        """Record that `local` holds this box of the tensor `name`."""
        self._parts[name].append((box, local))

    def take(self, name: str, box: Box | None = None) -> str:
        """Return the local name of a box of a tensor, by default all of it."""
        if not name:
            return ""
        if name not in self.values:
            return self._parts[name][0][1]
        box = self.values[name].box() if box is None else box
        if self.values.is_constant(name):
            if (local := f"{name}{list(box)}") not in self.constants:
                self.constants[local] = self.values.constant(name, box)
            return local
        holders = [part for part in self._parts[name] if contains(part[0], box)]
        held, local = min(holders, key=lambda part: math.prod(shape_of(part[0])))
        if held != box:
            self.provide(name, box, local := self.crop(local, held, box))
        return local

    def take_by_name(self, name: str) -> None:
        """Make a tensor available under its name in the model, by which a subgraph refers to it."""
        if name not in self._computed:
            self._nodes.append(helper.make_node("Identity", [self.take(name)], [name]))
            self._computed.add(name)

    def pick(self, name: str, area: Area, rows: Mapping[int, Array]) -> str:
        """Return the local name of a tensor's `rows`, in this order, along each of some dimensions.

        They all lie in `area`, which has a single interval in any other dimension.
        """

        def joined(spans: Spans, dims: Sequence[int]) -> str:
            if not dims:
                return self.take(name, self.values[name].box(spans))
            return self.join([joined({**spans, dims[0]: span}, dims[1:]) for span in area[dims[0]]], dims[0])

        local = joined(WHOLE, list(area))
        for dim, wanted in rows.items():
            held = np.concatenate([np.arange(*span) for span in area[dim]])
            if not np.array_equal(held, wanted):
                local = self.add("Gather", local, self.table(np.searchsorted(held, wanted)), axis=dim)
        return local

    def crop(self, local: str, held: Box, box: Box) -> str:
        cuts = [(dim, cut) for dim, cut in enumerate(slices_within(held, box)) if held[dim] != box[dim]]
        if not cuts:
            return local
        lists = {
            "starts": [cut.start for _, cut in cuts],
            "ends": [cut.stop for _, cut in cuts],
            "axes": [dim for dim, _ in cuts],
        }
        if self.opset < 10:
            return self.add("Slice", local, **lists)
        return self.add("Slice", local, *map(self.literal, lists.values()))

    def join(self, parts: Sequence[str], dim: int) -> str:
        return parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=dim)

    def reduce(self, op: str, local: str, axes: Sequence[int]) -> str:
        if self.values.graph.has_axes_attribute(op):
            return self.add(op, local, axes=axes)
        return self.add(op, local, self.literal(axes))

    def literal(self, numbers: Any, dtype: Any = np.int64) -> str:
        """Add a few numbers as a constant of the graph, and return their local name."""
        self.constants[local := self._new_name()] = np.array(numbers, dtype)
        return local

    def table(self, array: Array) -> str:
        """Add numbers that differ from tile to tile as an input of the graph, and return their local name."""
        self.tables[local := self._new_name()] = np.array(array, order="C")
        self._inputs[local] = ValueInfo(array.shape, array.dtype)
        return local

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [local := self._new_name()], **attributes))
        self._computed.add(local)
        return local

    def repeat(self, node: Node, inputs: Sequence[str], **changes: Any) -> list[str]:
        """Add a copy of one of the model's nodes, with other inputs.

        An attribute that is changed to None is dropped.
        """
        outputs = [name and self._new_name() for name in node.outputs]
        proto = onnx.NodeProto(
            name=f"{node.proto.name or node.writes[0]}#{self._count}",
            op_type=node.proto.op_type,
            domain=node.proto.domain,
            input=inputs,
            output=outputs,
            attribute=[attribute for attribute in node.proto.attribute if attribute.name not in changes],
        )
        proto.attribute.extend(
            helper.make_attribute(*item) for item in changes.items() if item[1] is not None
        )
        self._nodes.append(proto)
        self._computed.update(outputs)
        return list(filter(None, outputs))

    def write(self, local: str) -> None:
        """Make a tensor the next output of the tile."""
        is_new = local in self._computed and local not in self._outputs
        self._outputs.append(local if is_new else self.add("Identity", local))

    def model(self) -> onnx.ModelProto:
        return self.values.graph.model_of(self._nodes, self._inputs, self.constants, self._outputs)

    def _new_name(self) -> str:
        self._count += 1
        return f"tile:{self._count}"
