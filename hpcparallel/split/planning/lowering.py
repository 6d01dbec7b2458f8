"""Writes an operator that takes statistics across the cut as a `Statistic`, and steps that keep the cut."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from onnx import helper

from ...dtypes import DType
from ..graph.nodes import CONTRIB, OWN_DOMAIN, Node
from ..rules import Rule
from ..rules.aligned import AlongAxes, Reduce
from ..rules.windows import Pooling


class Decomposition:
    """The nodes that stand for a rule. Methods take and return the names of tensors."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.node = rule, rule.node
        self._steps: list[tuple[str, Sequence[str], list[str], dict[str, Any]]] = []
        self._count = 0

    def nodes(self, *results: str) -> list[Node]:
        """Return the nodes, in which `results` have the names of the rule's outputs."""
        names = {result: name for result, name in zip(results, self.node.outputs, strict=False) if name}
        return [
            Node.of(self.node, op, *([names.get(name, name) for name in each] for each in ends), **attributes)
            for op, *ends, attributes in self._steps
        ]

    def several(self, count: int, op: str, *inputs: str, **attributes: Any) -> list[str]:
        self._steps.append((op, inputs, outputs := [self._new_name() for _ in range(count)], attributes))
        return outputs

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.several(1, op, *inputs, **attributes)[0]

    def literal(self, numbers: Any, dtype: Any = np.int64) -> str:
        self.rule.values.fix(name := self._new_name(), np.array(numbers, dtype))
        return name

    def cast(self, name: str, dtype: DType) -> str:
        return self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    @property
    def dtype(self) -> DType:
        """The dtype to compute in. Sums of float16 would overflow."""
        dtype = self.rule.input(0).dtype
        return np.dtype(np.float32) if dtype == np.float16 else dtype

    def operand(self, position: int) -> str:
        name = self.node.inputs[position]
        return name if self.rule.input(position).dtype == self.dtype else self.cast(name, self.dtype)

    def result(self, name: str) -> str:
        return name if self.rule.output.dtype == self.dtype else self.cast(name, self.rule.output.dtype)

    def total(self, name: str, kind: str, shape: Sequence[int]) -> str:
        op = "Extreme" if kind in ("min", "max") else "Total"
        return self.add(f"{OWN_DOMAIN}.{op}", name, axes=list(spanned(self.rule)), kind=kind, shape=shape)

    def moments(self, name: str, axes: Collection[int], epsilon: float, groups: int = 0) -> list[str]:
        return self.several(3, f"{OWN_DOMAIN}.Moments", name, axes=list(axes), epsilon=epsilon, groups=groups)

    @property
    def epsilon(self) -> float:
        return float(self.node.get("epsilon", np.float32(1e-5)))

    def _new_name(self) -> str:
        self._count += 1
        return f"{self.node.writes[0]} (step {self._count} of {self.node.op})"


def spanned(rule: Rule) -> Collection[int]:
    """Return the dimensions of its first input over which a rule takes statistics that can be lowered."""
    if type(rule) is Rule or rule.node.op not in _LOWERINGS or rule.node.inputs[0] not in rule.values:
        return ()
    (shape, dtype), op = rule.input(0), rule.node.op
    if dtype.kind != "f" and (dtype.kind not in "iu" or op not in _FOR_INTEGERS):
        return ()
    if rule.values.graph.opset < 9 and ("Max" in op or "Min" in op):  # it has no operator to mask NaNs with
        return ()
    if isinstance(rule, Reduce | AlongAxes):
        return rule.axes
    if isinstance(rule, Pooling) and not rule.is_global:
        return ()
    return range(0 if op == "DynamicQuantizeLinear" else 1 if "Group" in op else 2, len(shape))


def lower(rule: Rule) -> list[Node]:
    steps = Decomposition(rule)
    return steps.nodes(*_LOWERINGS[rule.node.op](steps))


def _reduction(kind: str, before: str = "", after: str = "") -> Callable[[Decomposition], list[str]]:
    def write(steps: Decomposition) -> list[str]:
        x = steps.operand(0)
        if before:
            x = steps.add(before, *[x] * (2 if before == "Mul" else 1))
        total = steps.total(x, kind, steps.rule.output.shape)
        return [steps.result(steps.add(after, total) if after else total)]

    return write


def _global_lp_pool(steps: Decomposition) -> list[str]:
    power = steps.node.get("p", 2)
    terms = steps.add("Pow", steps.add("Abs", steps.operand(0)), steps.literal(power, steps.dtype))
    total = steps.total(terms, "sum", steps.rule.output.shape)
    return [steps.result(steps.add("Pow", total, steps.literal(1 / power, steps.dtype)))]


def _quantized_mean(steps: Decomposition) -> list[str]:
    """Sum the integers, and requantise the sum with one factor, as ONNX Runtime does."""
    rule, (x, x_scale, x_zero, y_scale, y_zero) = steps.rule, steps.node.inputs
    one = steps.literal(1, np.float32)
    count = steps.literal(math.prod(rule.input(0).shape) // math.prod(rule.output.shape), np.float32)
    total = steps.total(steps.add("DequantizeLinear", x, one, x_zero), "sum", rule.output.shape)
    factor = steps.add("Div", x_scale, steps.add("Mul", y_scale, count))
    return [steps.add("QuantizeLinear", steps.add("Mul", total, factor), one, y_zero)]


def _dynamic_quantization(steps: Decomposition) -> list[str]:
    """Have ONNX Runtime quantise the two extremes, which gives the scale that it would give to all."""
    x = steps.operand(0)
    extremes = steps.add("Concat", *(steps.total(x, kind, [1]) for kind in ("min", "max")), axis=0)
    _, scale, zero = steps.several(3, "DynamicQuantizeLinear", extremes)
    return [steps.add("QuantizeLinear", x, scale, zero), scale, zero]


def _channel_normalization(steps: Decomposition) -> list[str]:
    rule, x, shape = steps.rule, steps.operand(0), steps.rule.output.shape
    groups = steps.node.get("num_groups", math.prod(rule.input(1).shape))
    if shape[1] % groups or {rule.input(1).shape, rule.input(2).shape} - {(shape[1],), (groups,)}:
        raise rule.unfit(f"its {groups} groups, scale or bias don't fit {shape[1]} channels")
    if rule.node.op == "InstanceNormalization" and groups != shape[1]:
        raise rule.unfit(f"it takes {groups} channels, not {shape[1]}")
    centre, factor, offset = steps.moments(x, range(2, len(shape)), steps.epsilon, groups)
    # One Gather repeats a group's number for its channels, and shapes the result for broadcasting.
    channels = np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2))
    scale, bias = (
        steps.add("Gather", steps.operand(at), steps.literal(channels * rule.input(at).shape[0] // shape[1]))
        for at in (1, 2)
    )
    slope, shift = steps.add("Mul", factor, scale), steps.add("Add", steps.add("Mul", offset, scale), bias)
    return [steps.result(steps.add("Add", steps.add("Mul", steps.add("Sub", x, centre), slope), shift))]


def _layer_normalization(steps: Decomposition) -> list[str]:
    centre, factor, offset = steps.moments(x := steps.operand(0), spanned(steps.rule), steps.epsilon)
    y = steps.add("Add", steps.add("Mul", steps.add("Sub", x, centre), factor), offset)
    y = steps.add("Mul", y, steps.operand(1))
    if steps.node.input(2):
        y = steps.add("Add", y, steps.operand(2))
    others = zip(steps.node.outputs[1:], (centre, factor), strict=False)
    return [
        steps.result(y),
        *(name and steps.cast(own, steps.rule.values[name].dtype) for name, own in others),
    ]


def _mean_variance_normalization(steps: Decomposition) -> list[str]:
    x = steps.operand(0)
    if not steps.node.get("normalize_variance", 1):
        return [steps.result(steps.add("Sub", x, steps.moments(x, spanned(steps.rule), 1.0)[0]))]
    centre, factor, offset = steps.moments(x, spanned(steps.rule), 0.0)
    return [steps.result(steps.add("Add", steps.add("Mul", steps.add("Sub", x, centre), factor), offset))]


def _rms_normalization(steps: Decomposition) -> list[str]:
    x, axes = steps.operand(0), spanned(steps.rule)
    shape = [1 if dim in axes else extent for dim, extent in enumerate(steps.rule.output.shape)]
    epsilon = steps.literal(steps.epsilon, steps.dtype)
    root = steps.add("Sqrt", steps.add("Add", steps.total(steps.add("Mul", x, x), "mean", shape), epsilon))
    return [steps.result(steps.add("Mul", steps.add("Div", x, root), steps.operand(1)))]


_LOWERINGS: dict[str, Callable[[Decomposition], list[str]]] = {
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool", "AveragePool"), _reduction("mean")),
    **dict.fromkeys(("ReduceMax", "GlobalMaxPool", "MaxPool"), _reduction("max")),
    "ReduceMin": _reduction("min"),
    "ReduceSum": _reduction("sum"),
    "ReduceL1": _reduction("sum", before="Abs"),
    "ReduceL2": _reduction("sum", before="Mul", after="Sqrt"),
    "ReduceSumSquare": _reduction("sum", before="Mul"),
    "ReduceLogSum": _reduction("sum", after="Log"),
    "GlobalLpPool": _global_lp_pool,
    f"{CONTRIB}.QLinearGlobalAveragePool": _quantized_mean,
    "DynamicQuantizeLinear": _dynamic_quantization,
    "InstanceNormalization": _channel_normalization,
    "GroupNormalization": _channel_normalization,
    "LayerNormalization": _layer_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "RMSNormalization": _rms_normalization,
}
_FOR_INTEGERS = ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", f"{CONTRIB}.QLinearGlobalAveragePool")
