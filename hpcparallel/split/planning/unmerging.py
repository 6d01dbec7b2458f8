"""Moves the operators that follow a Reshape in front of it, where it flattens dimensions.

Exporters flatten an image, or each group of its channels, before they take statistics. That would scatter the
cut rows over a merged dimension. So the same work is done on the dimensions that it was merged from.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np
from onnx.shape_inference import InferenceError

from ...layout import Shape
from ..graph.nodes import Node
from ..graph.values import ValueTable
from ..rules import Rule, rule_for
from ..rules.aligned import REDUCTIONS, AlongAxes, Elementwise, Quantization, Reduce
from ..rules.shifted import Reshape


class Unmerging:
    """Rewrites a graph's nodes, which it must be given in order."""

    def __init__(self, values: ValueTable) -> None:
        self._values = values
        self._sources: dict[str, str] = {}
        """The tensor that each result of a Reshape came from."""
        self._unmerged: set[str] = set()
        """The results of the operators that were moved."""

    def rewritten(self, node: Node) -> Iterator[Node]:
        """Yield nodes with the same results. Each must be traced before the next is asked for."""
        rule, source = rule_for(node, self._values), self._sources.get(node.input(0))
        if isinstance(rule, Reshape) and not self._values.is_constant(node.inputs[0]):
            if source in self._unmerged and (shape := _shape_of(rule)) is not None:
                yield self._reshape(node, source, node.outputs[0], shape)
                return
            self._sources[node.outputs[0]] = node.inputs[0]
        elif self._sources.keys() & node.reads and (shape := _shape_of(rule)) is not None:
            for name in filter(self._sources.__contains__, node.reads):
                merged = self._values[name].shape
                groups = _merged_from(self._values[self._sources[name]].shape, merged)
                if groups and _can_move(rule, name, shape, groups):
                    yield from self._moved(rule, shape, groups)
                    return
        yield node

    def _moved(self, rule: Rule, shape: Shape, groups: Sequence[Shape]) -> Iterator[Node]:
        node, values, result = rule.node, self._values, f"{rule.node.outputs[0]} (unmerged)"
        inputs, attributes = list(node.inputs), node.attributes
        for position, name in enumerate(node.inputs if _broadcasts(rule) else node.inputs[:1]):
            if name and (merged := values[name].shape):
                pairs = zip(merged, groups[-len(merged) :], strict=True)
                unmerged = [each if extent > 1 else 1 for extent, group in pairs for each in group]
                inputs[position] = f"{result} (input {position})"
                yield self._reshape(node, self._sources.get(name, name), inputs[position], unmerged)
        if isinstance(rule, Reduce | AlongAxes):
            owners = [dim for dim, group in enumerate(groups) for _ in group]
            axes = [axis for axis, dim in enumerate(owners) if dim in rule.axes]
            if isinstance(rule, AlongAxes):
                attributes["axis"] = axes[0]
            elif values.graph.has_axes_attribute(node.op):
                attributes["axes"] = axes
            else:
                values.fix(listed := f"{result} (its axes)", np.array(axes, np.int64))
                inputs[1:] = [listed]
        yield Node.of(node, node.op, inputs, [result], **attributes)
        self._unmerged.add(result)
        yield self._reshape(node, result, node.outputs[0], shape)

    def _reshape(self, node: Node, source: str, result: str, shape: Sequence[int]) -> Node:
        self._values.fix(listed := f"{result} (its shape)", np.array(shape, np.int64))
        self._sources[result] = source
        return Node.of(node, "Reshape", [source, listed], [result])


def _shape_of(rule: Rule) -> Shape | None:
    """Return the shape of a rule's one result, if it has elements and the rule may be moved or merged."""
    is_known = isinstance(rule, Reshape | Quantization) or _broadcasts(rule) or rule.node.op in _ON_ONE_TENSOR
    if is_known and type(rule) is not Rule and len(rule.node.outputs) == 1:
        with contextlib.suppress(InferenceError):  # the node itself will report it
            return next((value.shape for value in rule.infer() or () if value.nbytes), None)
    return None


def _broadcasts(rule: Rule) -> bool:
    return type(rule) is Elementwise or rule.node.op in ("LayerNormalization", "RMSNormalization")


def _can_move(rule: Rule, name: str, shape: Shape, groups: Sequence[Shape]) -> bool:
    """Return whether a rule with a result of `shape` can run on the dimensions that `name` merged."""
    if _broadcasts(rule):
        return shape == rule.values[name].shape
    if name != rule.node.inputs[0]:
        return False
    if isinstance(rule, Quantization):
        return rule.input(1).shape in ((), (1,)) and not rule.node.get("block_size")
    # Instance normalisation finds its batch and its channels by their places.
    return isinstance(rule, Reduce) or (len(groups) > 2 and len(groups[0]) == 1)


def _merged_from(old: Shape, new: Shape) -> list[Shape] | None:
    """Return the extents that make up each dimension of `new`, or None unless its last is a flattening."""
    ends = sorted({1, *itertools.accumulate(old, operator.mul), *itertools.accumulate(new, operator.mul)})
    if not ends[0] or any(stop % start for start, stop in itertools.pairwise(ends)):
        return None
    groups = []
    for dim in range(len(new)):
        own = [end for end in ends if math.prod(new[:dim]) <= end <= math.prod(new[: dim + 1])]
        groups.append(tuple(stop // start for start, stop in itertools.pairwise(own)) or (1,))
    # Where windows or shuffled pixels are merged back into rows, the rows are the finer thing to cut.
    is_flattened = bool(groups) and len(groups[-1]) > 1 and all(len(group) == 1 for group in groups[1:-1])
    return groups if is_flattened else None


_ON_ONE_TENSOR = (*REDUCTIONS, "InstanceNormalization")
