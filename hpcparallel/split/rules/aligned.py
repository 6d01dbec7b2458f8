"""Operators whose output rows come from the same rows of their inputs."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from ...layout.boxes import shape_of
from ..areas import Spans
from ..graph.builder import TileBuilder
from ..graph.nodes import CONTRIB
from ..value_info import ValueInfo
from .base import Rule, Sources, each

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh
    ThresholdedRelu Where Xor
"""
_CONTRIB_ELEMENTWISE = """
    BiasGelu FastGelu Gelu QuickGelu QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearWhere
"""
_REDUCED = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
REDUCTIONS = [f"Reduce{name}" for name in _REDUCED.split()]


class Elementwise(Rule):
    def sources(self, dim: int) -> Sources | None:
        return self._broadcast(dim, (position for position, name in enumerate(self.node.inputs) if name))

    def broadcasts(self, dim: int, position: int) -> bool:
        return self.input(position).extent((self.cut(dim) or {})[position]) != self.extent(dim)

    def _broadcast(self, dim: int, positions: Iterable[int]) -> Sources:
        back = dim - len(self.output.shape)
        sources = {position: len(self.input(position).shape) + back for position in positions}
        return {position: source for position, source in sources.items() if source >= 0}


class ContribElementwise(Elementwise):
    """One of ONNX Runtime's own operators, whose shapes ONNX can't infer."""

    def infer(self) -> list[ValueInfo] | None:
        try:
            shape = np.broadcast_shapes(*(self.values[name].shape for name in self.node.reads))
        except ValueError:
            raise self.unfit("they can't be broadcast together") from None
        return [ValueInfo(shape, self.input(self.node.op.endswith("Where")).dtype)]


class Dropout(Elementwise):
    obstacle = "it draws random numbers"

    def sources(self, dim: int) -> Sources | None:
        return {0: dim} if self.is_repeatable else None

    @property
    def is_repeatable(self) -> bool:
        return not any(self.parameter(2) or ())


class Quantization(Rule):
    obstacle = "it is quantised in blocks"

    def sources(self, dim: int) -> Sources | None:
        if self.node.get("block_size"):
            return None
        by_row = self.node.get("axis", 1) % len(self.output.shape) == dim
        return {0: dim, 1: 0, 2: 0} if by_row and self.input(1).shape == (self.extent(dim),) else {0: dim}


class ContribQuantization(Quantization):
    """The same for 16-bit integers, in operator sets before 21."""

    def infer(self) -> list[ValueInfo] | None:
        typed = 1 if self.node.op.endswith("DequantizeLinear") else 2
        dtype = self.input(typed).dtype if self.node.input(typed) else np.dtype(np.uint8)
        return [ValueInfo(self.input(0).shape, dtype)] if dtype.isbuiltin == 1 else None


class DynamicQuantization(Rule):
    obstacle = "its scale comes from all of the tensor"


class Normalization(Rule):
    """A normalization, whose other inputs have one number for each channel."""

    obstacle = "its statistics span that dimension"

    def spans(self, dim: int) -> bool:
        """Return whether its statistics span a dimension."""
        raise NotImplementedError

    def sources(self, dim: int) -> Sources | None:
        if self.spans(dim):
            return None
        return {0: dim} | (dict.fromkeys(range(1, len(self.node.inputs)), 0) if dim == 1 else {})


class BatchNormalization(Normalization):
    def spans(self, dim: int) -> bool:
        node = self.node
        return bool(len(node.writes) != 1 or node.get("training_mode") or not node.get("spatial", 1))


class GroupNormalization(Normalization):
    def spans(self, dim: int) -> bool:
        return dim >= 1

    def infer(self) -> list[ValueInfo] | None:
        return [self.input(0)]  # onnx 1.22 and earlier infer no shape for it

    @property
    def scratch(self) -> int:
        # ONNX Runtime has no kernel for this one, and writes it out as several operators.
        return self.output.nbytes


class InstanceNormalization(Normalization):
    def spans(self, dim: int) -> bool:
        return dim >= 2

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        if len(shape := shape_of(self.output.box(spans))) <= 5:
            return super().emit(tile, spans)
        # The groups of a volume's channels make six dimensions, and cuDNN takes five.
        local, *weights = self.taken(tile, spans)
        (local,) = tile.repeat(self.node, [tile.add("Reshape", local, tile.literal([0, 0, -1])), *weights])
        return [tile.add("Reshape", local, tile.literal(shape))]


class AlongAxes(Elementwise):
    """An operator that works along some axes, and treats the others element by element."""

    obstacle = "each result depends on all of that dimension"

    def sources(self, dim: int) -> Sources | None:
        if dim in self.axes:
            return None
        return self._broadcast(dim, [0]) if self.node.op == "Split" else super().sources(dim)

    @property
    def axes(self) -> Collection[int]:
        op, ndim = self.node.op, len(self.input(0).shape)
        flattens = op.endswith("max") and self.node.get("opset", self.values.graph.opset) < 13
        default = {"Split": 0, "LRN": 1}.get(op, 1 if flattens else -1)
        axis = self.node.get("axis", default) % ndim
        return range(axis, ndim) if flattens or op in ("LayerNormalization", "RMSNormalization") else [axis]


class MeanVarianceNormalization(AlongAxes):
    def infer(self) -> list[ValueInfo] | None:
        return [self.input(0)]  # ONNX's own inference fails unless `axes` is given

    @property
    def axes(self) -> Collection[int]:
        ndim = len(self.input(0).shape)
        default = range(4) if self.node.get("across_channels") else (0, 2, 3)
        return sorted({axis % ndim for axis in self.node.get("axes") or default if axis < ndim})


class QLinearSoftmax(AlongAxes):
    def infer(self) -> list[ValueInfo] | None:
        return [self.input(0)]

    def sources(self, dim: int) -> Sources | None:
        return None if dim in self.axes else {0: dim}


class Reduce(Rule):
    obstacle = "each result depends on all of that dimension"

    @property
    def axes(self) -> list[int]:
        """The dimensions of the input that are reduced."""
        node, ndim = self.node, len(self.input(0).shape)
        if "Global" in node.op:
            return list(range(1, ndim - 1) if node.get("channels_last") else range(2, ndim))
        axes = [node.get("axis", 0)] if node.op.startswith("Arg") else self.parameter(1, "axes")
        if axes is None:
            return [] if node.get("noop_with_empty_axes") else list(range(ndim))
        return sorted({axis % ndim for axis in axes})

    def sources(self, dim: int) -> Sources | None:
        ndim, axes = len(self.input(0).shape), self.axes
        if len(self.output.shape) < ndim:
            return {0: [source for source in range(ndim) if source not in axes][dim]}
        return None if dim in axes else {0: dim}

    @property
    def work(self) -> float:
        return super().work * math.prod(self.input(0).shape) / math.prod(self.output.shape)


class QLinearGlobalAveragePool(Reduce):
    def infer(self) -> list[ValueInfo] | None:
        shape, dtype = self.input(0)
        return [ValueInfo(tuple(1 if dim in self.axes else n for dim, n in enumerate(shape)), dtype)]


class Transpose(Rule):
    def sources(self, dim: int) -> Sources | None:
        return {0: self.node.get("perm", range(len(self.output.shape))[::-1])[dim]}


class Expand(Elementwise):
    def sources(self, dim: int) -> Sources | None:
        return self._broadcast(dim, [0] if self.node.op == "Expand" else [])

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        shape = tile.literal(shape_of(self.output.box(spans)))
        return tile.repeat(self.node, [*self.taken(tile, spans)[:-1], shape])


class Gather(Rule):
    obstacle = "it picks rows of that dimension"

    def sources(self, dim: int) -> Sources | None:
        axis, added = self.node.get("axis", 0) % len(self.input(0).shape), len(self.input(1).shape)
        if not axis <= dim < axis + added:
            return {0: dim if dim < axis else dim - added + 1}
        # A cut along fixed indices would only bring all of the data to every rank.
        data, indices = map(self.values.is_constant, self.node.inputs)
        return None if indices and not data else {1: dim - axis}


RULES: dict[str, type[Rule]] = {
    **each(_ELEMENTWISE, Elementwise),
    **each(_CONTRIB_ELEMENTWISE, ContribElementwise, CONTRIB),
    **each("QuantizeLinear DequantizeLinear", Quantization),
    **each("QuantizeLinear DequantizeLinear", ContribQuantization, CONTRIB),
    **each("Softmax LogSoftmax Hardmax LRN LpNormalization Split", AlongAxes),
    **each("LayerNormalization RMSNormalization", AlongAxes),
    **each("QLinearSoftmax", QLinearSoftmax, CONTRIB),
    **each(f"ArgMax ArgMin GlobalAveragePool GlobalMaxPool GlobalLpPool {' '.join(REDUCTIONS)}", Reduce),
    **each("QLinearGlobalAveragePool", QLinearGlobalAveragePool, CONTRIB),
    **each("Expand ConstantOfShape", Expand),
    "BatchNormalization": BatchNormalization,
    "Dropout": Dropout,
    "DynamicQuantizeLinear": DynamicQuantization,
    "Gather": Gather,
    "GroupNormalization": GroupNormalization,
    "InstanceNormalization": InstanceNormalization,
    "MeanVarianceNormalization": MeanVarianceNormalization,
    "Transpose": Transpose,
}
