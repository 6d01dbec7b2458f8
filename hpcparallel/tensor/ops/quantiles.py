"""Medians and quantiles, which are exact."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ...comm import check_collective
from ...device.blocks import Block
from ...dtypes import Array
from ..lost_writes import unwatched
from ..primitives.lanes import along_lanes
from ..primitives.operands import Axis, TensorOrScalar, as_dimensions, as_tensor, scalar_if_0d, whole_value
from ..primitives.ordering import order_statistics
from ..primitives.rows import as_rows
from ..primitives.slices import with_extents
from ..registry import operation
from ..sharded import ShardedTensor
from ..unpacking import unpackable
from .missing import can_be_nan

_TILE_BYTES = 512 << 10

# The constants alpha and beta of Hyndman and Fan's continuous estimators.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


@operation(np.median)
def median(a: ShardedTensor, axis: Axis = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the median."""
    return _estimate(np.median, a, None, axis, "linear", keepdims)


@operation(np.nanmedian)
def nanmedian(a: ShardedTensor, axis: Axis = None, *, keepdims: bool = False) -> TensorOrScalar:
    """Return the median of the values that are not NaN."""
    return _estimate(np.nanmedian, a, None, axis, "linear", keepdims)


@operation(np.quantile)
def quantile(
    a: Any, q: Any, axis: Axis = None, *, method: str = "linear", keepdims: bool = False
) -> TensorOrScalar:
    """Return quantiles, by any of NumPy's methods."""
    return _estimate(np.quantile, a, q, axis, method, keepdims)


@operation(np.nanquantile)
def nanquantile(
    a: Any, q: Any, axis: Axis = None, *, method: str = "linear", keepdims: bool = False
) -> TensorOrScalar:
    """Return quantiles of the values that are not NaN."""
    return _estimate(np.nanquantile, a, q, axis, method, keepdims)


@operation(np.percentile)
def percentile(
    a: Any, q: Any, axis: Axis = None, *, method: str = "linear", keepdims: bool = False
) -> TensorOrScalar:
    """Return percentiles, by any of NumPy's methods."""
    return _estimate(np.percentile, a, q, axis, method, keepdims)


@operation(np.nanpercentile)
def nanpercentile(
    a: Any, q: Any, axis: Axis = None, *, method: str = "linear", keepdims: bool = False
) -> TensorOrScalar:
    """Return percentiles of the values that are not NaN."""
    return _estimate(np.nanpercentile, a, q, axis, method, keepdims)


def _estimate(function: Callable[..., Any], a: Any, q: Any, axis: Axis, method: str, keepdims: bool) -> Any:
    name, a, q = function.__name__, a if isinstance(a, ShardedTensor) else as_tensor(a, q), whole_value(q)

    def by_numpy(values: Any, axis: int, function: Callable[..., Any] = function) -> Any:
        return (
            function(values, axis=axis) if "median" in name else function(values, q, axis=axis, method=method)
        )

    with check_collective(a.group.context, name) as agreement:
        dims, dtype = as_dimensions(axis, a.ndim), by_numpy(np.zeros(1, a.dtype), 0).dtype
        agreement.update(q=str(np.asarray(q).tolist()), method=method, axes=dims, keepdims=bool(keepdims))
    kept, count = tuple(n for dim, n in enumerate(a.shape) if dim not in dims), math.prod(np.shape(q))
    is_lane_by_lane = function in (np.nanquantile, np.nanpercentile) and a.dtype.kind == "f"
    if is_lane_by_lane and a.size and dtype != a.dtype:
        # NumPy takes the dtype from the first lane's result, which is not promoted if the lane is all NaN.
        first = a[(*(slice(None) if dim in dims else 0 for dim in range(a.ndim)), ...)]
        dtype = a.dtype if np.isnan(first).all() else dtype

    def of_tile(block: Any, dim: int) -> Any:
        lanes = block.shape[:dim] + block.shape[dim + 1 :]
        if not isinstance(block, np.ndarray):
            found = _of_lanes_on_gpu(name, np.moveaxis(block, dim, -1), q, method, dtype)
        elif is_lane_by_lane and block.size:
            plain = functools.partial(by_numpy, axis=1, function=getattr(np, name.removeprefix("nan")))
            found = _skipping_nan(plain, np.moveaxis(block, dim, -1), count, dtype)
        else:  # Without values, the functions that skip NaN forget the dimensions of q.
            found = np.broadcast_to(by_numpy(block, dim), np.shape(q) + lanes)
        return np.moveaxis(found.reshape(count, *lanes), 0, dim)

    def distributed(lane: ShardedTensor) -> Any:
        return as_tensor(_of_vector(name, lane, q, method, dtype), lane)

    lanes, dim = _as_lanes(a, dims)
    result = unwatched(
        np.moveaxis(along_lanes(name, lanes, dim, functools.partial(_by_tiles, of_tile), distributed), dim, 0)
    )
    shape = np.shape(q) + (
        tuple(1 if dim in dims else n for dim, n in enumerate(a.shape)) if keepdims else kept
    )
    result = unwatched(result.reshape(shape) if np.ndim(q) > 1 else with_extents(result, shape))
    return unpackable(result) if np.ndim(q) else scalar_if_0d(result)


def _skipping_nan(estimate: Callable[[Any], Any], block: Any, count: int, dtype: np.dtype[Any]) -> Any:
    """Return `count` estimates along the last axis. NumPy loops over lanes, and this over their lengths."""
    lanes = np.sort(block.reshape(-1, block.shape[-1]))  # NaN sorts last
    lengths = (lanes == lanes).sum(1)
    found = np.full_like(lanes, np.nan, dtype, shape=(count, len(lanes)))
    for length in np.unique(lengths).tolist():
        if length:
            chosen = lanes[lengths == length, :length]
            found[:, lengths == length] = estimate(chosen).reshape(count, len(chosen))
        else:
            warnings.warn("All-NaN slice encountered", RuntimeWarning, stacklevel=2)
    return found


def _of_lanes_on_gpu(name: str, block: Block, q: Any, method: str, dtype: np.dtype[Any]) -> Block:
    """Return the estimates along the last axis. CuPy lacks some methods, and doesn't look for NaN."""
    count = math.prod(np.shape(q))

    def of_sorted(lanes: Block) -> Block:
        below, above, weights = _neighbours(name, q, method, lanes.shape[1])
        low, high = (lanes.T[places].astype(dtype) for places in (below, above))
        if "median" in name and not lanes.shape[1] % 2:
            return np.stack([low, high]).mean(0)
        if weights is None:
            return low
        shares = np.asarray(weights[:, None], dtype, like=lanes)
        return np.where(shares < 0.5, low + (high - low) * shares, high - (high - low) * (1 - shares))

    if not block.size:
        return np.full_like(block, np.nan, dtype, shape=(count, *block.shape[:-1]))
    if name.startswith("nan"):
        return _skipping_nan(of_sorted, block, count, dtype)
    lanes = np.sort(block.reshape(-1, block.shape[-1]))
    found, last = of_sorted(lanes), lanes[:, -1]
    return np.where(last == last, found, last.astype(dtype))


def _by_tiles(fn: Callable[[Any, int], Any], block: Any, dim: int) -> Any:
    """Call `fn` on a few lanes at a time. NumPy copies them and walks their stride, faster in the cache."""
    if block.ndim == 1 or not isinstance(block, np.ndarray):
        return fn(block, dim)
    across = max(set(range(block.ndim)) - {dim}, key=block.shape.__getitem__)
    count = max(1, min(block.nbytes // _TILE_BYTES, block.shape[across] // 8))
    return np.concatenate([fn(tile, dim) for tile in np.array_split(block, count, across)], across)


def _as_lanes(t: Any, dims: tuple[int, ...]) -> tuple[Any, int]:
    """Return `t` with `dims` merged into one dimension, and that dimension."""
    if len(dims) == 1:
        return t, dims[0]
    if len(dims) == t.ndim:
        return as_rows(t, t.ndim), 0
    kept = [dim for dim in range(t.ndim) if dim not in dims]
    shape = (*(t.shape[dim] for dim in kept), math.prod(t.shape[dim] for dim in dims))
    return t.transpose(*kept, *dims).reshape(shape), len(kept)


def _of_vector(name: str, t: Any, q: Any, method: str, dtype: np.dtype[Any]) -> Array:
    """Return the estimates for a cut vector, from the two values around each."""
    missing = int(np.isnan(t).sum()) if can_be_nan(t) or t.dtype.kind in "mM" else 0
    if missing == len(t) and name.startswith("nan"):
        warnings.warn("All-NaN slice encountered", RuntimeWarning, stacklevel=2)
    if missing == len(t) or (missing and not name.startswith("nan")):
        return np.full(math.prod(np.shape(q)), "NaT" if dtype.kind in "mM" else np.nan, dtype)
    count = len(t) - missing  # NaN sorts last
    below, above, weights = _neighbours(name, q, method, count)
    pairs = order_statistics(t, np.stack([below, above], 1))
    if "median" in name:
        return np.array([np.median(pairs[0, : 2 - count % 2])], dtype)
    if weights is None:
        return pairs[:, 0].astype(dtype)
    return np.concatenate(list(map(np.quantile, pairs, weights[:, None]))).astype(dtype)


def _neighbours(name: str, q: Any, method: str, count: int) -> tuple[Array, Array, Array | None]:
    """Return the places around each estimate among `count` sorted values, and the upper one's weight.

    There are no weights for a median, or a method that doesn't interpolate.
    """
    fractions = 0.5 if "median" in name else np.true_divide(q, 100) if "percentile" in name else q
    places = np.clip(_places(method, count, np.ravel(fractions).astype(float)), 0, count - 1)
    below = np.floor(places).astype(np.intp)
    if "median" in name or method in ("lower", "higher", "nearest", "inverted_cdf", "closest_observation"):
        return below, np.ceil(places).astype(np.intp), None
    return below, np.minimum(below + 1, count - 1), places - below


def _places(method: str, count: int, fractions: Array) -> Any:
    """Return where the quantiles lie among `count` sorted values. Between two, they interpolate."""
    even, scaled = (count - 1) * fractions, count * fractions
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        return scaled + (alpha + fractions * (1 - alpha - beta)) - 1
    return {
        "linear": even,
        "lower": np.floor(even),
        "higher": np.ceil(even),
        "nearest": np.around(even),
        "midpoint": (np.floor(even) + np.ceil(even)) / 2,
        "inverted_cdf": np.ceil(scaled) - 1,
        "averaged_inverted_cdf": (np.ceil(scaled) + np.floor(scaled) - 1) / 2,
        "closest_observation": np.around(scaled) - 1,
    }[method]
