"""A checksum for each block of a tensor, so that any rank can check what it reads, and only that."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.lib.recfunctions import repack_fields

from ..dtypes import Array, DType
from ..layout import Shape
from ..layout.placement import Box
from .batches import blocks_touching, blocks_within, each_block, shape_of, tile_shape, whole_box
from .raw import bytes_of

BLOCK_BYTES = 1 << 20


def block_shape(shape: Shape, dtype: DType) -> Shape:
    return tile_shape(shape, BLOCK_BYTES // dtype.itemsize)


def grid_shape(shape: Shape, block: Shape) -> Shape:
    return shape_of(blocks_touching(whole_box(shape), block))


def checksums_in(box: Box, data: Array, block: Shape, shape: Shape) -> Iterator[tuple[Shape, int]]:
    """The coordinates and checksum of each block that `box`, whose values `data` holds, covers whole."""
    for coords, index in each_block(box, block, shape):
        yield coords, xxhash.xxh3_64_intdigest(bytes_of(data[(*index, ...)]).data)


def digest_of(array: Array) -> str:
    """Equal for arrays that hold the same values, whatever lies in their padding."""
    if array.dtype.names:
        array = repack_fields(array, recurse=True)
    elif array.dtype.char in "gG":
        array = array.astype(complex)
    digest = xxhash.xxh3_64(f"{array.shape} {array.dtype}".encode())
    digest.update(bytes_of(np.ascontiguousarray(array)).data)
    return digest.hexdigest()


class Tally:
    """One rank's share of the checksums of a tensor that is being written. The ranks' shares add up."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.block, self._itemsize = shape, block_shape(shape, dtype), dtype.itemsize
        self.sums = np.zeros(grid_shape(shape, self.block), np.uint64)
        self._touched = np.zeros(self.sums.shape, bool)
        self._in_pieces = np.zeros(self.sums.shape, bool)

    def expect(self, window: Box) -> None:
        """All ranks note that `window` is about to be written."""
        touched = _index(blocks_touching(window, self.block))
        self.sums[touched], self._touched[touched], self._in_pieces[touched] = 0, True, True
        self._in_pieces[_index(blocks_within(window, self.block, self.shape))] = False

    def add(self, box: Box, data: Array) -> None:
        for coords, checksum in checksums_in(box, data, self.block, self.shape):
            self.sums[coords] = checksum

    def note_all_written(self, sums: Array) -> None:
        """In place of `expect`, afterwards. `sums` are all ranks' so far: 0 where none saw a block whole."""
        self._touched[...], self._in_pieces[...] = True, sums.reshape(self.sums.shape) == 0

    @property
    def has_pieces(self) -> bool:
        return bool(self._in_pieces.any())

    def written_in_pieces(self, rank: int, size: int) -> Iterator[Box]:
        """This rank's share of the blocks that no rank saw whole, and that must be read back."""
        for coords in np.array_split(np.argwhere(self._in_pieces), size)[rank].tolist():
            yield tuple(
                (at * length, min((at + 1) * length, extent))
                for at, length, extent in zip(coords, self.block, self.shape, strict=True)
            )

    def add_unwritten(self) -> None:
        """What was never written reads as zeros. Only one rank adds these."""
        lengths = [
            [(slice(count - 1), length), (slice(count - 1, None), extent - (count - 1) * length)]
            for count, length, extent in zip(self.sums.shape, self.block, self.shape, strict=True)
        ]
        for kind in itertools.product(*lengths):
            index: Any = (*(part for part, _ in kind), ...)
            if (unwritten := ~self._touched[index]).any():
                zeros = bytes(math.prod(length for _, length in kind) * self._itemsize)
                self.sums[index][unwritten] = xxhash.xxh3_64_intdigest(zeros)


def _index(box: Box) -> Any:
    return tuple(itertools.starmap(slice, box))
