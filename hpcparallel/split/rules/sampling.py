"""Where a Resize samples along one dimension.

ONNX Runtime works out positions in float32, whose rounding grows with the index and decides ties. To get its
results, this module does the same arithmetic in the same order, on global indices.
"""

import math
from dataclasses import dataclass

import numpy as np

from ...dtypes import Array

_F = np.float32
_TIE = 1e-6

FIXED_ONE = 1 << 10


@dataclass(frozen=True)
class Sampling:
    extent: int
    outputs: int
    scale: float
    roi: tuple[float, float]
    mode: str
    coordinates: str
    rounding: str
    antialias: bool
    cubic_a: float
    exclude_outside: bool

    @property
    def is_identity(self) -> bool:
        return self.scale == 1 or (self.antialias and self.extent == self.outputs)

    @property
    def is_periodic(self) -> bool:
        """Whether moving by one input row moves the result by whole rows, without any rounding."""
        is_shifted = self.coordinates not in ("align_corners", "tf_crop_and_resize")
        return is_shifted and self.scale in (2, 4, 8, 16, 32) and self.outputs == self.scale * self.extent

    def taps(self, rows: Array) -> tuple[Array, Array | None]:
        """Return the input rows that each of these output rows reads, and their weights if it mixes them."""
        if self.is_identity:
            return rows[:, None], None
        at = self._positions(rows)
        if self.mode == "nearest":
            return np.clip(self._nearest(at).astype(np.int64), 0, self.extent - 1)[:, None], None
        widening = max(float(_F(1) / _F(self.scale)), 1) if self.antialias else 1
        at = (at + _F(0.5)).astype(float) - 0.5 if self.antialias else at.astype(float)
        radius = math.ceil(widening * (2 if self.mode == "cubic" else 1))
        taps = np.floor(at).astype(np.int64)[:, None] + np.arange(1 - radius, radius + 1)
        weights = self._filter(np.abs(taps - at[:, None]) / widening)
        if self.exclude_outside:
            weights *= (taps >= 0) & (taps < self.extent)
        total = weights.sum(axis=1, keepdims=True)
        return np.clip(taps, 0, self.extent - 1), weights / np.where(total == 0, 1, total)

    def neighbours(self, rows: Array, is_fixed: bool) -> list[tuple[Array, Array]]:
        """Return the row before each position and the row after it, each with its weight.

        The weights are rounded as in ONNX Runtime's bilinear kernels: in float32, or to multiples of
        1 / `FIXED_ONE`, given as integers.
        """
        at = np.clip(rows.astype(_F) if self.scale == 1 else self._positions(rows), 0, _F(self.extent - 1))
        before = np.minimum(at.astype(np.int64), self.extent - 1)
        after = np.minimum(before + 1, self.extent - 1)
        unit, dtype = (FIXED_ONE, np.int64) if is_fixed else (1, _F)
        distances = (
            np.abs((at * unit).astype(dtype) - (row * unit).astype(dtype)) for row in (after, before)
        )
        weights = (
            np.where(before == after, unit / 2, each).astype(np.int32 if is_fixed else _F)
            for each in distances
        )
        return list(zip((before, after), weights, strict=True))

    def outside(self, rows: Array) -> Array:
        """Return a mask of the output rows that take the extrapolation value."""
        if self.coordinates != "tf_crop_and_resize" or self.scale == 1:
            return np.zeros(len(rows), bool)
        at = self._positions(rows)
        return (at < 0) | (at > self.extent - 1)

    def _positions(self, rows: Array) -> Array:
        x: Array = rows.astype(_F)
        old, new, scale, half = _F(self.extent), _F(self.outputs), _F(self.scale), _F(0.5)
        start, end = map(_F, self.roi)
        match self.coordinates:
            case "asymmetric":
                return x / scale
            case "tf_half_pixel_for_nn":
                return (x + half) / scale
            case "align_corners" | "pytorch_half_pixel" if new == 1:
                return x * 0
            case "align_corners":
                return x * (old - 1) / (new - 1)
            case "tf_crop_and_resize" if new == 1:
                return np.full_like(x, 0.5 * float(start + end) * float(old - 1))
            case "tf_crop_and_resize":
                return start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)
            case "half_pixel_symmetric":
                offset = float(old / 2 * (1 - new / (scale * old)))
                return np.asarray(offset + (x.astype(float) + 0.5) / float(scale) - 0.5, _F)
        return (x + half) / scale - half

    def _nearest(self, at: Array) -> Array:
        below: Array = np.floor(at)
        above: Array = np.ceil(at)
        if self.rounding in ("floor", "ceil"):
            return below if self.rounding == "floor" else above
        past_half = at - below - _F(0.5)
        return np.where(
            past_half > _TIE if self.rounding == "round_prefer_floor" else past_half >= -_TIE, above, below
        )

    def _filter(self, x: Array) -> Array:
        if self.mode != "cubic":
            return np.where(x < 1, 1 - x, 0)
        a = self.cubic_a
        far = np.where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0)
        return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, far)
