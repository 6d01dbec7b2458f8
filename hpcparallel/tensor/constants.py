"""The value beyond a constant edge, which ghost cells must hold in the tensor's own dtype."""

import datetime
from typing import Any

import numpy as np

from ..dtypes import Array, DType
from ..errors import ArgumentError, also_a
from .operands import widened


def held_as(cval: Any, dtype: DType) -> Array:
    """`cval` as a 0-d array. SciPy never casts it, so a cast may round a float, and change nothing else."""
    try:
        given = np.asarray(cval)
        if isinstance(cval, datetime.date | datetime.timedelta) and dtype.kind in "Mm":
            given = given.astype(dtype.kind + "8")
        is_narrowed = given.dtype.kind == "c" and dtype.kind != "c"  # of which NumPy would only warn
        with np.errstate(all="ignore"):
            held = np.full((), given.real if is_narrowed else cval, dtype)
            if not (is_narrowed and given.imag.any()) and _is_kept(given, held):
                return held
    except (TypeError, ValueError, OverflowError) as error:
        raise also_a(ArgumentError, type(error), _refusal(cval, dtype)) from error
    raise ArgumentError(_refusal(cval, dtype))


def _refusal(cval: Any, dtype: DType) -> str:
    return (
        f"cval={cval!r} is not a value of dtype {dtype}, in which the ghost cells hold it.\n"
        "Give a cval of that dtype, or convert the tensor first, as in t.astype(float)."
    )


def _is_kept(given: Array, held: Array) -> bool:
    dtype = held.dtype
    if dtype.names:  # NumPy fills fields by position, or all from one number
        parts = [given[name] for name in given.dtype.names or ()] or [given] * len(dtype.names)
        return all(map(_is_kept, parts, (held[name] for name in dtype.names)))
    if given.dtype.kind in "SUMm":
        wider = given.astype(dtype.kind) if dtype.kind in "SUMm" else held
        return bool(np.all((held == wider) | (wider != wider)))
    if widened(dtype).kind in "SUV" or held.tolist() == given.tolist():  # Python compares numbers exactly
        return True
    if dtype.kind in "Mm":
        return bool(np.all(np.isnat(held) | (held.astype(np.int64) == given)))
    if dtype.kind == "b" or "int" in dtype.name:
        return bool(np.all(held.astype(object) == given.astype(object)))
    # Even the narrowest float rounds by less than this, so a larger error is an overflow.
    found, wanted = (
        np.array([z.real, z.imag]) for z in (each.astype(np.clongdouble) for each in (held, given))
    )
    return bool(np.isclose(found, wanted, rtol=0.34, atol=0.25, equal_nan=True).all())
