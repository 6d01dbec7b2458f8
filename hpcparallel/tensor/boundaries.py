"""Checks the `halo`, `boundary` and `cval` arguments of a stencil."""

import datetime
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ..dtypes import Array, DType, accumulation_dtype
from ..errors import ArgumentError, also_a
from ..layout.planner.halo import BOUNDARIES, Widths
from ..layout.shapes import is_list, whole_number

Halo: TypeAlias = int | Sequence[int | Sequence[int]]
Boundary: TypeAlias = str | Sequence[str]


def halo_widths(halo: Any, ndim: int) -> Widths:
    widths = []
    for width in _one_each(halo, ndim, "halo"):
        pair = tuple(width) if is_list(width) else (width, width)
        if len(pair) != 2:
            raise ArgumentError(f"A dimension's halo is an int or (before, after), not {width!r}.")
        widths.append((whole_number(pair[0], "A halo"), whole_number(pair[1], "A halo")))
    return tuple(widths)


def boundary_modes(boundary: Any, ndim: int) -> tuple[str, ...]:
    names = _one_each(boundary, ndim, "boundary")
    if unknown := [name for name in names if not isinstance(name, str) or name not in BOUNDARIES]:
        raise ArgumentError(f"A boundary is one of {list(BOUNDARIES)}, not {unknown[0]!r}.")
    return tuple(BOUNDARIES[name] for name in names)


def _one_each(given: Any, ndim: int, name: str) -> list[Any]:
    entries = list(given) if is_list(given) else [given] * ndim
    if len(entries) != ndim:
        raise ArgumentError(
            f"{name}={given!r} has {len(entries)} entries, but the tensor has {ndim} dimensions.\n"
            "Give one value for all dimensions, or one for each."
        )
    return entries


def as_fill_value(cval: Any, dtype: DType) -> Array:
    """Return `cval` as a 0-d array of the tensor's dtype.

    SciPy never casts `cval`. To match its results, the cast may round a float, but must change nothing else.
    """
    try:
        given = np.asarray(cval)
        if isinstance(cval, datetime.date | datetime.timedelta) and dtype.kind in "Mm":
            given = given.astype(dtype.kind + "8")
        is_narrowed = given.dtype.kind == "c" and dtype.kind != "c"  # NumPy would only warn of this.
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
    """Return whether the cast value `held` still means the same as `given`."""
    dtype = held.dtype
    if dtype.names:  # NumPy fills the fields by position, or all from one number.
        parts = [given[name] for name in given.dtype.names or ()] or [given] * len(dtype.names)
        return all(map(_is_kept, parts, (held[name] for name in dtype.names)))
    if given.dtype.kind in "SUMm":
        wider = given.astype(dtype.kind) if dtype.kind in "SUMm" else held
        return bool(np.all((held == wider) | (wider != wider)))
    if (
        accumulation_dtype(dtype).kind in "SUV" or held.tolist() == given.tolist()
    ):  # Python compares numbers exactly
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
