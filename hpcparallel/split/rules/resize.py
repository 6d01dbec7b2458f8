"""Resize and Upsample.

A Resize of some rows samples them as if they were the whole image, which is right only for a few scales. For
the others, the cut dimensions are resampled separately, as a weighted sum of gathered rows.
"""

import math
from collections.abc import Collection
from functools import cache, cached_property

import numpy as np
import onnx.parser
from onnx import helper

from ...dtypes import Array
from ...layout.boxes import shape_of
from ...layout.intervals import Interval, Intervals
from ...layout.placement import Box
from ..areas import Area, Spans
from ..graph.builder import TileBuilder
from ..graph.sessions import Session, SessionConfig
from ..value_info import ValueInfo
from .base import Rule, Sources
from .sampling import FIXED_ONE, Sampling


class Resize(Rule):
    has_neighbours = True
    obstacle = "it interpolates integers, whose rounding can't be repeated on a part"

    def infer(self) -> list[ValueInfo] | None:
        node, shape = self.node, self.input(0).shape
        self.is_old = self.values.graph.opset < 11
        listed = node.get("axes") or range(len(shape))
        axes = [axis % len(shape) for axis in listed]
        scales, sizes = self.parameter(1 if self.is_old else 2, "scales"), self.parameter(3)
        given = scales or sizes or []
        if (scales and sizes) or len(given) != len(axes) or min(given) <= 0 or 0 in shape[1:]:
            raise self.unfit(f"it needs one positive scale or size for each of axes {axes}, not {given}")
        policy = "stretch" if scales else node.get("keep_aspect_ratio_policy", "stretch")
        self.has_sizes, self.is_stretched = not scales, policy == "stretch"
        regions = self._regions(axes)
        # The probe has a negative axis itself, which crashes older builds, so only such models run it.
        if not self.is_stretched and min(listed) < 0 and _ignores_negative_axes():
            kept = {axis: n for axis, n in zip(listed, given, strict=True) if axis >= 0} or {0: shape[0]}
            axes, given = list(kept), list(kept.values())
        if scales:  # ONNX Runtime multiplies in float32, which makes 90 of 100 x 0.9
            sizes = [
                int(np.float32(scale) * np.float32(shape[axis]))
                for scale, axis in zip(scales, axes, strict=True)
            ]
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
        self.dims = [
            self._sampling(shape[dim], *dims[dim], regions.get(dim, (0, 1))) for dim in range(len(dims))
        ]
        return [ValueInfo(tuple(each.outputs for each in self.dims), self.input(0).dtype)]

    def sources(self, dim: int) -> Sources | None:
        rounds = self.output.dtype.kind != "f" and self.dims[dim].mode != "nearest"
        return None if rounds and not self._bilinear_dims and self._resampled([dim]) else {0: dim}

    def rows(self, dim: int, position: int, span: Interval) -> Intervals:
        sampling = self.dims[dim]
        ends = np.array([span[0], span[1] - 1])
        rows = sampling.taps(ends)[0].ravel()
        if sampling.is_periodic:
            rows = np.r_[rows, ends // int(sampling.scale)]
        return ((int(rows.min()), int(rows.max()) + 1),)

    def emit(self, tile: TileBuilder, spans: Spans) -> list[str]:
        if not spans:
            return super().emit(tile, spans)
        (held,), wanted = self.boxes(0, spans), self.output.box(spans)
        local, resampled = tile.take(self.node.inputs[0], held), self._resampled(spans)
        if resampled and self._bilinear_dims:
            local, resampled = (
                self._interpolate(tile, local, self._bilinear_dims, held, wanted),
                list(self._bilinear_dims),
            )
        else:
            scales = [1.0 if dim in resampled else sampling.scale for dim, sampling in enumerate(self.dims)]
            scaled = {
                dim: (held[dim][0] * int(scales[dim]), held[dim][1] * int(scales[dim])) for dim in spans
            }
            later = {dim: held[dim] for dim in resampled}
            made = self.output.box(scaled | later)
            if set(scales) != {1}:
                local = self._resize(tile, local, scales, made)
            local = tile.crop(local, made, self.output.box({**spans, **later}))
            for each in reversed(resampled):
                local = self._resample(tile, local, each, held[each][0], wanted[each])
        for each in resampled:
            if (outside := self.dims[each].outside(np.arange(*wanted[each]))).any():
                filler = tile.literal(self.node.get("extrapolation_value", 0), self.output.dtype)
                local = tile.add("Where", tile.table(self._along(each, outside)), filler, local)
        return [local]

    def scratch_for(self, area: Area) -> float:
        if not self._resampled(area):
            return self.output.nbytes * self.fraction(area)
        each = 3 * 4 if self._bilinear_dims else 2 * self.output.dtype.itemsize
        return each * math.prod(self.output.shape) * self.fraction(area)

    @cached_property
    def _bilinear_dims(self) -> tuple[int, int] | None:
        """The two dimensions of a bilinear Resize whose every rounding must be repeated, or else None.

        That is so if the result is quantised: a change in the last bit would become a whole step.
        """
        dtype, first = self.output.dtype, self.dims[0]
        is_quantised = dtype.kind != "f" or (dtype == np.float32 and self.values.graph.has("QuantizeLinear"))
        if first.mode != "linear" or first.antialias or not is_quantised or len(self.dims) not in (2, 4):
            return None
        changed = {dim for dim, sampling in enumerate(self.dims) if sampling.scale != 1}
        pairs = [(0, 1)] if len(self.dims) == 2 else [(2, 3), (1, 2)]
        return next((pair for pair in pairs if changed <= set(pair)), None)

    @property
    def _rounded_dims(self) -> Collection[int]:
        """The dimensions that a linear Resize with a quantised result interpolates, even at a scale of 1."""
        first, ndim = self.dims[0], len(self.dims)
        is_trilinear = first.mode == "linear" and ndim in (3, 5) and self.output.dtype.kind != "f"
        return range(ndim - 3, ndim) if is_trilinear else self._bilinear_dims or ()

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

    def _resampled(self, cut: Collection[int]) -> list[int]:
        """Return the dimensions that a Resize would get wrong, on a tile that is cut in some dimensions."""
        changed = [dim for dim, sampling in enumerate(self.dims) if sampling.scale != 1]
        if not self.is_stretched:
            return changed
        if any(dim in cut and dim not in changed for dim in self._rounded_dims):
            return changed  # at a tile's last row it would add two halves, which round differently
        if not (awkward := [dim for dim in changed if dim in cut and not self.dims[dim].is_periodic]):
            return []
        others = (self.dims[dim] for dim in changed if dim not in awkward)
        would_be_copied = all(sampling.outputs == sampling.extent for sampling in others)
        return changed if would_be_copied or self.dims[0].coordinates == "tf_crop_and_resize" else awkward

    def _resize(self, tile: TileBuilder, local: str, scales: list[float], made: Box) -> str:
        if self.node.get("scales"):
            return tile.repeat(self.node, [local], scales=scales)[0]
        if self.is_old:
            return tile.repeat(self.node, [local, tile.literal(scales, np.float32)])[0]
        # Before operator set 13, inputs that aren't used are empty instead of left out.
        unused = tile.literal([], np.float32) if tile.opset < 13 else ""
        roi = unused
        if self.dims[0].coordinates == "tf_crop_and_resize":
            roi = tile.literal([each.roi[end] for end in (0, 1) for each in self.dims], np.float32)
        if self.has_sizes:
            target = [unused, tile.literal(shape_of(made))]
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

    def _interpolate(
        self, tile: TileBuilder, local: str, dims: tuple[int, int], held: Box, wanted: Box
    ) -> str:
        """Add a bilinear Resize with ONNX Runtime's own arithmetic, term for term."""
        dtype = self.output.dtype
        # With its channels last, as after a QLinearConv, an 8-bit tensor gets weights in fixed point.
        is_last = dims == (1, 2) or self.values.graph.follows(self.node.inputs[0], "QLinearConv")
        is_fixed = dtype.itemsize == 1 and is_last
        down, across = (
            [
                (
                    tile.table(np.clip(rows, held[dim][0], held[dim][1] - 1) - held[dim][0]),
                    tile.table(self._along(dim, weights)),
                )
                for rows, weights in self.dims[dim].neighbours(np.arange(*wanted[dim]), is_fixed)
            ]
            for dim in dims
        )
        local = tile.add("Cast", local, to=onnx.TensorProto.INT32 if is_fixed else onnx.TensorProto.FLOAT)
        columns = [(tile.add("Gather", local, taps, axis=dims[1]), weights) for taps, weights in across]
        total = ""
        for taps, row_weights in down:
            for column, weights in columns:
                corner = tile.add("Gather", column, taps, axis=dims[0])
                term = tile.add("Mul", corner, tile.add("Mul", weights, row_weights))
                total = tile.add("Add", total, term) if total else term
        if is_fixed:
            total = tile.add("Div", total, tile.literal(FIXED_ONE**2, np.int32))
        return tile.add("Cast", total, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _along(self, dim: int, numbers: Array) -> Array:
        return numbers.reshape(-1, *[1] * (len(self.dims) - dim - 1))


@cache
def _ignores_negative_axes() -> bool:
    """Return whether this ONNX Runtime leaves negative `axes` alone when it keeps the aspect ratio."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        probe (float[1] x) => (float[n] y) <int64[1] sizes = {2}>
        { y = Resize <axes = [-1], keep_aspect_ratio_policy = "not_larger"> (x, "", "", sizes) }
    """)
    (result,) = Session(SessionConfig(), model, {}, "Resize").run({"x": np.zeros(1, np.float32)})
    return len(result) == 1


RULES: dict[str, type[Rule]] = {"Resize": Resize, "Upsample": Resize}
