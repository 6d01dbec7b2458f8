"""Operators whose output rows come from the same rows of their inputs."""

import math
from collections.abc import Collection, Iterable

from ...layout.boxes import shape_of
from ...layout.intervals import Interval
from ..graph.builder import TileBuilder
from .base import SUM, Rule, Sources

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh
    ThresholdedRelu Where Xor
"""
_REDUCED = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
REDUCTIONS = [f"Reduce{name}" for name in _REDUCED.split()]


class Elementwise(Rule):
    def sources(self, dim: int) -> Sources | None:
        return self._broadcast(dim, (position for position, name in enumerate(self.node.inputs) if name))

    def broadcasts(self, dim: int, position: int) -> bool:
        source = next(source for each, _, source in self.reads(dim) if each == position)
        return self.input(position).extent(source) != self.extent(dim)

    def _broadcast(self, dim: int, positions: Iterable[int]) -> Sources:
        back = dim - len(self.output.shape)
        sources = {position: len(self.input(position).shape) + back for position in positions}
        return {position: source for position, source in sources.items() if source >= 0}


class Dropout(Elementwise):
    obstacle = "it draws random numbers"

    def sources(self, dim: int) -> Sources | None:
        return None if any(self.parameter(2) or ()) else {0: dim}


class Quantization(Rule):
    obstacle = "it is quantised in blocks"

    def sources(self, dim: int) -> Sources | None:
        if self.node.get("block_size"):
            return None
        by_row = self.node.get("axis", 1) % len(self.output.shape) == dim
        return {0: dim, 1: 0, 2: 0} if by_row and self.input(1).shape == (self.extent(dim),) else {0: dim}


class Normalization(Rule):
    """A normalization, whose other inputs have one number for each channel."""

    obstacle = "its statistics span that dimension"

    def sources(self, dim: int) -> Sources | None:
        node = self.node
        if node.op == "BatchNormalization":
            is_free = len(node.writes) == 1 and not node.get("training_mode") and node.get("spatial", 1)
        else:
            is_free = dim < {"InstanceNormalization": 2, "GroupNormalization": 1}[node.op]
        if not is_free:
            return None
        return {0: dim} | (dict.fromkeys(range(1, len(node.inputs)), 0) if dim == 1 else {})


class AlongAxes(Elementwise):
    """An operator that works along some axes, and treats the others element by element."""

    obstacle = "each result depends on all of that dimension"

    def sources(self, dim: int) -> Sources | None:
        if dim in self._axes():
            return None
        return self._broadcast(dim, [0]) if self.node.op == "Split" else super().sources(dim)

    def _axes(self) -> Collection[int]:
        op, ndim = self.node.op, len(self.output.shape)
        flattens = op.endswith("max") and self.values.graph.opset < 13
        default = {"Split": 0, "LRN": 1}.get(op, 1 if flattens else -1)
        axis = self.node.get("axis", default) % ndim
        return range(axis, ndim) if flattens or op in ("LayerNormalization", "RMSNormalization") else [axis]


class Reduce(Rule):
    obstacle = "each result depends on all of that dimension"

    def sources(self, dim: int) -> Sources | None:
        node, ndim = self.node, len(self.input(0).shape)
        if node.op.startswith("Global"):
            return {0: dim} if dim < 2 else None
        axes = [node.get("axis", 0)] if node.op.startswith("Arg") else self.parameter(1, "axes")
        if axes is None:
            return {0: dim} if node.get("noop_with_empty_axes") else None
        kept = sorted(set(range(ndim)) - {axis % ndim for axis in axes})
        if len(self.output.shape) < ndim:
            return {0: kept[dim]}
        return {0: dim} if dim in kept else None

    @property
    def work(self) -> float:
        return super().work * math.prod(self.input(0).shape) / math.prod(self.output.shape)


class Transpose(Rule):
    def sources(self, dim: int) -> Sources | None:
        return {0: self.node.get("perm", range(len(self.output.shape))[::-1])[dim]}


class Expand(Elementwise):
    def sources(self, dim: int) -> Sources | None:
        return self._broadcast(dim, [0] if self.node.op == "Expand" else [])

    def emit(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        shape = tile.literal(shape_of(self.output.box(dim, span)))
        return tile.repeat(self.node, [*self.taken(tile, dim, span)[:-1], shape])


class Gather(Rule):
    obstacle = "it picks rows of that dimension"

    def sources(self, dim: int) -> Sources | None:
        axis, added = self.node.get("axis", 0) % len(self.input(0).shape), len(self.input(1).shape)
        if axis <= dim < axis + added:
            return None
        return {0: dim if dim < axis else dim - added + 1}


class MatMul(Elementwise):
    """Gemm and MatMul. The channel modes cut their weights as they do a convolution's."""

    obstacle = "each result sums over all of that dimension"

    def sources(self, dim: int) -> Sources | None:
        left, right = len(self.input(0).shape), len(self.input(1).shape)
        if min(left, right) < 2:
            return None
        a, b = self.node.get("transA", 0), self.node.get("transB", 0)
        if dim == SUM:
            return {0: left - 1 - a, 1: right - 2 + b}
        bias = self._broadcast(dim, [2] if self.node.input(2) else [])
        back = dim - len(self.output.shape)
        if back < -2:
            return self._broadcast(dim, (0, 1))
        return ({0: left - 2 + a} if back == -2 else {1: right - 1 - b}) | bias

    def natural_dim(self, mode: str) -> int | None:
        if not self.values.is_constant(self.node.inputs[1]) or not self.sources(SUM):
            return None
        return {"CIN": SUM, "COUT": len(self.output.shape) - 1}.get(mode)

    def emit(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        once = {"beta": 0.0} if dim == SUM and span[0] and self.node.input(2) else {}
        return tile.repeat(self.node, self.taken(tile, dim, span), **once)

    @property
    def work(self) -> float:
        return math.prod(self.output.shape) * self.input(0).shape[-2 if self.node.get("transA") else -1]


def _each(names: str, rule: type[Rule]) -> dict[str, type[Rule]]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, type[Rule]] = {
    **_each(_ELEMENTWISE, Elementwise),
    **_each("QuantizeLinear DequantizeLinear", Quantization),
    **_each("BatchNormalization InstanceNormalization GroupNormalization", Normalization),
    **_each("Softmax LogSoftmax Hardmax LRN LpNormalization Split", AlongAxes),
    **_each("LayerNormalization RMSNormalization", AlongAxes),
    **_each(f"ArgMax ArgMin GlobalAveragePool GlobalMaxPool GlobalLpPool {' '.join(REDUCTIONS)}", Reduce),
    **_each("Expand ConstantOfShape", Expand),
    **_each("Gemm MatMul", MatMul),
    "CastLike": Elementwise,
    "Dropout": Dropout,
    "Gather": Gather,
    "Transpose": Transpose,
}
