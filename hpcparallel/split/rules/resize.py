"""Resize and Upsample.

A Resize of some rows samples them as if they were the whole image, which is right only for a few scales. For
the others, the cut dimension is resampled separately, as a weighted sum of gathered rows.
"""

import math

import numpy as np

from ...dtypes import Array
from ...layout.intervals import Interval, Intervals
from ..graph.builder import TileBuilder
from ..value_info import ValueInfo
from .base import Rule, Sources
from .sampling import Sampling


class Resize(Rule):
    has_neighbours = True
    obstacle = "it interpolates integers, whose rounding can't be repeated on a part"

    def infer(self) -> list[ValueInfo] | None:
        node, shape = self.node, self.input(0).shape
        self.is_old = self.values.graph.opset < 11
        axes = [axis % len(shape) for axis in node.get("axes") or range(len(shape))]
        scales, sizes = self.parameter(1 if self.is_old else 2, "scales"), self.parameter(3)
        given = scales or sizes or []
        if (scales and sizes) or len(given) != len(axes) or min(given) <= 0 or 0 in shape[1:]:
            raise self.unfit(f"it needs one positive scale or size for each of axes {axes}, not {given}")
        policy = "stretch" if scales else node.get("keep_aspect_ratio_policy", "stretch")
        self.has_sizes, self.is_stretched = not scales, policy == "stretch"
        if scales:
            sizes = [math.floor(scale * shape[axis]) for scale, axis in zip(scales, axes, strict=True)]
        else:
            sizes = given
            scales = [
                np.float32(size) / np.float32(shape[axis]) for size, axis in zip(sizes, axes, strict=True)
            ]
        if not self.is_stretched:
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [math.floor(float(scales[0] * np.float32(shape[axis])) + 0.5) for axis in axes]
        resized = dict(zip(axes, zip(sizes, map(float, scales), strict=True), strict=True))
        dims = [resized.get(dim, (extent, 1.0)) for dim, extent in enumerate(shape)]
        if tuple(size for size, _ in dims) == shape:  # ONNX Runtime then copies, whatever the scales
            dims = [(extent, 1.0) for extent in shape]
        regions = self._regions(axes)
        self.dims = [
            self._sampling(shape[dim], *dims[dim], regions.get(dim, (0, 1))) for dim in range(len(dims))
        ]
        return [ValueInfo(tuple(each.outputs for each in self.dims), self.input(0).dtype)]

    def sources(self, dim: int) -> Sources | None:
        rounds = self.output.dtype.kind != "f" and self.dims[dim].mode != "nearest"
        return None if rounds and self._resampled(dim) else {0: dim}

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        sampling = self.dims[dim]
        ends = np.array([span[0], span[1] - 1])
        rows = sampling.taps(ends)[0].ravel()
        if sampling.is_periodic:
            rows = np.r_[rows, ends // int(sampling.scale)]
        return ((int(rows.min()), int(rows.max()) + 1),)

    def emit(self, tile: TileBuilder, dim: int | None, span: Interval) -> list[str]:
        if dim is None:
            return super().emit(tile, dim, span)
        (rows,) = self.rows(dim, 0, span)
        held, wanted = self.input(0).box(dim, rows), self.output.box(dim, span)
        local, resampled = tile.take(self.node.inputs[0], held), self._resampled(dim)
        scales = [1.0 if each in resampled else sampling.scale for each, sampling in enumerate(self.dims)]
        made = rows[0] * int(scales[dim]), rows[1] * int(scales[dim])
        if set(scales) != {1}:
            local = self._resize(tile, local, scales, dim, made)
        if dim not in resampled:
            local = tile.crop(local, self.output.box(dim, made), wanted)
        for each in reversed(resampled):
            local = self._resample(tile, local, each, held[each][0], wanted[each])
        for each in resampled:
            if (outside := self.dims[each].outside(np.arange(*wanted[each]))).any():
                filler = tile.literal(self.node.get("extrapolation_value", 0), self.output.dtype)
                local = tile.add("Where", tile.table(self._along(each, outside)), filler, local)
        return [local]

    @property
    def scratch(self) -> int:
        is_plain = all(each.is_identity or each.is_periodic for each in self.dims)
        return self.output.nbytes * (1 if is_plain else 2)

    def _regions(self, axes: list[int]) -> dict[int, tuple[float, float]]:
        if self.node.get("coordinate_transformation_mode") != "tf_crop_and_resize":
            return {}
        roi = self.parameter(1) or []
        dims = axes if len(roi) == 2 * len(axes) else range(len(self.input(0).shape))
        if len(roi) != 2 * len(dims):
            raise self.unfit(f"its roi {roi} doesn't match axes {axes}")
        return {dim: (roi[place], roi[len(dims) + place]) for place, dim in enumerate(dims)}

    def _sampling(self, extent: int, outputs: int, scale: float, roi: tuple[float, float]) -> Sampling:
        get = self.node.get
        old_rounding = "ceil" if scale < 1 else "floor"
        return Sampling(
            *(extent, outputs, scale, roi),
            mode=get("mode", "nearest"),
            coordinates="asymmetric" if self.is_old else get("coordinate_transformation_mode", "half_pixel"),
            rounding=old_rounding if self.is_old else get("nearest_mode", "round_prefer_floor"),
            antialias=bool(get("antialias")),
            cubic_a=get("cubic_coeff_a", -0.75),
            exclude_outside=bool(get("exclude_outside")),
        )

    def _resampled(self, dim: int) -> list[int]:
        """Return the dimensions that a Resize of the tile would get wrong."""
        changed = [each for each, sampling in enumerate(self.dims) if sampling.scale != 1]
        if not self.is_stretched:
            return changed
        if dim not in changed or self.dims[dim].is_periodic:
            return []
        would_be_copied = all(
            self.dims[each].outputs == self.dims[each].extent for each in changed if each != dim
        )
        return changed if would_be_copied or self.dims[dim].coordinates == "tf_crop_and_resize" else [dim]

    def _resize(self, tile: TileBuilder, local: str, scales: list[float], dim: int, made: Interval) -> str:
        if self.node.get("scales"):
            return tile.repeat(self.node, [local], scales=scales)[0]
        if self.is_old:
            return tile.repeat(self.node, [local, tile.literal(scales, np.float32)])[0]
        # Before operator set 13, inputs that aren't used are empty instead of left out.
        unused = tile.literal([], np.float32) if tile.opset < 13 else ""
        roi = unused
        if self.dims[dim].coordinates == "tf_crop_and_resize":
            roi = tile.literal([each.roi[end] for end in (0, 1) for each in self.dims], np.float32)
        if self.has_sizes:
            target = [unused, tile.literal([stop - start for start, stop in self.output.box(dim, made)])]
        else:
            target = [tile.literal(scales, np.float32)]
        return tile.repeat(self.node, [local, roi, *target], axes=None)[0]

    def _resample(self, tile: TileBuilder, local: str, dim: int, first_held: int, span: Interval) -> str:
        taps, weights = self.dims[dim].taps(np.arange(*span))
        total = ""
        for tap in range(taps.shape[1]):
            term = tile.add("Gather", local, tile.table(taps[:, tap] - first_held), axis=dim)
            if weights is not None:
                factors = self._along(dim, weights[:, tap].astype(self.output.dtype))
                term = tile.add("Mul", term, tile.table(factors))
            total = tile.add("Add", total, term) if total else term
        return total

    def _along(self, dim: int, numbers: Array) -> Array:
        return numbers.reshape(-1, *[1] * (len(self.dims) - dim - 1))


RULES: dict[str, type[Rule]] = {"Resize": Resize, "Upsample": Resize}
