"""`Memory`, which is all that the exchange asks of a device, and the strided parts that it copies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..dtypes import Array, DType
from ..layout.planner.transfer import View
from ..layout.shapes import c_strides

T = TypeVar("T")


class Strided(NamedTuple):
    """Runs of `width` adjacent bytes, one at each point of `shape`.

    `offset` and `strides` are in bytes from a block's first element. They may be negative, and the
    strides of a source may be 0.
    """

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    width: int

    @property
    def nbytes(self) -> int:
        return self.width * math.prod(self.shape)


class Reused(list[T]):
    """A list of parts, or of pairs of parts, that never changes and is copied often.

    A device may keep a compiled form of it.
    """

    compiled: Any = None


def coalesce_views(itemsize: int, *views: View) -> list[Strided]:
    """Describe views of one shape with as few dimensions, and with runs as wide, as all of them allow."""
    shape = [itemsize]
    strides = [[1] for _ in views]
    for dim in reversed(range(len(views[0].shape))):
        if (extent := views[0].shape[dim]) == 1:
            continue
        if all(view.strides[dim] == shape[0] * own[0] for view, own in zip(views, strides, strict=True)):
            shape[0] *= extent
        else:
            shape.insert(0, extent)
            for view, own in zip(views, strides, strict=True):
                own.insert(0, view.strides[dim])
    return [
        Strided(view.offset, tuple(shape[:-1]), tuple(own[:-1]), shape[-1])
        for view, own in zip(views, strides, strict=True)
    ]


class Memory(ABC):
    """A block's bytes. Work may be queued: host buffers are in use until `synchronize` returns."""

    __slots__ = ("strides",)

    strides: tuple[int, ...]

    @abstractmethod
    def pack(self, parts: Sequence[Strided], into: Array) -> None:
        """Lay `parts` end to end, in row-major order, at the start of the host bytes `into`."""

    @abstractmethod
    def unpack(self, data: Array, parts: Sequence[Strided]) -> None:
        """Copy the host bytes `data` into `parts`. This is the inverse of `pack`."""

    @abstractmethod
    def copy_from(self, source: "Memory", pairs: Sequence[Sequence[Strided]]) -> None:
        """Copy each (part of `source`, part of this). Both blocks are on one device."""

    def add(self, data: Array, parts: Sequence[Strided], dtype: DType) -> None:
        """Unpack `data`, but add it to what is there.

        If a part repeats an element, all its values are added.

        This works through the host, so it serves devices that can't compute.
        """
        at = 0
        for part in parts:
            values, distinct = without_repeats(as_values(data, at, None, part, dtype), part)
            held = np.empty(distinct.nbytes, np.uint8)
            self.pack([distinct], held)
            self.synchronize()
            with np.errstate(all="ignore"):
                as_values(held, 0, None, distinct, dtype)[...] += values
            self.unpack(held, [distinct])
            self.synchronize()
            at += part.nbytes

    def pin(self, host: Array) -> None:  # noqa: B027
        """Make copies to and from mapped host memory as fast as the device allows, while it lasts."""

    @property
    def is_exposed(self) -> bool:
        """Whether MPI can use this memory in place."""
        return False

    def exposed(self, part: Strided) -> Any:
        """Return one run of bytes as a buffer for MPI, or None unless the memory `is_exposed`."""
        return None

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work that is queued on the block, the user's kernels included."""


def as_values(
    data: Array, offset: int, strides: tuple[int, ...] | None, part: Strided, dtype: DType
) -> Array:
    """View host bytes in the shape of `part`, with one more dimension for the values in a run.

    Strides of None mean that the runs lie end to end.
    """
    shape = (*part.shape, part.width // dtype.itemsize)
    return np.ndarray(shape, dtype, data, offset, None if strides is None else (*strides, dtype.itemsize))


def without_repeats(values: Array, part: Strided) -> tuple[Array, Strided]:
    """Sum `values` over the dimensions in which `part` has stride 0, and give those extent 1."""
    repeated = tuple(dim for dim, stride in enumerate(part.strides) if not stride)
    if not repeated:
        return values, part
    with np.errstate(all="ignore"):
        values = values.sum(repeated, values.dtype.type, keepdims=True)
    return values, part._replace(shape=values.shape[:-1])


def bounds(part: Strided) -> tuple[int, int]:
    """Return the offset of a non-empty part's lowest byte, and the offset after its highest."""
    reaches = [(extent - 1) * stride for extent, stride in zip(part.shape, part.strides, strict=True)]
    low = part.offset + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + part.width


def packed(part: Strided, offset: int) -> Strided:
    """Return where the runs of `part` lie once they are laid end to end from `offset`."""
    return Strided(offset, part.shape, c_strides(part.shape, part.width), part.width)


def shifted(part: Strided, by: int) -> Strided:
    return Strided(part.offset + by, *part[1:])


def is_row_major(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Return whether items follow one another without gaps."""
    steps = zip(shape, strides, c_strides(shape, itemsize), strict=True)
    return 0 in shape or all(extent == 1 or stride == dense for extent, stride, dense in steps)


def is_one_run(part: Strided) -> bool:
    return not part.shape or is_row_major(part.shape, part.strides, part.width)
