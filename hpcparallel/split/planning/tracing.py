"""Follows the input shapes through a graph, and folds all that depends only on shapes and constants."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from onnx import helper
from onnx.shape_inference import InferenceError

from ...dtypes import Array
from ..graph.nodes import Graph, Node
from ..graph.sessions import Session, SessionConfig
from ..graph.values import ValueTable
from ..rules import PARAMETERS, Rule, Unknown, rule_for
from ..value_info import ValueInfo
from .lowering import lower
from .unmerging import Unmerging

# Every rank holds all of a constant. So one that grows with the image, such as a mask, is not folded.
_MAX_GROWTH = 1 << 20


class Trace:
    """A graph for given input shapes.

    `rules` has the nodes that are left to run, in order, with those of type `Unknown` last.
    """

    def __init__(self, graph: Graph, inputs: Mapping[str, ValueInfo | Array]) -> None:
        self.graph, self.values = graph, ValueTable(graph)
        for name, given in inputs.items():
            if isinstance(given, ValueInfo):
                self.values.declare(name, given)
            else:
                self.values.fix(name, given)
        self.inputs = [name for name in inputs if not self.values.is_constant(name)]
        self._unmerging = Unmerging(self.values)
        self._lowered: dict[Rule, list[Rule]] = {}
        rules = [
            rule for node in graph.nodes for each in self._rewritten(node) if (rule := self._visit(each))
        ]
        wanted, used = set(graph.outputs), []
        for rule in reversed(rules):  # drop the tensors that were needed only for their shape
            if wanted.intersection(rule.node.writes):
                used.append(rule)
                wanted.update(rule.node.reads)
        used.reverse()
        self.rules = sorted(used, key=lambda rule: isinstance(rule, Unknown))

    def lowered(self, rule: Rule) -> list[Rule]:
        """Return the rules that stand for one whose statistics span the cut."""
        if rule not in self._lowered:
            self._lowered[rule] = list(filter(None, map(self._visit, lower(rule))))
        return self._lowered[rule]

    def _rewritten(self, node: Node) -> Iterable[Node]:
        """Return nodes with the same results, in a form that can be cut."""
        values = self.values
        if not all(name in values for name in node.reads):
            return [node]
        if node.op == "CastLike":  # its second input only gives the dtype
            to = helper.np_dtype_to_tensor_dtype(values[node.inputs[1]].dtype)
            node = Node.of(node, "Cast", node.inputs[:1], node.outputs, to=to, **node.attributes)
        return self._unmerging.rewritten(node)

    def _visit(self, node: Node) -> Rule | None:
        values = self.values
        if not all(name in values for name in node.reads):
            return Unknown(node, values)
        if node.op in ("Shape", "Size"):
            shape = values[node.inputs[0]].shape
            result = math.prod(shape) if node.op == "Size" else shape[node.get("start") : node.get("end")]
            values.fix(node.outputs[0], np.array(result, np.int64))
            return None
        rule = rule_for(node, values)
        try:
            written = rule.infer()
        except InferenceError as error:
            if type(rule) is not Rule:
                raise rule.unfit(str(error).strip().rpartition("] ")[2]) from error
            written = None
        if self._folds(node, written):
            return None
        if written is None:
            return Unknown(node, values)
        for name, value in zip(node.writes, written, strict=True):
            values.declare(name, value)
        return rule if any(value.nbytes for value in written) else None

    def _folds(self, node: Node, written: list[ValueInfo] | None) -> bool:
        """Compute a node now if it reads only constants, and return whether that was done."""
        values = self.values
        if node.is_random or not all(map(values.is_constant, node.reads)):
            return False
        if written and not any(value.nbytes for value in written):  # some kernels crash on empty tensors
            return False
        read = sum(values[name].nbytes for name in node.reads)
        if sum(value.nbytes for value in written or ()) > 8 * read + _MAX_GROWTH:
            return False
        constants = {name: values.constant(name) for name in node.reads}
        model = self.graph.model_of([node.proto], {}, constants, node.writes)
        results = Session(SessionConfig(), model, constants, str(node)).run({})
        if not all(isinstance(result, np.ndarray) for result in results):
            return False
        for name, result in zip(node.writes, results, strict=True):
            values.fix(name, np.array(result))
        return True


def shaping_inputs(graph: Graph) -> set[str]:
    """Return the inputs whose values may decide a shape, as the scales of a Resize do."""
    shaping: set[str] = set()
    for node in reversed(graph.nodes):
        shaping.update(node.input(position) for position in PARAMETERS.get(node.op, ()))
        if node.op not in ("Shape", "Size") and shaping.intersection(node.writes):
            shaping.update(node.reads)
    return shaping & {spec.name for spec in graph.inputs}
