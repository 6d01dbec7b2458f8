"""Memory for NumPy arrays."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..dtypes import Array, DType
from .memory import Memory, Strided

_BYTE = np.dtype(np.uint8)


class HostMemory(Memory):
    __slots__ = ("_bytes", "_origin")

    def __init__(self, array: Array) -> None:
        self.strides = array.strides
        self._bytes, self._origin = (array, 0) if array.flags.forc else _spanned_bytes(array)

    def view(self, part: Strided) -> Array:
        offset, shape, strides, width = part
        return np.ndarray(shape, _item(width), self._bytes, self._origin + offset, strides)

    def pack(self, parts: Sequence[Strided], into: Array) -> None:
        at = 0
        for part in parts:
            view = self.view(part)
            np.ndarray(part.shape, view.dtype, into, at)[...] = view
            at += view.nbytes

    def unpack(self, data: Array, parts: Sequence[Strided]) -> None:
        at = 0
        for part in parts:
            view = self.view(part)
            view[...] = np.ndarray(part.shape, view.dtype, data, at)
            at += view.nbytes

    def copy_from(self, source: Memory, pairs: Sequence[Sequence[Strided]]) -> None:
        assert isinstance(source, HostMemory)
        for theirs, ours in pairs:
            self.view(ours)[...] = source.view(theirs)

    def exposed(self, part: Strided) -> Array:
        return np.ndarray(part.width, _BYTE, self._bytes, self._origin + part.offset)

    def synchronize(self) -> None:
        """NumPy queues nothing."""


@functools.lru_cache(maxsize=1024)
def _item(width: int) -> DType:
    """A run as one item: NumPy copies short runs several times faster that way."""
    return np.dtype(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")


def _spanned_bytes(array: Array) -> tuple[Array, int]:
    """The bytes from an array's lowest address to its highest, and where its first element is in them."""
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
    length = sum(map(abs, reaches)) + array.itemsize
    spanned = as_strided(np.ndarray(array.itemsize, _BYTE, lowest), (length,), (1,))
    return spanned, -sum(reach for reach in reaches if reach < 0)
