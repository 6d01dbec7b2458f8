"""Follows the input shapes through a graph, and folds all that depends only on shapes and constants."""

import math
from collections.abc import Mapping

import numpy as np
from onnx.shape_inference import InferenceError

from ...dtypes import Array
from ..graph.nodes import Graph, Node
from ..graph.sessions import Session, SessionConfig
from ..graph.values import ValueTable
from ..rules import PARAMETERS, Rule, Unknown, rule_for
from ..value_info import ValueInfo

# Every rank holds all of a constant. So one that grows with the image, such as a mask, is not folded.
_MAX_GROWTH = 1 << 20
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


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
        rules = [rule for node in graph.nodes if (rule := self._visit(node))]
        wanted, used = set(graph.outputs), []
        for rule in reversed(rules):  # drop the tensors that were needed only for their shape
            if wanted.intersection(rule.node.writes):
                used.append(rule)
                wanted.update(rule.node.reads)
        used.reverse()
        self.rules = sorted(used, key=lambda rule: isinstance(rule, Unknown))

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
        if node.op.startswith(_RANDOM) or not all(map(values.is_constant, node.reads)):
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
