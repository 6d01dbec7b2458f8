"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from ... import dtypes
from ...errors import ArgumentError, UnsupportedError
from ..lost_writes import watch_copy
from ..primitives.elementwise import apply_function, elementwise
from ..primitives.operands import NumpyErrors, as_array_operand
from ..registry import When, operation
from ..sharded import ShardedTensor, resolved


@operation(np.astype, method="astype", collective=When.IF_PENDING)
def astype(
    x: ShardedTensor, dtype: DTypeLike, *, casting: Any = "unsafe", copy: bool = True
) -> ShardedTensor:
    """Return the values in another dtype.

    Parameters
    ----------
    dtype : dtype
        The new dtype.
    casting : str
        Which conversions are allowed, such as "safe" or "unsafe".
    copy : bool
        If false, a tensor that already has the dtype is returned itself.
    """
    with NumpyErrors("astype"):
        if not np.can_cast(x.dtype, wanted := dtypes.as_dtype(dtype), casting):
            raise UnsupportedError(f"{x.dtype} can't be cast to {wanted} under casting={casting!r}.")
    if not copy and x.dtype == dtype:
        return watch_copy(resolved(x), x, "the sum of the addends of")
    return elementwise("astype", lambda xp, parts, _: parts[0].astype(dtype), [x])


@operation(np.real, method="real", is_property=True, collective=When.IF_PENDING)
def real(val: ShardedTensor) -> ShardedTensor:
    """Return a copy of the real parts."""
    result = elementwise("real", lambda xp, parts, _: parts[0].real.copy(), [val])
    return watch_copy(result, val, "the real part of")


@operation(np.imag, method="imag", is_property=True, collective=When.IF_PENDING)
def imag(val: ShardedTensor) -> ShardedTensor:
    """Return a copy of the imaginary parts."""
    result = elementwise("imag", lambda xp, parts, _: parts[0].imag.copy(), [val])
    return watch_copy(result, val, "the imaginary part of")


@operation(method="conj", collective=When.IF_PENDING)
def conj(val: ShardedTensor) -> ShardedTensor:
    """Return the complex conjugate."""
    # Unlike the ufunc, NumPy's method keeps booleans, and returns a real array itself.
    result = val.copy() if val.dtype == bool else cast(ShardedTensor, np.conjugate(val))
    return result if val.dtype.kind == "c" else watch_copy(result, val, "the conjugate of")


@operation(method="conjugate", collective=When.IF_PENDING)
def conjugate(val: ShardedTensor) -> ShardedTensor:
    """Return the complex conjugate, as `conj` does."""
    return conj(val)


@operation(np.angle, collective=When.IF_PENDING)
def angle(z: ShardedTensor, deg: bool = False) -> ShardedTensor:
    """Return the angle of each complex value."""
    return apply_function("angle", z, deg=deg)


@operation(np.clip, collective=When.IF_MOVING)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> ShardedTensor:
    """Return the values, limited to an interval."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ArgumentError("clip got a bound twice. Give a_min and a_max, or else min and max.")
    bounds = min if a_min is None else a_min, max if a_max is None else a_max
    return apply_function("clip", as_array_operand(a), *bounds, out=out)


@operation(method="clip", collective=When.IF_MOVING)
def _clip_method(t: ShardedTensor, min: Any = None, max: Any = None, out: Any = None) -> ShardedTensor:
    """Return the values, limited to an interval.

    Parameters
    ----------
    min, max : ShardedTensor, array or scalar, optional
        The lower and the upper bound.
    out : ShardedTensor, optional
        A tensor to write the result into.
    """
    return clip(t, min, max, out)


@operation(np.round, np.around, method="round", collective=When.IF_PENDING)
def round(a: ShardedTensor, decimals: int = 0) -> ShardedTensor:
    """Return the values, rounded to `decimals` places."""
    # Some versions of NumPy return an array of integers itself.
    return elementwise("round", lambda xp, parts, _: xp.array(xp.round(parts[0], decimals)), [a])


@operation(np.nan_to_num, collective=When.IF_PENDING)
def nan_to_num(x: ShardedTensor, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> ShardedTensor:
    """Replace NaN and infinities with finite numbers."""
    return apply_function("nan_to_num", x, nan=nan, posinf=posinf, neginf=neginf)
