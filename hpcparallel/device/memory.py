"""All that the exchange asks of a device: pack, unpack, copy and synchronise."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..dtypes import Array
from ..layout.transfer import View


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


def widened(itemsize: int, *views: View) -> list[Strided]:
    """Describe views of one shape in as few dimensions, and runs as wide, as all of them allow."""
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
        """The inverse of `pack`."""

    @abstractmethod
    def copy_from(self, source: "Memory", pairs: Sequence[Sequence[Strided]]) -> None:
        """Copy each (part of `source`, part of this). Both blocks are on one device."""

    @abstractmethod
    def exposed(self, part: Strided) -> Any:
        """One run of bytes as a buffer that MPI can use in place, or None if it must be staged."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work that is queued on the block, the user's kernels included."""
