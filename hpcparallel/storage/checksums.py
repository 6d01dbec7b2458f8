"""Checksums for each block of a tensor, so that a rank can check exactly what it reads."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.lib.recfunctions import repack_fields

from ..comm import CommContext, allreduce_ints, deliver, propagate_errors
from ..dtypes import Array, DType
from ..errors import CorruptionError
from ..layout import Shape
from ..layout.boxes import shape_of
from ..layout.placement import Box
from ..layout.shapes import digits_of, flat_index
from .batching.tiles import blocks_touching, each_block, tile_shape, whole_box
from .filesystem.extents import bytes_of

BLOCK_BYTES = 1 << 20

_RECORD = np.dtype([("number", "<i8"), ("sum", "<u8")])
_UNWRITTEN, _CHANGED, _KNOWN = range(3)


def block_shape(shape: Shape, dtype: DType) -> Shape:
    return tile_shape(shape, BLOCK_BYTES // dtype.itemsize)


def digest_of(array: Array) -> str:
    """Return a hash of an array's values, which ignores any padding bytes."""
    if array.dtype.names:
        array = repack_fields(array, recurse=True)
    elif array.dtype.char in "gG":
        array = array.astype(complex)
    digest = xxhash.xxh3_64(f"{array.shape} {array.dtype}".encode())
    digest.update(bytes_of(np.ascontiguousarray(array)).data)
    return digest.hexdigest()


class BlockGrid(NamedTuple):
    """The checksum blocks of a tensor. They are numbered in row-major order, from `first`."""

    shape: Shape
    block: Shape
    first: int = 0

    @property
    def grid(self) -> Shape:
        return shape_of(blocks_touching(whole_box(self.shape), self.block))

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + math.prod(self.grid))

    def box(self, number: int) -> Box:
        rows = zip(digits_of(number - self.first, self.grid), self.block, self.shape, strict=True)
        return tuple((at * size, min((at + 1) * size, extent)) for at, size, extent in rows)

    def records(self, box: Box, data: Array) -> bytes:
        """Return the number and checksum of each block that `box` covers whole. `data` holds the box."""
        grid = self.grid
        pairs = [
            (
                self.first + flat_index(coords, grid),
                xxhash.xxh3_64_intdigest(bytes_of(data[(*index, ...)]).data),
            )
            for coords, index in each_block(box, self.block, self.shape)
        ]
        return np.array(pairs, _RECORD).tobytes()


def _gathered(context: CommContext, records: bytearray) -> Iterator[Array]:
    """Move each rank's records to rank 0. Collective."""
    own = bytes(records)
    records.clear()
    return (np.frombuffer(each, _RECORD) for each in deliver(context, {0: own}).values())


class ChecksumVerifier:
    """Compares what is read with a tensor's stored checksums.

    With a `context`, only rank 0 has the `sums`. It compares all ranks' checksums at `finish`.
    """

    def __init__(
        self,
        blocks: BlockGrid,
        sums: Array | None,
        context: CommContext | None,
        describe: Callable[[Box], str],
    ) -> None:
        self._blocks, self._sums, self._context, self._describe = blocks, sums, context, describe
        self._records = bytearray()

    def check(self, box: Box, data: Array) -> None:
        records = self._blocks.records(box, data)
        if self._context:
            self._records += records
        else:
            self._compare(np.frombuffer(records, _RECORD))

    def finish(self) -> None:
        """Make the comparisons that were put off. Collective, if there is a context."""
        if self._context:
            gathered = _gathered(self._context, self._records)
            with propagate_errors(self._context, "load"):
                for records in gathered:
                    self._compare(records)

    def _compare(self, records: Array) -> None:
        assert self._sums is not None
        if len(wrong := records["number"][self._sums[records["number"]] != records["sum"]]):
            raise CorruptionError(self._describe(self._blocks.box(int(wrong[0]))))


class BlockChecksums:
    """The checksums of a file that is being written. Each rank computes its own, and rank 0 keeps all."""

    def __init__(self, context: CommContext, tensors: Mapping[str, tuple[Shape, DType]]) -> None:
        self._context, self._tensors, self._records = context, tensors, bytearray()
        self._blocks: dict[str, BlockGrid] = {}
        count = 0
        for name, (shape, dtype) in tensors.items():
            self._blocks[name] = BlockGrid(shape, block_shape(shape, dtype), count)
            count = self._blocks[name].numbers.stop
        kept = count * (context.rank == 0)
        self._sums, self._states = np.zeros(kept, np.uint64), np.full(kept, _UNWRITTEN, np.uint8)

    def expect(self, name: str, window: Box) -> None:
        """Note that `window` is about to be written. Earlier writes to it must have been collected."""
        if self._context.rank == 0:
            touched = blocks_touching(window, self._blocks[name].block)
            self._part(self._states, name)[tuple(itertools.starmap(slice, touched))] = _CHANGED

    def add(self, name: str, box: Box, data: Array) -> None:
        self._records += self._blocks[name].records(box, data)

    def collect(self) -> None:
        """Send the new checksums to rank 0. Collective."""
        for records in _gathered(self._context, self._records):
            self._sums[records["number"]], self._states[records["number"]] = records["sum"], _KNOWN

    def has_pieces(self) -> bool:
        """Return whether any block was written in pieces, and so has no checksum yet. Collective."""
        return bool(allreduce_ints(self._context, np.array([np.count_nonzero(self._states == _CHANGED)]))[0])

    def written_in_pieces(self) -> list[tuple[str, Box]]:
        """Return this rank's share of the blocks that must be read back for their checksums. Collective."""
        numbers = np.flatnonzero(self._states == _CHANGED)
        shares = np.array_split(numbers, min(len(numbers), self._context.size) or 1)
        dealt = deliver(self._context, {rank: share.tobytes() for rank, share in enumerate(shares)})
        names, firsts = list(self._blocks), [blocks.first for blocks in self._blocks.values()]
        return [
            (name := names[bisect.bisect_right(firsts, number) - 1], self._blocks[name].box(number))
            for number in np.frombuffer(dealt.get(0, b""), np.intp).tolist()
        ]

    def sums_of(self, name: str) -> Array:
        """Return a tensor's checksums, on rank 0 after `collect`. A block that was never written is zeros."""
        blocks, sums, states = (
            self._blocks[name],
            self._part(self._sums, name),
            self._part(self._states, name),
        )
        lengths = [
            [(slice(count - 1), length), (slice(count - 1, None), extent - (count - 1) * length)]
            for count, length, extent in zip(sums.shape, blocks.block, blocks.shape, strict=True)
        ]
        for kind in itertools.product(*lengths) if (states == _UNWRITTEN).any() else ():
            index: Any = (*(part for part, _ in kind), ...)
            if (unwritten := states[index] == _UNWRITTEN).any():
                zeros = bytes(math.prod(length for _, length in kind) * self._tensors[name][1].itemsize)
                sums[index][unwritten] = xxhash.xxh3_64_intdigest(zeros)
        return sums

    def _part(self, array: Array, name: str) -> Array:
        blocks = self._blocks[name]
        return array[blocks.first : blocks.numbers.stop].reshape(blocks.grid)
