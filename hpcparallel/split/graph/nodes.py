"""An ONNX model as a sorted list of nodes, with its weights kept apart."""

import functools
import graphlib
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from onnx import external_data_helper, helper, numpy_helper

from ...dtypes import Array, DType
from ...errors import UnsupportedError
from ..value_info import ValueInfo
from .weights import ModelSource, Weights

# Shape inference reads constants such as pads and scales, so these must be inside a model.
MAX_INLINE_BYTES = 1024

MAX_NODES = 100_000

CONTRIB = "com.microsoft"
OWN_DOMAIN = "hpcparallel"

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Node:
    def __init__(self, proto: onnx.NodeProto, aliases: Mapping[str, str]) -> None:
        # Copy the node, because a reference into the parsed model would keep all its weights in memory.
        self.proto = proto = onnx.NodeProto.FromString(proto.SerializeToString())
        proto.input[:] = [aliases.get(name, name) for name in proto.input]
        self.op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        self.inputs, self.outputs = tuple(proto.input), tuple(proto.output)
        self.captured = tuple(dict.fromkeys(_captured(proto)))
        self.reads = tuple(filter(None, self.inputs + self.captured))
        self.writes = tuple(filter(None, self.outputs))
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.origin = self
        """The model's node that this one stands for, which messages name."""

    @classmethod
    def of(
        cls, origin: "Node", op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> "Node":
        """Make a node that stands for all or part of `origin`."""
        domain, _, op = op.rpartition(".")
        proto = helper.make_node(op, inputs, outputs, origin.proto.name, domain=domain)
        for name, value in attributes.items():
            kind = onnx.AttributeProto.INTS if isinstance(value, list | tuple) else None  # it may be empty
            proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        node = cls(proto, {})
        node.origin = origin.origin
        return node

    @property
    def is_random(self) -> bool:
        return self.op.startswith(_RANDOM)

    @property
    def has_subgraphs(self) -> bool:
        return any(True for _ in _subgraphs(self.proto))

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: self.get(name) for name in self._attributes}

    def get(self, attribute: str, default: Any = None) -> Any:
        if attribute not in self._attributes:
            return default
        value = helper.get_attribute_value(self._attributes[attribute])
        return value.decode() if isinstance(value, bytes) else value

    def input(self, position: int) -> str:
        """Return the name of an input, which is empty if the input is left out."""
        return self.inputs[position] if position < len(self.inputs) else ""

    def __str__(self) -> str:
        node = self.origin
        return f'{node.op} "{node.proto.name or node.writes[0]}"'


class InputSpec(NamedTuple):
    """An input as the model declares it. A dynamic extent is a name."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        shape = "any shape" if self.shape is None else f"shape ({', '.join(map(str, self.shape))})"
        return f"{self.dtype} of {shape}"


class Graph:
    def __init__(self, model: Any) -> None:
        self.source = source = ModelSource(model)
        proto = source.parse()
        if not proto.graph.output or not proto.opset_import:
            raise source.damaged("it has no graph with outputs, or no operator set.")
        with source.decoding():
            if proto.functions and _count_nodes(proto) > MAX_NODES:
                raise ValueError(f"it has more than {MAX_NODES:,} nodes, with its functions written out.")
        self.weights = Weights(source, proto)
        with source.decoding():
            if proto.functions:
                del proto.graph.initializer[:]
                proto = onnx.inliner.inline_local_functions(proto)
            self._opsets = {entry.domain: entry.version for entry in proto.opset_import}
            self.opset: int = self._opsets.get("", self._opsets.get("ai.onnx", 0))
            self._ir_version = max(proto.ir_version, 4)  # before version 4, a weight had to be an input too
            self.inputs = [
                _input_spec(info) for info in proto.graph.input if info.name not in self.weights.values
            ]
            self.outputs = [info.name for info in proto.graph.output]
            for info in proto.graph.output:
                if info.type.WhichOneof("value"):
                    _require_numbers(info)
            self.nodes = self._sorted(self._read_nodes(proto.graph))

    def model_of(
        self,
        nodes: Iterable[onnx.NodeProto],
        inputs: Mapping[str, ValueInfo | InputSpec],
        constants: Mapping[str, Array],
        outputs: Iterable[str],
    ) -> onnx.ModelProto:
        """Build a model with this one's operator sets. The data of large constants is left out of it."""
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in inputs.items()
        ]
        graph = helper.make_graph(
            list(nodes),
            "piece",
            declared,
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [_initializer(name, array) for name, array in constants.items()],
        )
        opsets = [helper.make_opsetid(*entry) for entry in self._opsets.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self._ir_version)

    def has(self, op: str) -> bool:
        """Return whether the name of any node's operator ends in `op`."""
        return any(node.op.endswith(op) for node in self.nodes)

    def has_axes_attribute(self, reduction: str) -> bool:
        """Return whether a reduction's axes are an attribute. In later operator sets they are an input."""
        return self.opset < (13 if reduction == "ReduceSum" else 18)

    def follows(self, name: str, op: str) -> bool:
        """Return whether a tensor is computed from the result of an operator."""
        wanted = {name}
        for node in reversed(self.nodes):
            if wanted.intersection(node.writes):
                if node.op == op:
                    return True
                wanted.update(node.reads)
        return False

    def outline(self) -> onnx.ModelProto:
        """Return the whole model with its large weights as inputs, which lets ONNX Runtime check it."""
        inputs: dict[str, ValueInfo | InputSpec] = {spec.name: spec for spec in self.inputs}
        constants = {}
        for name, value in self.weights.values.items():
            if value.nbytes > MAX_INLINE_BYTES:
                inputs[name] = value
            else:
                constants[name] = self.weights.read(name)
        computed = [name for name in dict.fromkeys(self.outputs) if name not in inputs | constants]
        return self.model_of([node.proto for node in self.nodes], inputs, constants, computed)

    def _read_nodes(self, graph: onnx.GraphProto) -> list[Node]:
        # Exporters write a weight that is used twice as an Identity of its first use.
        aliases = {
            node.output[0]: node.input[0]
            for node in graph.node
            if node.op_type == "Identity" and node.input[0] in self.weights.values
        }
        for node in graph.node:
            for tensor in _tensors_in(node):
                if tensor.data_location == tensor.EXTERNAL and node.output[0] not in self.weights.values:
                    external_data_helper.load_external_data_for_tensor(tensor, str(self.source.folder))
        return [
            Node(node, aliases) for node in graph.node if not self.weights.values.keys() & node.output[:1]
        ]

    def _sorted(self, nodes: Sequence[Node]) -> list[Node]:
        """Return the nodes that lead to an output, in topological order.

        Where there is a choice, they keep the file's order.
        """
        given = {spec.name for spec in self.inputs} | self.weights.values.keys()
        writers: dict[str, int] = {}
        for place, node in enumerate(nodes):
            for name in node.writes:
                if name in given or writers.setdefault(name, place) != place:
                    raise self.source.damaged(f"{name!r} is defined twice.")
        waits: dict[int, set[int]] = {}
        names = list(self.outputs)
        while names:
            if (name := names.pop()) in given:
                continue
            if name not in writers:
                raise self.source.damaged(f"{name!r} is used, but nothing defines it.")
            if (place := writers[name]) not in waits:
                waits[place] = {writers[read] for read in nodes[place].reads if read in writers}
                names += nodes[place].reads
        sorter = graphlib.TopologicalSorter(waits)
        try:
            sorter.prepare()
        except graphlib.CycleError:
            raise self.source.damaged("its nodes form a cycle.") from None
        ready: list[int] = []
        order = []
        while sorter.is_active():
            for place in sorter.get_ready():
                heapq.heappush(ready, place)
            sorter.done(place := heapq.heappop(ready))
            order.append(nodes[place])
        return order


def is_inline(array: Array) -> bool:
    return array.nbytes <= MAX_INLINE_BYTES or array.dtype.kind not in "biuf"


def _initializer(name: str, array: Array) -> onnx.TensorProto:
    if is_inline(array):
        return numpy_helper.from_array(array, name)
    tensor = onnx.TensorProto(
        name=name,
        dims=array.shape,
        data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    tensor.external_data.add(key="location", value="memory")
    return tensor


def _require_numbers(info: onnx.ValueInfoProto) -> None:
    if not info.type.HasField("tensor_type") or info.type.tensor_type.elem_type == onnx.TensorProto.STRING:
        raise UnsupportedError(
            f"A split model's inputs and outputs are tensors of numbers, unlike {info.name!r}.\n"
            "Export the model without its strings, sequences and maps."
        )


def _input_spec(info: onnx.ValueInfoProto) -> InputSpec:
    _require_numbers(info)
    tensor = info.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in tensor.shape.dim)
    # Number the unnamed extents, or they would be taken to be equal.
    shape = tuple(f"?{place}" if extent == "?" else extent for place, extent in enumerate(shape))
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return InputSpec(info.name, dtype, shape if tensor.HasField("shape") else None)


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _count_nodes(model: onnx.ModelProto) -> int:
    """Count the nodes that the model has once its functions are inlined, without inlining them.

    A few functions that each call the next one twice can stand for billions of nodes.
    """
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}

    @functools.cache
    def of_call(name: tuple[str, str, str]) -> int:
        return 1 + of_nodes(bodies.get(name, ()))

    def of_nodes(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(
            of_call((node.domain, node.op_type, node.overload))
            + sum(of_nodes(graph.node) for graph in _subgraphs(node))
            for node in nodes
        )

    try:
        return of_nodes(model.graph.node)
    except RecursionError:
        raise ValueError("its functions call each other without end.") from None


def _captured(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names that the branches of an If or the body of a Loop read from the outer graph."""
    for graph in _subgraphs(node):
        own = {"", *(name for inner in graph.node for name in inner.output)}
        own.update(info.name for info in graph.input)
        own.update(tensor.name for tensor in graph.initializer)
        for inner in graph.node:
            yield from (name for name in (*inner.input, *_captured(inner)) if name not in own)
        yield from (info.name for info in graph.output if info.name not in own)


def _tensors_in(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
    for graph in _subgraphs(node):
        yield from graph.initializer
        for inner in graph.node:
            yield from _tensors_in(inner)
