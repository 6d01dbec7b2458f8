"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from ... import dtypes
from ...errors import ArgumentError, UnsupportedError
from ..lost_writes import watch_copy
from ..primitives.elementwise import apply_function, elementwise
from ..primitives.operands import NumpyErrors, as_array_operand, namespace_for, whole_value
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
    namespace_for("astype", x.device, np.empty(0, wanted))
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
def nan_to_num(
    x: ShardedTensor, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> ShardedTensor:
    """Replace NaN and infinities with finite numbers."""
    result = apply_function("nan_to_num", x, nan=nan, posinf=posinf, neginf=neginf)
    return (
        result
        if copy
        else elementwise("nan_to_num", lambda xp, parts, into: xp.copyto(into[0], parts[0]), [result], x)
    )


@operation(np.fix, collective=When.IF_PENDING)
def fix(x: ShardedTensor) -> Any:
    """Round towards zero."""
    return np.trunc(x)


def _declare_by_numpy(name: str, summary: str) -> None:
    def function(x: ShardedTensor) -> ShardedTensor:
        return apply_function(name, x)

    function.__doc__ = summary
    operation(getattr(np, name), collective=When.IF_PENDING)(function)


_declare_by_numpy("i0", "Return the modified Bessel function of order 0.")
_declare_by_numpy("sinc", "Return the normalised sinc function.")
_declare_by_numpy("isposinf", "Return where the values are positive infinity.")
_declare_by_numpy("isneginf", "Return where the values are negative infinity.")
_declare_by_numpy("isreal", "Return where the imaginary parts are 0.")
_declare_by_numpy("iscomplex", "Return where the imaginary parts are not 0.")


@operation(np.real_if_close)
def real_if_close(a: ShardedTensor, tol: float = 100) -> ShardedTensor:
    """Return the real parts if all imaginary parts are close to 0."""
    is_real = a.dtype.kind != "c" or np.all(abs(a.imag) < (np.finfo(a.dtype).eps * tol if tol > 1 else tol))
    return a.real if is_real else watch_copy(a.copy(), a, "the result of real_if_close of")


@operation(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    """Evaluate a polynomial. Every rank holds its coefficients."""
    result = np.zeros_like(x)
    for coefficient in np.asarray(whole_value(p)):
        result = result * x + coefficient
    return result
