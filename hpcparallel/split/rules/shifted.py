"""Operators that move rows without mixing them."""

import math

import numpy as np
from numpy.typing import NDArray

from ...layout.boxes import shape_of
from ...layout.intervals import Interval, Intervals, clamp, merged
from ...layout.placement import Box
from ..areas import WHOLE, Spans, area_of
from ..graph.builder import TileBuilder
from ..graph.nodes import CONTRIB, Node
from ..value_info import ValueInfo
from .base import Rule, Sources

# ONNX Runtime takes these ends of a Slice for the far end, even where it steps backwards.
_TO_THE_END = (2**31 - 1, 2**63 - 1)


class Concat(Rule):
    def sources(self, dim: int) -> Sources | None:
        return dict.fromkeys(self._parts(), dim)

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        if dim != self._axis():
            return (span,)
        before = sum(self.input(earlier).shape[dim] for earlier in self._parts() if earlier < position)
        return merged([(max(span[0] - before, 0), min(span[1] - before, self.input(position).shape[dim]))])

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        if not spans:
            return super().emit(tile, spans)
        return [tile.join(list(self._taken_parts(tile, spans).values()), self._axis())]

    def _parts(self) -> range:
        """Return the positions of the tensors that are joined."""
        return range(len(self.node.inputs))

    def _taken_parts(self, tile: TileBuilder, spans: Spans) -> dict[int, str]:
        return {
            position: tile.take(self.node.inputs[position], box)
            for position in self._parts()
            if self.input(position).nbytes
            for box in self.boxes(position, spans)
        }

    def _axis(self) -> int:
        return int(self.node.get("axis")) % len(self.input(self._parts()[0]).shape)


class QLinearConcat(Concat):
    """Its inputs are the result's scale and zero point, and then each tensor with its own."""

    def infer(self) -> list[ValueInfo] | None:
        parts = {str(position): self.input(position) for position in self._parts()}
        plain = Node.of(self.node, "Concat", list(parts), self.node.outputs, axis=self.node.get("axis"))
        return self.values.inferred(plain, parts)

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        names = self.node.inputs
        inputs = list(map(tile.take, names[:2]))
        for position, local in self._taken_parts(tile, spans).items():
            inputs += [local, *map(tile.take, names[position + 1 : position + 3])]
        if len(inputs) > 5:
            return tile.repeat(self.node, inputs)
        # ONNX Runtime wants at least two tensors, but one must still be requantised.
        nothing = tile.add("Slice", inputs[2], *map(tile.literal, ([0], [0], [self._axis()])))
        return tile.repeat(self.node, [*inputs, nothing, *inputs[3:]])

    def _parts(self) -> range:
        return range(2, len(self.node.inputs), 3)


class Slice(Rule):
    def infer(self) -> list[ValueInfo] | None:
        super().infer()  # this checks the parameters
        shape, dtype = self.input(0)
        return [ValueInfo(tuple(len(self._kept(dim)) for dim in range(len(shape))), dtype)]

    def sources(self, dim: int) -> Sources | None:
        return {0: dim}

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        kept = self._kept(dim)[slice(*span)]
        return ((min(kept[0], kept[-1]), max(kept[0], kept[-1]) + 1),)

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        if not spans:
            return super().emit(tile, spans)
        dims = range(len(self.output.shape))
        box = tuple(self.rows(dim, 0, rows)[0] for dim, rows in enumerate(self.output.box(spans)))
        local = tile.take(self.node.inputs[0], box)
        steps = [self._kept(dim).step for dim in dims]
        if set(steps) == {1}:
            return [local]
        far = np.iinfo(np.int64).max
        starts, ends = (
            [0 if step > 0 else -1 for step in steps],
            [far if step > 0 else -far for step in steps],
        )
        return [tile.add("Slice", local, *map(tile.literal, (starts, ends, list(dims), steps)))]

    def _kept(self, dim: int) -> range:
        shape, starts = self.input(0).shape, self.parameter(1, "starts") or []
        axes = [axis % len(shape) for axis in self.parameter(3, "axes") or range(len(starts))]
        if dim not in axes or not shape[dim]:
            return range(shape[dim])
        at, extent = axes.index(dim), shape[dim]
        start, end = starts[at], (self.parameter(2, "ends") or [])[at]
        step = (self.parameter(4) or [1] * len(axes))[at]
        if end in _TO_THE_END:
            end = extent if step > 0 else -extent - 1
        start, end = (index + extent * (index < 0) for index in (start, end))
        if step > 0:
            return range(clamp(start, 0, extent), clamp(end, 0, extent), step)
        return range(clamp(start, 0, extent - 1), clamp(end, -1, extent - 1), step)


class Tile(Rule):
    def sources(self, dim: int) -> Sources | None:
        return {0: dim}

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        extent = self.input(0).shape[dim]
        start = span[0] % extent
        stop = start + span[1] - span[0]
        return merged([(start, min(stop, extent)), (0, min(stop - extent, extent))])

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        shape = self.input(0).shape
        rows = {dim: np.arange(*span) % shape[dim] for dim, span in spans.items()}
        local = tile.pick(self.node.inputs[0], self.needed(0, area_of(spans)) or WHOLE, rows)
        repeats = [1 if dim in spans else count for dim, count in enumerate(self.parameter(1) or ())]
        return tile.repeat(self.node, [local, tile.literal(repeats)]) if set(repeats) - {1} else [local]


class Pad(Rule):
    """Padding. Negative pads crop first, and what is left is then extended."""

    has_neighbours = True
    obstacle = "it pads a tensor that has no elements"

    def infer(self) -> list[ValueInfo] | None:
        shape, pads = self.input(0).shape, self.parameter(1, "pads") or []
        axes = self.parameter(3) or range(len(shape))
        if len(pads) != 2 * len(axes) or not all(-len(shape) <= axis < len(shape) for axis in axes):
            raise self.unfit(f"its pads {pads} don't match axes {list(axes)}")
        self.mode = self.node.get("mode", "constant")
        self.heads, self.tails = [0] * len(shape), [0] * len(shape)
        for place, axis in enumerate(axes):
            self.heads[axis], self.tails[axis] = pads[place], pads[len(axes) + place]
        padded = tuple(map(sum, zip(shape, self.heads, self.tails, strict=True)))
        for dim, extent in enumerate(padded):
            start, stop = self._inside(dim)
            widest = max(self.heads[dim], self.tails[dim], 0)
            least = {"constant": 0, "reflect": widest + 1}.get(self.mode, 1)
            if extent < 0 or (widest and max(stop - start, 0) < least):
                raise self.unfit(f"dimension {dim} is too short for pads {pads} in mode {self.mode}")
        return [ValueInfo(padded, self.input(0).dtype)]

    def sources(self, dim: int) -> Sources | None:
        return {0: dim} if self.input(0).nbytes else None

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        start, stop = self._inside(dim)
        first, last = span[0] - self.heads[dim], span[1] - self.heads[dim]
        if self.mode == "constant":  # a span that is all padding still reads one row, for its shape
            first = clamp(clamp(first, start, stop - 1), 0, self.input(0).shape[dim] - 1)
            return ((first, max(min(last, stop), first + 1)),)
        outside = np.r_[first : min(last, start), max(first, stop) : last]
        copied = ((row, row + 1) for row in self._origins(dim, outside).tolist())
        return merged([(max(first, start), min(last, stop)), *copied])

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        if not spans:
            return super().emit(tile, spans)
        area = self.needed(0, area_of(spans)) or WHOLE
        heads, tails, made, picked = list(self.heads), list(self.tails), dict(spans), {}
        for dim, span in spans.items():
            (start, stop), (first, last) = self._inside(dim), (end - self.heads[dim] for end in span)
            heads[dim] = tails[dim] = 0
            if self.mode != "constant":
                picked[dim] = self._origins(dim, np.arange(first, last))
            elif max(first, start) < min(last, stop):
                heads[dim], tails[dim] = area[dim][0][0] - first, last - area[dim][0][1]
            else:
                heads[dim], made[dim] = last - first, (span[0], span[1] + 1)
        local = tile.pick(self.node.inputs[0], area, picked)
        if any(pads := heads + tails) and tile.opset < 11:
            (local,) = tile.repeat(self.node, [local], pads=pads)
        elif any(pads):
            (local,) = tile.repeat(self.node, [local, tile.literal(pads), tile.take(self.node.input(2))])
        return [tile.crop(local, self.output.box(made), self.output.box(spans))]

    def _inside(self, dim: int) -> Interval:
        return max(-self.heads[dim], 0), self.input(0).shape[dim] + min(self.tails[dim], 0)

    def _origins(self, dim: int, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the input row that each of `rows` is a copy of. They may lie outside the input."""
        start, stop = self._inside(dim)
        if self.mode == "wrap":
            return start + (rows - start) % (stop - start)
        if self.mode == "edge":
            return np.clip(rows, start, stop - 1)
        return np.where(rows < start, 2 * start - rows, np.where(rows < stop, rows, 2 * stop - 2 - rows))


class Regrouping(Rule):
    """An operator that makes several output rows from each input row, or the other way round."""

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        old, new = self._extents(dim)
        return ((span[0] * old // new, -(-span[1] * old // new)),)

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        made = {}
        for dim, span in spans.items():
            (old, new), ((start, stop),) = self._extents(dim), self.rows(dim, 0, span)
            made[dim] = start * new // old, stop * new // old
        local = self._regrouped(tile, self.taken(tile, spans), box := self.output.box(made))
        return [tile.crop(local, box, self.output.box(spans))]

    def _regrouped(self, tile: TileBuilder, inputs: list[str], made: Box) -> str:
        return tile.repeat(self.node, inputs)[0]

    def _extents(self, dim: int) -> tuple[int, int]:
        return self.input(0).extent((self.cut(dim) or {})[0]), self.extent(dim)


class Shuffle(Regrouping):
    """DepthToSpace and SpaceToDepth."""

    obstacle = "it moves channels to or from the rows"

    def sources(self, dim: int) -> Sources | None:
        return None if dim == 1 else {0: dim}


class Reshape(Regrouping):
    """A change of shape.

    A cut carries over to a dimension that starts at the same place in the flat order.
    """

    obstacle = "it spreads that dimension's rows over the result"

    def sources(self, dim: int) -> Sources | None:
        old, new = self.input(0).shape, self.output.shape
        for source, extent in enumerate(old):
            fewer, more = sorted((extent, new[dim]))
            nests = fewer == more or (fewer > 1 and not more % fewer)
            if nests and math.prod(old[:source]) == math.prod(new[:dim]):
                return {0: source}
        return None

    def _regrouped(self, tile: TileBuilder, inputs: list[str], made: Box) -> str:
        return tile.add("Reshape", inputs[0], tile.literal(shape_of(made)))


RULES: dict[str, type[Rule]] = {
    "Concat": Concat,
    "DepthToSpace": Shuffle,
    "Pad": Pad,
    "Slice": Slice,
    "SpaceToDepth": Shuffle,
    "Tile": Tile,
    f"{CONTRIB}.QLinearConcat": QLinearConcat,
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), Reshape),
}
