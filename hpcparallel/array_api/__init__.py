"""The array API standard, version 2024.12, for ShardedTensors: what `t.__array_namespace__()` returns.

Most functions are NumPy's namesakes, with 0-d tensors in place of scalars (`wrapping`). `functions` has those
that differ from NumPy's. Libraries also look here for names beyond the standard, so every other NumPy
function that takes a tensor is found too. `cutting` keeps large results cut, and `xarray_patches` covers the
few places where xarray doesn't ask the namespace.
"""

from typing import Any

import numpy as np

from ..tensor.registry import is_declared
from . import fft, functions, linalg, special
from .functions import *  # noqa: F403
from .inspection import __array_namespace_info__
from .wrapping import from_numpy, standard

__array_api_version__ = "2024.12"

_SAME_AS_NUMPY = """
bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128
e inf nan newaxis pi isdtype result_type lib
"""
_NAMESAKES = """
abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or
bitwise_right_shift bitwise_xor ceil conj copysign cos cosh divide equal exp expm1 floor floor_divide greater
greater_equal hypot imag isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and
logical_not logical_or logical_xor maximum minimum multiply negative nextafter not_equal positive pow real
reciprocal remainder round sign signbit sin sinh sqrt square subtract tan tanh trunc

all any argmax argmin count_nonzero cumulative_prod cumulative_sum diff max mean min prod std sum var
nonzero searchsorted take take_along_axis unique_all unique_counts unique_inverse unique_values where

broadcast_to flip moveaxis permute_dims repeat roll squeeze tile tril triu unstack
matmul matrix_transpose tensordot vecdot
"""
_FROM_NUMPY = {name: getattr(np, name) for name in _SAME_AS_NUMPY.split()} | from_numpy(np, _NAMESAKES)
globals().update(_FROM_NUMPY)

__all__ = ["__array_namespace_info__", "fft", "linalg", "special"]
__all__ += [*functions.__all__, *_FROM_NUMPY]


def __getattr__(name: str) -> Any:
    function = None if name.startswith("_") else getattr(np, name, None)
    if isinstance(function, np.ufunc) or (callable(function) and is_declared(function)):
        return standard(function)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
