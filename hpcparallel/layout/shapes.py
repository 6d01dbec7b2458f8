"""Checks on the integers, shapes and axes that users pass."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from ..errors import IndexingError, LayoutError
from .limits import check_shape

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = int | Sequence[int]


def whole_number(value: Any, what: str, least: int | None = 0) -> int:
    """Return `value` as an int, if it is an integer of at least `least`."""
    try:
        number = None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise LayoutError(f"{what} must be an integer, not {value!r}.")
    if least is not None and number < least:
        raise LayoutError(f"{what} must be at least {least}, not {number}.")
    return number


def is_list(value: object) -> TypeGuard[Iterable[Any]]:
    """Return whether `value` is an ordered collection of items, and not a string, set or dict."""
    unsuitable = isinstance(value, str | bytes | set | frozenset | dict)
    return not unsuitable and bool(np.iterable(value))


def as_shape(shape: ShapeLike, least: int = 0) -> Shape:
    """Return a shape as a tuple of ints. A lone integer is a 1-D shape."""
    extents: tuple[Any, ...] = tuple(shape) if is_list(shape) else (shape,)
    if all(type(extent) is int and extent >= least for extent in extents):
        return extents
    what = f"Each extent of shape {extents}"
    return tuple(whole_number(extent, what, least) for extent in extents)


def reshaped(shape: Shape, new_shape: ShapeLike) -> Shape:
    """Return `new_shape` with its -1 worked out, if it has as many elements as `shape`."""
    asked = as_shape(new_shape, least=-1)
    check_shape(shape)
    check_shape(asked)
    size, known = math.prod(shape), math.prod(extent for extent in asked if extent != -1)
    if asked.count(-1) > 1 or (-1 in asked and known == 0):
        raise LayoutError(f"The -1 in shape {asked} is ambiguous. Give the extents in full.")
    result = tuple(size // known if extent == -1 else extent for extent in asked)
    if math.prod(result) != size:
        has = f"a multiple of {known}" if -1 in asked else known
        raise LayoutError(
            f"Shape {shape} has {size} elements, but shape {asked} has {has}.\n"
            "A reshape keeps every element: give a shape of the same size."
        )
    return result


def as_dimension(axis: Any, ndim: int) -> int:
    """Return `axis` counted from the front."""
    number = whole_number(axis, "An axis", least=None)
    if not -ndim <= number < ndim:
        raise IndexingError(f"Axis {number} is out of range for {ndim} dimensions.")
    return number % ndim


def flat_index(digits: Iterable[int], extents: Iterable[int]) -> int:
    """Return the row-major position of `digits`. Unlike `np.ravel_multi_index`, this can't overflow."""
    index = 0
    for digit, extent in zip(digits, extents, strict=True):
        index = index * extent + digit
    return index


def digits_of(index: int, extents: Sequence[int]) -> tuple[int, ...]:
    """Return the digits at a row-major position. This is the inverse of `flat_index`."""
    digits = []
    for extent in reversed(extents):
        index, digit = divmod(index, extent)
        digits.append(digit)
    return tuple(reversed(digits))


def c_strides(shape: Sequence[int], itemsize: int = 1) -> tuple[int, ...]:
    """Return the strides of a row-major array."""
    return tuple(itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def expand_index(index: Any, shape: Shape, what: str) -> tuple[list[Any], bool]:
    """Return an entry for each dimension, with any None left in place, and whether `index` has a `...`."""
    entries = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise IndexingError(f"{what} may have at most one `...`, unlike {index!r}.")
    named = sum(entry is not None for entry in entries) - len(ellipses)
    if named > len(shape):
        raise IndexingError(f"{what} has {named} entries, but shape {shape} has {len(shape)} dimensions.")
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [slice(None)] * (len(shape) - named)
    return entries, bool(ellipses)
