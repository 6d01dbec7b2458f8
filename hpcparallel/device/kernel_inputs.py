"""Checks and shapes what users pass for vendor kernels: images, and arrays of parameters."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from ..dtypes import Array
from ..errors import ArgumentError
from ..layout.shapes import Shape, ShapeLike, as_shape


def batch_of_one(shape: Shape, is_hwc: bool, channels: ShapeLike | Iterable[int]) -> Shape:
    """Return an image's shape as (1, H, W, C) or (1, C, H, W).

    An array of one dimension is an encoded image, and keeps its shape.
    """
    if not 1 <= len(shape) <= 4:
        raise ArgumentError(
            f"An image has 1 to 4 dimensions, but shape {shape} has {len(shape)}.\n"
            "Use from_host for other arrays."
        )
    if len(shape) == 1:
        return shape
    if len(shape) == 2:
        return (1, *shape, 1) if is_hwc else (1, 1, *shape)
    batch = shape if len(shape) == 4 else (1, *shape)
    if batch[0] != 1:
        raise ArgumentError(
            f"An image is a batch of one, but shape {shape} is a batch of {batch[0]}.\n"
            "Pass one image at a time, or use from_host."
        )
    allowed = as_shape(tuple(channels) if isinstance(channels, Iterable) else channels)
    if (count := batch[3 if is_hwc else 1]) not in allowed:
        raise ArgumentError(
            f"Shape {shape}, read as {'HWC' if is_hwc else 'CHW'}, has {count} channels, but "
            f"channels={allowed}.\nCheck is_hwc, or add {count} to channels."
        )
    return batch


def parameter_array(values: ArrayLike, dtype: type[np.generic]) -> Array:
    """Return `values` as an array of `dtype`, or raise unless they are numbers of a fitting kind."""
    given = np.asarray(values)
    kinds, wanted = ("biu", "integers") if dtype is np.int64 else ("biuf", "real numbers")
    too_large = dtype is np.int64 and given.dtype.kind == "u" and (given > np.iinfo(np.int64).max).any()
    if given.size == 0 or given.dtype.kind not in kinds or too_large:
        raise ArgumentError(f"Give one or more {wanted} that fit {np.dtype(dtype)}, not {values!r}.")
    return np.atleast_1d(given).astype(dtype)
