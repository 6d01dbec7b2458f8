"""Sliding windows, and pooling. Where ONNX Runtime departs from the ONNX standard, these follow it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...layout.intervals import Interval, Intervals, clamp
from ...layout.placement import Box
from ..areas import Spans
from ..graph.builder import TileBuilder
from ..graph.nodes import CONTRIB
from ..value_info import ValueInfo
from .base import Rule, Sources, dim_of, each

_LARGEST_LOCAL_WINDOW = 64  # in elements


class Axis(NamedTuple):
    """One spatial dimension of an operator. `reach` is the kernel's extent with its dilation."""

    extent: int
    reach: int
    stride: int
    head: int
    tail: int
    outputs: int


class AxisPart(NamedTuple):
    """The input `rows` and the pads with which an operator computes the output rows `made`."""

    rows: Interval
    head: int
    tail: int
    made: Interval


class Window(Rule):
    has_neighbours = True
    axes: list[Axis]

    def natural_dim(self, mode: str) -> int | None:
        return dim_of(mode, len(self.output.shape))

    def sources(self, dim: int) -> Sources | None:
        return {0: dim}

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        return (self._part(self.axes[dim - 2], span).rows if dim >= 2 else span,)

    def _measure(self, kernel: Sequence[int]) -> tuple[int, ...]:
        """Work out the axes, and return the output's spatial shape."""
        shape, count = self.input(0).shape, len(kernel)
        strides, dilations = (self.node.get(name) or [1] * count for name in ("strides", "dilations"))
        pads = self.node.get("pads") or [0] * 2 * count
        if (len(shape) - 2, len(strides), len(dilations), len(pads) / 2) != (count,) * 4:
            raise self.unfit(f"its kernel of shape {tuple(kernel)} needs an input of {count + 2} dimensions")
        self.padding = self.node.get("auto_pad") or "NOTSET"
        self.axes = []
        for at, size in enumerate(kernel):
            head, tail = (pads[at], pads[count + at]) if self.padding == "NOTSET" else (0, 0)
            axis = Axis(shape[2 + at], (size - 1) * dilations[at] + 1, strides[at], head, tail, 0)
            self.axes.append(self._complete(axis, at, size))
            if min(axis.extent, self.axes[-1].outputs) < 1:
                raise self.unfit(f"dimension {at + 2} is too short for a kernel that spans {axis.reach}")
        return tuple(axis.outputs for axis in self.axes)

    def _complete(self, axis: Axis, at: int, size: int) -> Axis:
        """Fill in automatic padding, and the number of outputs."""
        axis = self._padded(axis, axis.reach, skips_less=True)
        return axis._replace(outputs=(axis.extent + axis.head + axis.tail - axis.reach) // axis.stride + 1)

    def _padded(self, axis: Axis, reach: int, skips_less: bool = False) -> Axis:
        if not self.padding.startswith("SAME"):
            return axis
        # A stride longer than the kernel can make this negative. ONNX Runtime then skips about half as many
        # rows at the head, which it rounds differently for convolutions and for pooling.
        total = (axis.extent - 1) // axis.stride * axis.stride + reach - axis.extent
        head = math.trunc((total + (self.padding == "SAME_LOWER") + (skips_less and total < 0)) / 2)
        return axis._replace(head=head, tail=total - head)

    def _part(self, axis: Axis, span: Interval) -> AxisPart:
        # An operator can't run on padding alone, so a span that lies in it grows to the nearest real row.
        first = min(span[0], (axis.extent - 1 + axis.head) // axis.stride)
        start, stop = first * axis.stride - axis.head, (span[1] - 1) * axis.stride - axis.head + axis.reach
        rows = max(start, 0), clamp(stop, 1, axis.extent)
        last = first + (max(stop, 1) - start - axis.reach) // axis.stride + 1
        return AxisPart(rows, rows[0] - start, max(stop - rows[1], 0), (first, last))

    def _whole(self, axis: Axis) -> AxisPart:
        """Return the part for a dimension that isn't cut.

        Rows that the stride leaves over are kept, because cropping them would copy all the rest.
        """
        part = self._part(axis, (0, axis.outputs))
        is_harmless = axis.extent - part.rows[1] < axis.stride and not self.node.get("ceil_mode")
        return part._replace(rows=(part.rows[0], axis.extent)) if is_harmless and part.rows[1] > 1 else part

    def _parts(self, spans: Spans) -> list[AxisPart]:
        return [
            self._part(axis, spans[dim]) if dim in spans else self._whole(axis)
            for dim, axis in enumerate(self.axes, 2)
        ]

    def _padding_of(self, parts: list[AxisPart]) -> dict[str, Any]:
        return {"auto_pad": None, "pads": [part.head for part in parts] + [part.tail for part in parts]}

    def _made(self, parts: list[AxisPart], spans: Spans) -> Box:
        return (*self.output.box(spans)[:2], *(part.made for part in parts))

    def _cropped(self, tile: TileBuilder, local: str, parts: list[AxisPart], spans: Spans) -> str:
        return tile.crop(local, self._made(parts, spans), self.output.box(spans))


class Pooling(Window):
    def infer(self) -> list[ValueInfo] | None:
        if self.node.get("channels_last"):
            return None
        source = self.input(0)
        shape = (*source.shape[:2], *self._measure(self.node.get("kernel_shape")))
        return [ValueInfo(shape, source.dtype), ValueInfo(shape, np.dtype(np.int64))][: len(self.node.writes)]

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        parts = self._parts(spans)
        box = (*self.output.box(spans)[:2], *(part.rows for part in parts))
        inputs = [tile.take(self.node.inputs[0], box), *map(tile.take, self.node.inputs[1:])]
        results = tile.repeat(self.node, inputs, **self._padding_of(parts))
        if len(results) == 2:
            results[1] = self._global_indices(tile, results[1], box)
        return [self._cropped(tile, local, parts, spans) for local in results]

    @property
    def is_global(self) -> bool:
        """Whether its one window is exactly the image, as in older exports of global pooling."""
        kernel = tuple(self.node.get("kernel_shape"))
        is_dense = all(axis.reach == axis.extent and not axis.head and not axis.tail for axis in self.axes)
        is_large = math.prod(kernel) > _LARGEST_LOCAL_WINDOW
        return is_dense and is_large and kernel == self.input(0).shape[2:] and len(self.node.writes) == 1

    @property
    def work(self) -> float:
        return super().work * (1 + math.prod(self.node.get("kernel_shape")) / 8)

    def _complete(self, axis: Axis, at: int, size: int) -> Axis:
        axis = self._padded(axis, size)  # ONNX Runtime pads as if there were no dilation
        room = axis.extent + axis.head + axis.tail - axis.reach
        if not self.node.get("ceil_mode"):
            return axis._replace(outputs=(room // axis.stride if room > 0 else -(-room // axis.stride)) + 1)
        outputs = -(-room // axis.stride) + 1
        starts_in_padding = (outputs - 1) * axis.stride >= axis.extent + axis.head
        return axis._replace(outputs=outputs - starts_in_padding)

    def _part(self, axis: Axis, span: Interval) -> AxisPart:
        # Where the last window hangs over the end, that is not padding: an average leaves it out even with
        # count_include_pad.
        part = super()._part(axis, span)
        return part._replace(tail=clamp(axis.tail, 0, part.tail))

    def _global_indices(self, tile: TileBuilder, indices: str, box: Box) -> str:
        """Turn MaxPool's indices within `box` into indices in the whole tensor, one dimension at a time."""
        shape = self.input(0).shape
        spatial = list(range(2, len(shape)))
        inner = 1
        for dim in [*(spatial if self.node.get("storage_order") else spatial[::-1]), 1, 0]:
            start, stop = box[dim]
            if stop - start < shape[dim]:
                outer = tile.add("Div", indices, tile.literal((stop - start) * inner))
                skipped = tile.add("Mul", outer, tile.literal((shape[dim] - stop + start) * inner))
                indices = tile.add(
                    "Add", tile.add("Add", indices, skipped), tile.table(np.array(start * inner))
                )
            inner *= shape[dim]
        return indices


RULES = each("AveragePool LpPool MaxPool", Pooling) | each("QLinearAveragePool", Pooling, CONTRIB)
