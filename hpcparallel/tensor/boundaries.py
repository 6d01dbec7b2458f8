"""Checks the `halo`, `boundary` and `cval` arguments of a stencil."""

import datetime
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..dtypes import Array, DType, accumulation_dtype
from ..errors import ArgumentError, also_a
from ..layout.planner.halo import BOUNDARIES, Mode, Widths, sides_of
from ..layout.runs import Region
from ..layout.shapes import Shape, is_list, whole_number

Halo: TypeAlias = int | Sequence[int | Sequence[int]]
Boundary: TypeAlias = str | Sequence[str | Sequence[str]]


def halo_widths(halo: Any, ndim: int) -> Widths:
    pairs = _each_side(halo, ndim, "halo")
    return tuple((whole_number(before, "A halo"), whole_number(after, "A halo")) for before, after in pairs)


def boundary_modes(boundary: Any, ndim: int) -> tuple[Mode, ...]:
    pairs = _each_side(boundary, ndim, "boundary")
    for name in itertools.chain(*pairs):
        if not isinstance(name, str) or name not in BOUNDARIES:
            raise ArgumentError(f"A boundary is one of {list(BOUNDARIES)}, not {name!r}.")
    named = ((BOUNDARIES[before], BOUNDARIES[after]) for before, after in pairs)
    return tuple(before if before == after else (before, after) for before, after in named)


def fill_values(cval: Any, widths: Widths, modes: Sequence[Mode], dtype: DType) -> Any:
    """Return `cval` in the tensor's dtype: one 0-d array, or a pair of them for each dimension.

    Without a constant edge, this is None. A value that no ghost cell holds is taken as 0.
    """
    if not any("constant" in sides_of(mode) for mode in modes):
        return None
    used = [
        [width > 0 and side == "constant" for width, side in zip(pair, sides_of(mode), strict=True)]
        for pair, mode in zip(widths, modes, strict=True)
    ]
    if not _lists_values(cval):
        return as_fill_value(cval if any(map(any, used)) else 0, dtype)
    return tuple(
        tuple(as_fill_value(value if is_used else 0, dtype) for value, is_used in zip(*sides, strict=True))
        for sides in zip(_each_side(cval, len(modes), "cval", _lists_values), used, strict=True)
    )


def _lists_values(cval: Any) -> bool:
    """Unlike `is_list`, this takes a structured scalar, or an array of one element, as one value."""
    return isinstance(cval, list | tuple) or (isinstance(cval, np.ndarray) and cval.size > 1)


def _each_side(given: Any, ndim: int, name: str, is_many: Callable[[Any], bool] = is_list) -> list[Any]:
    """Return a (before, after) pair for each dimension."""
    entries = list(given) if is_many(given) else [given] * ndim
    if len(entries) != ndim:
        raise ArgumentError(
            f"{name}={given!r} has {len(entries)} entries, but the tensor has {ndim} dimensions.\n"
            "Give one value for all dimensions, or for each a value or (before, after), as in [(a, b)]."
        )
    pairs = [tuple(entry) if is_many(entry) else (entry, entry) for entry in entries]
    for pair in pairs:
        if len(pair) != 2:
            raise ArgumentError(f"A dimension's {name} is one value or (before, after), not {pair!r}.")
    return pairs


def beyond_edges(region: Region, shape: Shape, widths: Widths) -> Widths:
    """Return how many ghost cells on each side of a shard with elements lie outside the tensor."""
    return tuple(
        (max(0, before - runs[0].start), max(0, runs[-1].stop + after - extent))
        for runs, extent, (before, after) in zip(region, shape, widths, strict=True)
    )


def absent_cells(region: Region | None, shape: Shape, widths: Widths, modes: Sequence[Mode]) -> Widths:
    """Return how many of a shard's ghost cells on each side lie beyond a "none" edge."""
    if not region or not all(region):
        return ((0, 0),) * len(shape)
    outside = beyond_edges(region, shape, widths)
    return tuple(
        (before * (first == "none"), after * (last == "none"))
        for (before, after), (first, last) in zip(outside, map(sides_of, modes), strict=True)
    )


def without_cells(widths: Widths) -> tuple[slice, ...]:
    return tuple(slice(before, -after or None) for before, after in widths)


def constant_edges(
    region: Region | None, shape: Shape, widths: Widths, modes: Sequence[Mode], cval: Any
) -> Iterator[tuple[tuple[slice, ...], Any]]:
    """Yield a shard's ghost cells beyond each constant edge, and their value from `fill_values`."""
    if not region or not all(region):
        return
    for dim, (before, after) in enumerate(beyond_edges(region, shape, widths)):
        values = cval[dim] if isinstance(cval, tuple) else [cval] * 2
        cells = (before and slice(before), after and slice(-after, None))
        for side, mode, value in zip(cells, sides_of(modes[dim]), values, strict=True):
            if isinstance(side, slice) and mode == "constant":
                yield (*[slice(None)] * dim, side), value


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
