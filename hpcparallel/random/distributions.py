"""The formulas that turn words into values. None rejects a word, so every value takes as many.

They use SciPy's scalar functions, since NumPy's vector code rounds differently on different processors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from ..dtypes import Array, DType
from ..errors import ArgumentError, UnsupportedError, also_a
from ..tensor import ShardedTensor
from .philox import high_product

_DOUBLE = np.dtype(np.float64)


class Distribution(NamedTuple):
    formula: Callable[..., Array]
    """Gets an array for each of the `width` words, and then the matching part of each parameter."""
    parameters: tuple[Any, ...] = ()
    dtype: DType = _DOUBLE
    width: int = 1


def random(dtype: Any) -> Distribution:
    # Rounding a double to single precision could give 1.
    bits = np.finfo(dtype := _float_dtype(dtype)).nmant + 1
    return Distribution(lambda words: _unit(words, bits), dtype=dtype)


def uniform(low: Any, high: Any, may_descend: bool = False) -> Distribution:
    def formula(words: Array, low: Array, high: Array) -> Any:
        with np.errstate(all="ignore"):
            span = _real(high) - _real(low)
        if not np.isfinite(span).all():
            raise also_a(ArgumentError, OverflowError, "uniform needs a finite high - low.")
        return _real(low) + (span if may_descend else _not_negative(span, "high - low")) * _unit(words)

    return Distribution(formula, (low, high))


def standard_normal(dtype: Any) -> Distribution:
    return Distribution(_gaussian, dtype=_float_dtype(dtype))


def normal(loc: Any, scale: Any) -> Distribution:
    return Distribution(
        lambda words, loc, scale: _real(loc) + _not_negative(scale, "scale") * _gaussian(words), (loc, scale)
    )


def lognormal(mean: Any, sigma: Any) -> Distribution:
    def formula(words: Array, mean: Array, sigma: Array) -> Any:
        logarithms = _real(mean) + _not_negative(sigma, "sigma") * _gaussian(words)
        return scipy.special.inv_boxcox(logarithms, 0)  # This is SciPy's plain exp.

    return Distribution(formula, (mean, sigma))


def standard_exponential(dtype: Any, method: Any) -> Distribution:
    if method not in ("zig", "inv"):
        raise ArgumentError(f'method is "zig" or "inv", not {method!r}.')
    return Distribution(_decay, dtype=_float_dtype(dtype))


def exponential(scale: Any) -> Distribution:
    return Distribution(lambda words, scale: _not_negative(scale, "scale") * _decay(words), (scale,))


def integers(low: Any, high: Any, dtype: Any, endpoint: bool) -> Distribution:
    """Scale 128 bits to the range, so that a value's chance is off by less than 2**-64 of itself."""
    if (dtype := np.dtype(dtype)).kind not in "biu" or not dtype.isnative:
        raise UnsupportedError(f"Random integers need a native integer dtype or bool, not {dtype}.")
    low, high = (0, low) if high is None else (low, high)
    excess = int(not endpoint)
    # Python's integers may fit no dtype until they are inclusive, as 2**64 doesn't.
    if not isinstance(low, ShardedTensor | np.ndarray):
        low = _bound(np.array(low, object), 0, dtype, "low")
    if not isinstance(high, ShardedTensor | np.ndarray):
        high, excess = _bound(np.array(high, object), excess, dtype, "high"), 0

    def formula(upper: Array, lower: Array, low: Array, high: Array) -> Any:
        least, most = _bound(low, 0, dtype, "low"), _bound(high, excess, dtype, "high")
        if (least > most).any():
            raise ArgumentError(f"The range is empty: low {'>' if endpoint else '>='} high.")
        start = least.astype(np.uint64)
        count = most.astype(np.uint64) - start + 1  # This wraps to 0 for all 64 bits.
        fraction = upper * count
        offsets = high_product(upper, count) + (fraction + high_product(lower, count) < fraction)
        return start + (offsets if count.all() else np.where(count, offsets, upper))

    return Distribution(formula, (low, high), dtype, width=2)


def _bound(values: Array, excess: int, dtype: DType, name: str) -> Array:
    """Return `values - excess` in `dtype`, if it fits. Floats are truncated, as NumPy does."""
    if values.dtype.kind not in "biu":
        values = np.vectorize(int, [object])(values)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for value in (int(values.min()), int(values.max())) if values.size else ():
        if not least <= value - excess <= most:
            raise ArgumentError(f"{name} is out of bounds for {dtype}: {value}.")
    wide = values if values.dtype.hasobject else values.astype(np.uint64)
    return np.asarray(np.subtract(wide, excess, dtype=wide.dtype), wide.dtype).astype(dtype)


def _float_dtype(dtype: Any) -> Any:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise UnsupportedError(f"Random floats are float32 or float64, not {np.dtype(dtype)}.\nUse astype.")
    return np.dtype(dtype)


def _real(values: Array) -> Array:
    return values.astype(np.float64, casting="same_kind", copy=False)


def _not_negative(values: Array, name: str) -> Array:
    if ((values := _real(values)) < 0).any():
        raise ArgumentError(f"{name} must not be negative, but it has {np.nanmin(values)}.")
    return values


def _unit(words: Array, bits: int = 53) -> Any:
    return (words >> 64 - bits).view(np.int64) * 2.0**-bits


def _gaussian(words: Array) -> Any:
    """Invert the distribution function in its lower half, where doubles are dense. One bit gives the sign."""
    values = scipy.special.ndtri(((words >> 1).view(np.int64) + 0.5) * 2.0**-64)
    return (values.view(np.uint64) ^ words << 63).view(np.float64)


def _decay(words: Array) -> Any:
    return -scipy.special.log1p(-_unit(words))
