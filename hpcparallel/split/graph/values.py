"""What is known of a graph's tensors once the shapes of its inputs are known."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from ...dtypes import Array
from ...layout.boxes import part_of
from ...layout.placement import Box
from ..value_info import ValueInfo
from .nodes import MAX_INLINE_BYTES, Graph, Node


class ValueTable(dict[str, ValueInfo]):
    """The shape and dtype of each tensor, by name. A tensor whose shape depends on the data is missing."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.weights.values)
        self.graph = graph
        self._folded: dict[str, Array] = {}

    def is_constant(self, name: str) -> bool:
        return name in self._folded or name in self.graph.weights.values

    def constant(self, name: str, box: Box | None = None) -> Array:
        if name not in self._folded:
            return self.graph.weights.read(name, box)
        array = self._folded[name]
        return array if box is None else part_of(array, self[name].box(), box)

    def fix(self, name: str, array: Array) -> None:
        """Record that a tensor is the constant `array`."""
        self[name], self._folded[name] = ValueInfo(array.shape, array.dtype), array

    def declare(self, name: str, value: ValueInfo) -> None:
        """Record a tensor's shape and dtype.

        One without elements needs no computing, so it becomes a constant.
        """
        self[name] = value
        if not value.nbytes:
            self.fix(name, np.empty(value.shape, value.dtype))

    def inferred(self, node: Node, given: Mapping[str, ValueInfo] | None = None) -> list[ValueInfo] | None:
        """Return the outputs of a node as ONNX infers them, or None if it can't.

        `given` describes its inputs, if they are not tensors of the graph. This may raise InferenceError.
        """
        small = {
            name: self.constant(name)
            for name in node.reads
            if not given and self.is_constant(name) and self[name].nbytes <= MAX_INLINE_BYTES
        }
        inputs = given or {name: self[name] for name in node.reads if name not in small}
        model = self.graph.model_of([node.proto], inputs, small, ())
        graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
        found = {info.name: value for info in graph.value_info if (value := _static(info))}
        return [found[name] for name in node.writes] if found.keys() >= set(node.writes) else None


def _static(info: onnx.ValueInfoProto) -> ValueInfo | None:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape") or tensor.elem_type in (0, onnx.TensorProto.STRING):
        return None
    if not all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in tensor.shape.dim):
        return None
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    # Only NumPy's built-in dtypes can pass in and out of a session.
    return (
        ValueInfo(tuple(dim.dim_value for dim in tensor.shape.dim), dtype) if dtype.isbuiltin == 1 else None
    )
