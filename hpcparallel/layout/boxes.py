"""Boxes of indices: arithmetic on them, and reading and checking those of `Layout.from_boxes`."""

import functools
from collections import Counter
from typing import Any, TypeAlias

import xxhash

from ..dtypes import Array
from ..errors import LayoutError
from .placement import Box, Boxes
from .runs import interval
from .shapes import Shape, whole_number

_PRIME = 2**127 - 1

OpenBox: TypeAlias = tuple[tuple[int | None, int | None], ...]
"""A box as the user wrote it: an end may be None, or count from the end of the dimension."""


def read_box(rank: int, box: Any) -> OpenBox:
    """Check a user's box, and return it as (start, stop) pairs."""
    slices = box if isinstance(box, tuple | list) else (box,)
    if slices and slices[-1] is ...:
        slices = slices[:-1]
    if not all(isinstance(part, slice) and _has_no_step(part) for part in slices):
        raise LayoutError(
            f"The box of rank {rank} must be slices without steps, such as np.s_[:4, 2:], not {box!r}."
        )

    def end(value: Any) -> int | None:
        return None if value is None else whole_number(value, f"An end of rank {rank}'s box", least=None)

    return tuple((end(part.start), end(part.stop)) for part in slices)


def _has_no_step(part: slice) -> bool:
    return part.step is None or whole_number(part.step, "A box's step", least=None) == 1


def show_box(box: OpenBox) -> str:
    slices = (":".join("" if end is None else str(end) for end in ends) for ends in box)
    return f"[{', '.join(slices) or '()'}]"


def tile(shape: Shape, boxes: dict[int, OpenBox]) -> Boxes:
    """Apply boxes to a shape, and raise unless they cover it exactly once. Equal boxes are replicas."""
    placed = Boxes(shape, {rank: _close(rank, box, shape) for rank, box in boxes.items()})
    if (index := _first_fault(placed.boxes, shape)) is not None:
        raise _fault_at(index, placed)
    return placed


def _first_fault(boxes: list[Box], shape: Shape) -> tuple[int, ...] | None:
    """Return the first index that no box covers or that two boxes cover, or None if there is none.

    Boxes tile a shape exactly when their signed corners cancel those of the shape. A box has 2**ndim corners,
    which are too many to list. So each border is replaced by a hash, and each box by the product of the
    differences of those hashes. That product has one term for each corner.
    """
    boxes = [*boxes, tuple((0, extent) for extent in shape)]
    signs = [1] * (len(boxes) - 1) + [-1]
    number = functools.cache(lambda dim, at: xxhash.xxh3_128_intdigest(b"%d %d" % (dim, at)))

    def inner(box: Box, dim: int) -> int:
        sides = (
            number(later, low) - number(later, high) for later, (low, high) in enumerate(box) if later > dim
        )
        return functools.reduce(lambda product, side: product * side % _PRIME, sides, 1)

    index = []
    for dim in range(len(shape)):
        balance: Counter[int] = Counter()
        for box, sign in zip(boxes, signs, strict=True):
            term = sign and sign * inner(box, dim)
            balance[box[dim][0]] += term
            balance[box[dim][1]] -= term
        if not (faults := [at for at, total in balance.items() if total % _PRIME]):
            return None
        index.append(at := min(faults))
        signs = [
            sign * ((box[dim][0] == at) - (box[dim][1] == at)) for box, sign in zip(boxes, signs, strict=True)
        ]
    return tuple(index) or None


def _close(rank: int, box: OpenBox, shape: Shape) -> Box:
    """Return the box with its open and negative ends worked out for `shape`."""
    closed = []
    for (start, stop), extent in zip(box + ((None, None),) * (len(shape) - len(box)), shape, strict=True):
        if any(end is not None and abs(end) > extent for end in (start, stop)):
            raise LayoutError(f"The box {show_box(box)} of rank {rank} reaches outside shape {shape}.")
        low, high, _ = slice(start, stop).indices(extent)
        closed.append((low, max(low, high)))
    return tuple(closed)


def _fault_at(index: tuple[int, ...], placed: Boxes) -> LayoutError:
    """Return the error for a gap or an overlap at `index`."""
    cells = [cell[0] for cell in placed.cells_touching(tuple(interval(at, at + 1) for at in index))]
    if not cells:
        return LayoutError(
            f"The boxes leave a gap in shape {placed.shape}: no rank holds index {index}.\n"
            "Make the boxes cover every index."
        )
    first, second = (
        f"{show_box(placed.boxes[cell])} of rank {placed.holders[cell][0]}" for cell in cells[:2]
    )
    return LayoutError(
        f"The boxes {first} and {second} partly overlap, at index {index}.\n"
        "Make them disjoint, or equal if they are replicas."
    )


def with_interval(box: Box, dim: int, ends: tuple[int, int]) -> Box:
    """Return the box with other ends in dimension `dim`."""
    return (*box[:dim], ends, *box[dim + 1 :])


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def contains(outer: Box, inner: Box) -> bool:
    return all(a <= start and stop <= b for (a, b), (start, stop) in zip(outer, inner, strict=True))


def intersection(one: Box, other: Box) -> Box | None:
    """Return the box of the indices that both boxes have, or None if there are none."""
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return box if all(start < stop for start, stop in box) else None


def slices_within(outer: Box, inner: Box) -> tuple[slice, ...]:
    """Return the slices that select `inner` from an array that holds `outer`."""
    return tuple(slice(start - a, stop - a) for (a, _), (start, stop) in zip(outer, inner, strict=True))


def part_of(array: Array, outer: Box, inner: Box) -> Array:
    """Return a view of `inner`, given an array that holds `outer`."""
    index: Any = (*slices_within(outer, inner), ...)
    part: Array = array[index]
    return part
