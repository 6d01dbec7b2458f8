"""Operators that move rows without mixing them."""

import math

import numpy as np
from numpy.typing import NDArray

from ...layout.boxes import shape_of
from ...layout.intervals import Interval, Intervals, clamp, merged
from ...layout.placement import Box
from ..graph.builder import TileBuilder
from ..value_info import ValueInfo
from .base import Rule, Sources


class Concat(Rule):
    def sources(self, dim: int) -> Sources | None:
        return dict.fromkeys(range(len(self.node.inputs)), dim)

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        if dim != self._axis():
            return (span,)
        before = sum(self.input(earlier).shape[dim] for earlier in range(position))
        return merged([(max(span[0] - before, 0), min(span[1] - before, self.input(position).shape[dim]))])

    def emit(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        if dim is None:
            return super().emit(tile, dim, span)
        parts = [
            tile.take(name, self.values[name].box(dim, rows))
            for position, name in enumerate(self.node.inputs)
            for rows in self.rows(dim, position, span)
            if self.values[name].nbytes
        ]
        return [tile.join(parts, self._axis())]

    def _axis(self) -> int:
        return int(self.node.get("axis")) % len(self.output.shape)


class Slice(Rule):
    def sources(self, dim: int) -> Sources | None:
        return {0: dim}

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        kept = self._kept(dim)[slice(*span)]
        return ((min(kept[0], kept[-1]), max(kept[0], kept[-1]) + 1),)

    def emit(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        if dim is None:
            return super().emit(tile, dim, span)
        dims = range(len(self.output.shape))
        box = tuple(self.rows(each, 0, rows)[0] for each, rows in enumerate(self.output.box(dim, span)))
        local = tile.take(self.node.inputs[0], box)
        steps = [self._kept(each).step for each in dims]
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
        if dim not in axes:
            return range(shape[dim])
        start, step = starts[axes.index(dim)], (self.parameter(4) or [1] * len(axes))[axes.index(dim)]
        start = clamp(start + shape[dim] * (start < 0), 0, shape[dim] - 1)
        return range(start, start + step * self.output.shape[dim], step)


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

    def emit(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        if dim is None:
            return super().emit(tile, dim, span)
        name, rows = self.node.inputs[0], self.rows(dim, 0, span)
        first, last = span[0] - self.heads[dim], span[1] - self.heads[dim]
        heads, tails, made = list(self.heads), list(self.tails), span
        heads[dim] = tails[dim] = 0
        if self.mode != "constant":
            local = tile.pick(name, dim, rows, self._origins(dim, np.arange(first, last)))
        else:
            local = tile.take(name, self.input(0).box(dim, rows[0]))
            start, stop = self._inside(dim)
            if max(first, start) < min(last, stop):
                heads[dim], tails[dim] = rows[0][0] - first, last - rows[0][1]
            else:
                heads[dim], made = last - first, (span[0], span[1] + 1)
        if any(pads := heads + tails) and tile.opset < 11:
            (local,) = tile.repeat(self.node, [local], pads=pads)
        elif any(pads):
            (local,) = tile.repeat(self.node, [local, tile.literal(pads), tile.take(self.node.input(2))])
        return [tile.crop(local, self.output.box(dim, made), self.output.box(dim, span))]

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

    def emit(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        made = span
        if dim is not None:
            (old, new), ((start, stop),) = self._extents(dim), self.rows(dim, 0, span)
            made = start * new // old, stop * new // old
        local = self._regrouped(tile, self.taken(tile, dim, span), box := self.output.box(dim, made))
        return [tile.crop(local, box, self.output.box(dim, span))]

    def _regrouped(self, tile: TileBuilder, inputs: list[str], made: Box) -> str:
        return tile.repeat(self.node, inputs)[0]

    def _extents(self, dim: int) -> tuple[int, int]:
        _, _, source = self.reads(dim)[0]
        return self.input(0).extent(source), self.extent(dim)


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
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), Reshape),
}
