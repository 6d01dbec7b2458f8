"""Convolutions and pooling. Where ONNX Runtime departs from the ONNX standard, these follow it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...layout.boxes import with_interval
from ...layout.intervals import Interval, Intervals, clamp
from ...layout.placement import Box
from ..graph.builder import TileBuilder
from ..value_info import ValueInfo
from .base import SUM, Rule, Sources, dim_of

_CHANNEL_BLOCK = 16  # this is for AVX-512; other processors use smaller blocks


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

    def _parts(self, dim: int | None, span: Interval) -> list[AxisPart]:
        return [
            self._part(axis, span) if at + 2 == dim else self._whole(axis)
            for at, axis in enumerate(self.axes)
        ]

    def _padding_of(self, parts: list[AxisPart]) -> dict[str, Any]:
        return {"auto_pad": None, "pads": [part.head for part in parts] + [part.tail for part in parts]}

    def _cropped(
        self, tile: TileBuilder, local: str, parts: list[AxisPart], dim: int | None, span: Interval
    ) -> str:
        box = self.output.box(dim, span)
        return tile.crop(local, (*box[:2], *(part.made for part in parts)), box)


class Pooling(Window):
    def infer(self) -> list[ValueInfo] | None:
        source = self.input(0)
        shape = (*source.shape[:2], *self._measure(self.node.get("kernel_shape")))
        return [ValueInfo(shape, source.dtype), ValueInfo(shape, np.dtype(np.int64))][: len(self.node.writes)]

    def emit(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        parts = self._parts(dim, span)
        box = (*self.input(0).box(dim, span)[:2], *(part.rows for part in parts))
        results = tile.repeat(self.node, [tile.take(self.node.inputs[0], box)], **self._padding_of(parts))
        if len(results) == 2:
            results[1] = self._global_indices(tile, results[1], box)
        return [self._cropped(tile, local, parts, dim, span) for local in results]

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


class Conv(Window):
    is_convolution = True
    filter_dim = 0
    """The dimension of the weight that runs over output channels. The other of the first two is summed."""

    def infer(self) -> list[ValueInfo] | None:
        source, weight = self.input(0), self.input(1).shape
        self.groups = self.node.get("group", 1)
        if len(weight) < 3 or self.groups < 1 or weight[0] % self.groups:
            raise self.unfit(f"its weight can't be divided into {self.groups} groups of filters")
        spatial = self._measure(weight[2:])
        totals = weight[0], weight[1] * self.groups
        filters, channels = totals[self.filter_dim], totals[1 - self.filter_dim]
        if source.shape[1] != channels:
            raise self.unfit(f"it takes {channels} channels, not {source.shape[1]}")
        if self.node.input(2) and self.input(2).shape != (filters,):
            raise self.unfit(f"its bias must have shape ({filters},)")
        return [ValueInfo((source.shape[0], filters, *spatial), source.dtype)]

    def natural_dim(self, mode: str) -> int | None:
        # Cutting a grouped convolution's filters cuts its input channels too, and leaves nothing to sum.
        return SUM if mode == "CIN" and self.groups == 1 else super().natural_dim(mode)

    def sources(self, dim: int) -> Sources | None:
        if dim == SUM:
            return {0: 1, 1: 1 - self.filter_dim}
        if dim == 1:
            return {1: self.filter_dim, 2: 0} if self.groups == 1 else {0: 1, 1: 0, 2: 0}
        return {0: dim}

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        if dim != 1 or self.groups == 1 or position == 2:
            return super().rows(dim, position, span)
        return tuple(boxes[position][1 - position] for _, boxes in self._convolutions(dim, span))

    def weights(self, dim: int | None, span: Interval) -> Iterator[tuple[str, Box]]:
        for _, boxes in self._convolutions(dim, span):
            named = zip(self.node.inputs, boxes, strict=False)
            yield from ((name, box) for name, box in named if self.values.is_constant(name))

    def emit(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        parts, results = self._parts(dim, span), []
        for groups, boxes in self._convolutions(dim, span):
            boxes[0] = (*boxes[0][:2], *(part.rows for part in parts))
            inputs = [
                tile.take(name, box) for name, box in zip(self.node.inputs, boxes, strict=False) if name
            ]
            results += tile.repeat(self.node, inputs, group=groups, **self._padding_of(parts))
        return [self._cropped(tile, tile.join(results, 1), parts, dim, span)]

    @property
    def work(self) -> float:
        return super().work + math.prod(self.output.shape) * math.prod(self.input(1).shape[1:])

    @property
    def scratch(self) -> int:
        """The extra bytes of a 2-D result, which is first made in whole blocks of channels.

        That is many times its size if it has few channels.
        """
        filters = self.output.shape[1]
        if len(self.axes) != 2 or not filters % _CHANNEL_BLOCK:
            return 0
        return self.output.nbytes // filters * (filters + -filters % _CHANNEL_BLOCK)

    def _convolutions(self, dim: int | None, span: Interval) -> Iterator[tuple[int, list[Box]]]:
        """Yield each convolution for `span`, as its group count and its input, weight and bias boxes.

        A span of filters may start and end within a group. Those ends are convolutions of their own.
        """
        source, weight, filters = self.input(0), self.input(1), self.output.shape[1]
        if dim == SUM:
            bias: list[Box] = [] if span[0] else [((0, filters),)]
            yield 1, [source.box(1, span), weight.box(1 - self.filter_dim, span), *bias]
            return
        if dim != 1:
            yield self.groups, [source.box(dim, span), weight.box(), ((0, filters),)]
            return
        (start, end), size, channels = span, filters // self.groups, source.shape[1] // self.groups
        while start < end:
            group, offset = divmod(start, size)
            count = 0 if offset else (end - start) // size
            stop = start + count * size if count else min(end, (group + 1) * size)
            read = group * channels, (group + max(count, 1)) * channels
            if self.filter_dim == 0:
                box = weight.box(0, (start, stop))
            else:
                box = with_interval(weight.box(0, read), 1, (offset, min(offset + stop - start, size)))
            yield max(count, 1), [source.box(1, read), box, ((start, stop),)]
            start = stop


class ConvTranspose(Conv):
    filter_dim = 1

    @property
    def work(self) -> float:
        return 8 * self.scratch + math.prod(self.input(0).shape) * math.prod(self.input(1).shape[1:])

    @property
    def scratch(self) -> int:
        """The bytes of all input elements' contributions, which are stored before they are added up."""
        return self.input(0).nbytes // self.input(0).shape[1] * math.prod(self.input(1).shape[1:])

    def _complete(self, axis: Axis, at: int, size: int) -> Axis:
        count = len(self.input(0).shape) - 2
        added = (self.node.get("output_padding") or [0] * count)[at]
        full = (axis.extent - 1) * axis.stride + axis.reach + added
        if shape := self.node.get("output_shape"):
            outputs = shape[at - count]
            if outputs - full >= axis.stride:
                raise self.unfit(f"dimension {at + 2} is too short for its output_shape {shape}")
        elif self.padding.startswith("SAME"):
            outputs = min(axis.extent * axis.stride, full)
        else:
            return axis._replace(outputs=full - axis.head - axis.tail)
        total = max(full - outputs, 0)
        return axis._replace(head=(total + (self.padding != "SAME_UPPER")) // 2, outputs=outputs)

    def _part(self, axis: Axis, span: Interval) -> AxisPart:
        """Return the part for `span`.

        Here the pads crop the output, and a negative tail is output_padding.
        """
        start, stop = span[0] + axis.head, span[1] + axis.head
        # A stride longer than the kernel leaves output rows that no input reaches. They belong to the input
        # row before them.
        first = clamp((start - max(axis.reach - axis.stride, 0)) // axis.stride, 0, axis.extent - 1)
        last = min((stop - 1) // axis.stride, axis.extent - 1)
        return AxisPart(
            (first, last + 1), start - first * axis.stride, last * axis.stride + axis.reach - stop, span
        )

    def _whole(self, axis: Axis) -> AxisPart:
        return self._part(axis, (0, axis.outputs))

    def _padding_of(self, parts: list[AxisPart]) -> dict[str, Any]:
        cropping = super()._padding_of([part._replace(tail=max(part.tail, 0)) for part in parts])
        return cropping | {"output_shape": None, "output_padding": [max(-part.tail, 0) for part in parts]}


RULES: dict[str, type[Rule]] = {
    "AveragePool": Pooling,
    "Conv": Conv,
    "ConvTranspose": ConvTranspose,
    "LpPool": Pooling,
    "MaxPool": Pooling,
}
