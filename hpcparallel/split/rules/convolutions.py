"""Convolutions. Where ONNX Runtime departs from the ONNX standard, these follow it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...dtypes import DType
from ...layout.boxes import with_interval
from ...layout.intervals import Interval, Intervals, clamp, length
from ...layout.placement import Box
from ..areas import Area, Spans
from ..graph.builder import TileBuilder
from ..graph.nodes import CONTRIB
from ..value_info import ValueInfo
from .base import SUM, Rule, Sources
from .windows import Axis, AxisPart, Window

_CHANNEL_BLOCK = 16  # this is for AVX-512; other processors use smaller blocks


class Conv(Window):
    is_convolution = True
    filter_dim = 0
    """The dimension of the weight that runs over output channels. The other of the first two is summed."""
    weight, bias = 1, 2
    """The positions of these inputs."""
    by_filter: tuple[int, ...] = (2,)
    """The positions of the inputs that may have one number for each filter."""
    is_linear = True
    """Whether the results for some input channels add up to the result for all."""

    def infer(self) -> list[ValueInfo] | None:
        source, weight = self.input(0), self.input(self.weight).shape
        self.groups = self.node.get("group", 1)
        if len(weight) < 3 or self.groups < 1 or weight[0] % self.groups:
            raise self.unfit(f"its weight can't be divided into {self.groups} groups of filters")
        spatial = self._measure(weight[2:])
        totals = weight[0], weight[1] * self.groups
        filters, channels = totals[self.filter_dim], totals[1 - self.filter_dim]
        if source.shape[1] != channels:
            raise self.unfit(f"it takes {channels} channels, not {source.shape[1]}")
        if self.node.input(self.bias) and self.input(self.bias).shape != (filters,):
            raise self.unfit(f"its bias must have shape ({filters},)")
        self._lists = [
            at for at in self.by_filter if self.node.input(at) and self.input(at).shape == (filters,)
        ]
        return [ValueInfo((source.shape[0], filters, *spatial), self._dtype())]

    def natural_dim(self, mode: str) -> int | None:
        # Cutting a grouped convolution's filters cuts its input channels too, and leaves nothing to sum.
        return SUM if mode == "CIN" and self.groups == 1 and self.is_linear else super().natural_dim(mode)

    def sources(self, dim: int) -> Sources | None:
        if dim == SUM:
            return {0: 1, self.weight: 1 - self.filter_dim}
        if dim != 1:
            return {0: dim}
        operands = {self.weight: self.filter_dim} if self.groups == 1 else {0: 1, self.weight: 0}
        return operands | dict.fromkeys(self._lists, 0)

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        if dim != 1 or self.groups == 1 or position not in (0, self.weight):
            return super().rows(dim, position, span)
        return tuple(boxes[position][position == 0] for _, boxes in self._convolutions({dim: span}))

    def weights(self, spans: Spans) -> Iterator[tuple[str, Box]]:
        for _, boxes in self._convolutions(spans):
            named = ((self.node.inputs[position], box) for position, box in boxes.items())
            yield from ((name, box) for name, box in named if self.values.is_constant(name))

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        parts, results = self._parts_in(tile, spans), []
        for groups, boxes in self._convolutions(spans):
            inputs = [
                tile.take(name, boxes[at]) if at in boxes else "" for at, name in enumerate(self.node.inputs)
            ]
            results += tile.repeat(
                self.node, inputs[: max(boxes) + 1], group=groups, **self._padding_of(parts)
            )
        return [self._cropped(tile, tile.join(results, 1), parts, spans)]

    @property
    def work(self) -> float:
        return super().work + math.prod(self.output.shape) * math.prod(self.input(self.weight).shape[1:])

    @property
    def scratch(self) -> int:
        """The extra bytes of a 2-D result, which is first made in whole blocks of channels.

        That is many times its size if it has few channels.
        """
        filters = self.output.shape[1]
        if len(self.axes) != 2 or not filters % _CHANNEL_BLOCK:
            return 0
        return self.output.nbytes // filters * (filters + -filters % _CHANNEL_BLOCK)

    def _dtype(self) -> DType:
        return self.input(0).dtype

    def _parts_in(self, tile: TileBuilder, spans: Spans) -> list[AxisPart]:
        return self._parts(spans)

    def _convolutions(self, spans: Spans) -> Iterator[tuple[int, dict[int, Box]]]:
        """Yield each convolution for a box, as its group count and the box of each input, by position."""
        parts, batch = self._parts(spans), self.output.box(spans)[0]
        for groups, channels, weight, filters in self._channel_parts(spans):
            boxes = {at: self.values[name].box() for at, name in enumerate(self.node.inputs) if name}
            boxes |= {0: (batch, channels, *(part.rows for part in parts)), self.weight: weight}
            boxes |= dict.fromkeys(self._lists, (filters,))
            if spans.get(SUM, (0, 0))[0]:  # only the first addend has the bias
                boxes.pop(self.bias, None)
            yield groups, boxes

    def _channel_parts(self, spans: Spans) -> Iterator[tuple[int, Interval, Box, Interval]]:
        """Yield the group count, input channels, weight box and filters of each convolution for a box.

        A span of filters may start and end within a group. Those ends are convolutions of their own.
        """
        weight, (start, end) = self.input(self.weight), self.output.box(spans)[1]
        if self.groups == 1:
            read = spans.get(SUM, (0, self.input(0).shape[1]))
            yield (
                1,
                read,
                weight.box({self.filter_dim: (start, end), 1 - self.filter_dim: read}),
                (start, end),
            )
            return
        size, channels = self.output.shape[1] // self.groups, self.input(0).shape[1] // self.groups
        while start < end:
            group, offset = divmod(start, size)
            count = 0 if offset else (end - start) // size
            stop = start + count * size if count else min(end, (group + 1) * size)
            read = group * channels, (group + max(count, 1)) * channels
            within = offset, min(offset + stop - start, size)
            box = weight.box({0: (start, stop)} if self.filter_dim == 0 else {0: read, 1: within})
            yield max(count, 1), read, box, (start, stop)
            start = stop


class FusedConv(Conv):
    """A convolution with its activation, and perhaps an addend of the result's shape as its fourth input."""

    is_linear = False

    def infer(self) -> list[ValueInfo] | None:
        written = super().infer()
        if self.node.input(3) and [self.input(3)] != written:
            raise self.unfit("its fourth input must have the shape of its result")
        return written

    def sources(self, dim: int) -> Sources | None:
        return (super().sources(dim) or {}) | ({3: dim} if self.node.input(3) else {})

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        if position == 3 and dim >= 2:
            return (self._part(self.axes[dim - 2], span).made,)
        return super().rows(dim, position, span)

    def _convolutions(self, spans: Spans) -> Iterator[tuple[int, dict[int, Box]]]:
        made = self._made(self._parts(spans), spans)
        for (groups, boxes), (*_, filters) in zip(
            super()._convolutions(spans), self._channel_parts(spans), strict=True
        ):
            yield groups, boxes | ({3: with_interval(made, 1, filters)} if 3 in boxes else {})


class QLinearConv(Conv):
    weight, bias, is_linear = 3, 8, False
    by_filter: tuple[int, ...] = (4, 5, 8)

    def scratch_for(self, area: Area) -> float:
        """Return the bytes of the input with its channels last, and of the kernel's copy of its windows."""
        filters = length(area[1]) if 1 in area else self.output.shape[1]
        positions = math.prod(self.output.shape) * self.fraction(area) / filters
        _, channels, *kernel = self.input(self.weight).shape
        if self._is_direct(channels, filters):  # it lists a pointer for each element of a window
            return positions * (8 * math.prod(kernel) + channels)
        return positions * (channels * (math.prod(kernel) + 1) + 4 * filters)

    def _is_direct(self, channels: int, filters: int) -> bool:
        """Return whether ONNX Runtime needs no copy of the windows, as for weights that are symmetric."""
        zero = self.node.inputs[5]
        is_symmetric = self.values.is_constant(zero) and not self.values.constant(zero).any()
        return is_symmetric and not channels % 4 and not filters % _CHANNEL_BLOCK

    def _dtype(self) -> DType:
        return self.input(7).dtype


class ConvInteger(QLinearConv):
    weight, bias, by_filter = 1, 4, (3,)

    def _is_direct(self, channels: int, filters: int) -> bool:
        return False

    def _dtype(self) -> DType:
        return np.dtype(np.int32)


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

    def _parts_in(self, tile: TileBuilder, spans: Spans) -> list[AxisPart]:
        parts = self._parts(spans)
        return list(map(_evenly_cropped, parts)) if tile.needs_even_pads else parts

    def _padding_of(self, parts: list[AxisPart]) -> dict[str, Any]:
        cropping = super()._padding_of([part._replace(tail=max(part.tail, 0)) for part in parts])
        return cropping | {"output_shape": None, "output_padding": [max(-part.tail, 0) for part in parts]}


def _evenly_cropped(part: AxisPart) -> AxisPart:
    """Return a ConvTranspose's part with equal pads at both ends. It makes more rows, which a Slice drops."""
    tail = max(part.tail, 0)
    pad = min(part.head, tail)
    made = part.made[0] - (part.head - pad), part.made[1] + (tail - pad)
    return AxisPart(part.rows, pad, min(part.tail, pad), made)


RULES: dict[str, type[Rule]] = {
    "Conv": Conv,
    "ConvInteger": ConvInteger,
    "ConvTranspose": ConvTranspose,
    "QLinearConv": QLinearConv,
    f"{CONTRIB}.FusedConv": FusedConv,
}
