"""Matrix products and attention."""

import math

import numpy as np

from ...layout.intervals import Interval, Intervals
from ..areas import Spans
from ..graph.builder import TileBuilder
from ..graph.nodes import CONTRIB, Node
from ..value_info import ValueInfo
from .aligned import Elementwise
from .base import SUM, Rule, Sources, each


class MatMul(Elementwise):
    """Gemm and MatMul. The channel modes cut their weights as they do a convolution's."""

    obstacle = "each result sums over all of that dimension"
    right, bias = 1, 2
    """The positions of the second matrix and of the addend."""

    def sources(self, dim: int) -> Sources | None:
        left, right = len(self.input(0).shape), len(self.input(self.right).shape)
        if min(left, right) < 2:
            return None
        a, b = self.node.get("transA", 0), self.node.get("transB", 0)
        if dim == SUM:
            return {0: left - 1 - a, self.right: right - 2 + b}
        bias = self._broadcast(dim, [self.bias] if self.node.input(self.bias) else [])
        back = dim - len(self.output.shape)
        if back < -2:
            return self._broadcast(dim, (0, self.right))
        return ({0: left - 2 + a} if back == -2 else {self.right: right - 1 - b}) | bias

    def broadcasts(self, dim: int, position: int) -> bool:
        return dim != SUM and super().broadcasts(dim, position)

    def natural_dim(self, mode: str) -> int | None:
        last = len(self.output.shape) - 1
        if not self.values.is_constant(self.node.inputs[self.right]) or not self.cut(last):
            return None
        return {"CIN": SUM if self.cut(SUM) else last, "COUT": last}.get(mode)

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        once = {"beta": 0.0} if spans.get(SUM, (0, 0))[0] and self.node.input(self.bias) else {}
        return tile.repeat(self.node, self.taken(tile, spans), **once)

    @property
    def work(self) -> float:
        return math.prod(self.output.shape) * self.input(0).shape[-2 if self.node.get("transA") else -1]


class FusedMatMul(MatMul):
    """A product with an activation or a quantisation, which addends can't go through one by one."""

    def infer(self) -> list[ValueInfo] | None:
        node = self.node
        self.right, self.bias, self._by_column, typed = _FUSED[node.op]
        floats = {
            side: ValueInfo(
                self.input(at).shape[:: -1 if node.get(f"trans{side}") else 1], np.dtype(np.float32)
            )
            for side, at in (("A", 0), ("B", self.right))
        }
        if not (plain := self.values.inferred(Node.of(node, "MatMul", list(floats), node.outputs), floats)):
            return None
        dtype = self.input(typed).dtype if typed is not None and node.input(typed) else np.dtype(np.float32)
        return [ValueInfo(plain[0].shape, np.dtype(np.int32) if node.op == "MatMulInteger" else dtype)]

    def sources(self, dim: int) -> Sources | None:
        if dim == SUM or (sources := super().sources(dim)) is None:
            return None
        return sources | self._broadcast(dim, filter(self.node.input, self._by_column))


# The positions of the second matrix, the addend, the inputs that may have a number for each column, and the
# input that has the output's dtype. No operator has a ninety-ninth input.
_FUSED: dict[str, tuple[int, int, tuple[int, ...], int | None]] = {
    "MatMulInteger": (1, 99, (3,), None),
    "QLinearMatMul": (3, 99, (4, 5), 7),
    f"{CONTRIB}.QGemm": (3, 6, (4, 5), 8),
    f"{CONTRIB}.FusedGemm": (1, 2, (), 0),
}


class Attention(Rule):
    """Attention, whose inputs are (batch, heads, sequence, size), or else (batch, sequence, heads x size)."""

    obstacle = "it can be cut only along its batch or its heads"

    def infer(self) -> list[ValueInfo] | None:
        written, query = super().infer(), self.input(0).shape
        self._is_packed = len(query) == 3
        self._heads = self.node.get("q_num_heads") if self._is_packed else query[1]
        # Query heads that share their keys and values stay together.
        self._groups = self.node.get("kv_num_heads") if self._is_packed else self.input(1).shape[1]
        return written

    def sources(self, dim: int) -> Sources | None:
        given = [position for position, name in enumerate(self.node.inputs) if name and position != _MASK]
        masked = len(self.input(_MASK).shape) if self.node.input(_MASK) else 0
        if dim == 0:
            return dict.fromkeys(given + [_MASK] * (masked == 4), 0)
        are_alike = len(self.node.writes) == 1 or (not self._is_packed and self._heads == self._groups)
        if dim != 1 + self._is_packed or not are_alike:
            return None
        sources = {position: dim if position < _MASK else 1 for position in given if position < _LENGTHS}
        return sources | ({_MASK: masked - 3} if masked > 2 else {})

    def broadcasts(self, dim: int, position: int) -> bool:
        return position == _MASK and self.input(_MASK).shape[(self.cut(dim) or {})[_MASK]] == 1

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        if dim == 0 or self.broadcasts(dim, position):
            return super().rows(dim, position, span)
        return (self._scaled(dim, span, self.input(position).shape[(self.cut(dim) or {})[position]]),)

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        if (dim := 1 + self._is_packed) not in spans:
            return super().emit(tile, spans)
        first, last = self._scaled(dim, spans[dim], self._groups)
        counts = {"kv_num_heads": last - first, "q_num_heads": (last - first) * self._heads // self._groups}
        changes = {name: count for name, count in counts.items() if self.node.get(name)}
        result, *others = tile.repeat(self.node, self.taken(tile, spans), **changes)
        made = {**spans, dim: self._scaled(dim, spans[dim], self.extent(dim))}
        return [tile.crop(result, self.output.box(made), self.output.box(spans)), *others]

    @property
    def work(self) -> float:
        return super().work + self._scores() * 2 * math.prod(self.output.shape) / self._queries()

    @property
    def scratch(self) -> int:
        return self._scores() * self.output.dtype.itemsize

    def _queries(self) -> int:
        return int(self.output.shape[0] * self._heads * self.output.shape[-2])

    def _scores(self) -> int:
        keys = (self.input(position).shape[-2] for position in (1, _PAST) if self.node.input(position))
        return self._queries() * sum(keys)

    def _scaled(self, dim: int, span: Interval, extent: int) -> Interval:
        """Return the whole groups of heads that `span` touches, in a dimension of `extent` for all heads."""
        size, unit = self.extent(dim) // self._groups, extent // self._groups
        return span[0] // size * unit, -(-span[1] // size) * unit


_MASK, _PAST, _LENGTHS = 3, 4, 6


class ContribAttention(Rule):
    """The attention that ONNX Runtime's optimiser writes, on (batch, sequence, size) and without a cache."""

    obstacle = "it can be cut only along its batch"

    def infer(self) -> list[ValueInfo] | None:
        node, (shape, dtype) = self.node, self.input(0)
        self._projects = node.op.endswith(".Attention")
        self._batched: range = range(1 if self._projects else 3)
        self._mask: int = 3 if self._projects else 4
        has_cache = len(node.writes) > 1 or any(node.inputs[6:]) or (self._projects and node.input(4))
        if has_cache or not all(node.input(at) and len(self.input(at).shape) == 3 for at in self._batched):
            return None
        if self._projects:
            size = (node.get("qkv_hidden_sizes") or [self.input(1).shape[-1] // 3])[-1]
        else:
            size = self.input(2).shape[-1]
        return [ValueInfo((*shape[:2], size), dtype)]

    def sources(self, dim: int) -> Sources | None:
        mask, bias = (self.input(at).shape[:1] if self.node.input(at) else () for at in (self._mask, 5))
        batch = self.output.shape[:1]
        if dim or mask not in ((), batch):  # a mask may list the batch's starts after its ends
            return None
        return dict.fromkeys((*self._batched, *[self._mask] * bool(mask), *[5] * (bias == batch)), 0)

    @property
    def work(self) -> float:
        projections = math.prod(self.input(1).shape) * self._projects * math.prod(self.output.shape[:2])
        return super().work + projections + 2 * math.prod(self.output.shape) * self._keys()

    @property
    def scratch(self) -> int:
        scores = math.prod(self.output.shape[:2]) * self.node.get("num_heads") * self._keys()
        return int(scores * self.output.dtype.itemsize + 3 * self.output.nbytes)

    def _keys(self) -> int:
        return self.input(self._batched[-1]).shape[1]


RULES: dict[str, type[Rule]] = {
    **each("Gemm MatMul", MatMul),
    **each(" ".join(_FUSED), FusedMatMul),
    **each("Attention MultiHeadAttention", ContribAttention, CONTRIB),
    "Attention": Attention,
}
