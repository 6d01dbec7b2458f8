"""Binds a kernel to the tiles that it computes, so that a run only supplies addresses and scalars."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...device.addresses import address_of
from ...dtypes import Array, DType
from . import text
from .numpy_loops import loop_of
from .text import Instruction, Listing

# In rows up to these lengths, starting a row takes longer than computing it.
_SHORT_ROW, _SHORT_FOR_A_CALL = 4, 24


class Tiles(NamedTuple):
    """Boxes in which each pointer of a kernel has constant strides. The first index is the tile's."""

    extents: Array
    """By dimension."""
    bases: Array
    """By pointer: the number of the buffer that it points into."""
    offsets: Array
    """By pointer, in bytes."""
    strides: Array
    """By dimension and pointer, in bytes."""

    def with_long_rows(self) -> "Tiles":
        """Return the same tiles, with the last dimensions joined where possible, and at least two."""
        extents, strides = self.extents, self.strides
        while extents.shape[1] > 1 and (strides[:, -2] == strides[:, -1] * extents[:, -1:]).all():
            extents = np.column_stack([extents[:, :-2], extents[:, -2] * extents[:, -1]])
            strides = np.delete(strides, -2, 1)
        if extents.shape[1] == 1:
            extents, strides = np.insert(extents, 0, 1, 1), np.insert(strides, 0, 0, 1)
        return self._replace(extents=extents, strides=strides)

    def by_columns(self) -> "Tiles":
        """Return tiles that take short rows a chunk of them at a time, column by column.

        Each tile becomes two: its whole chunks, and the rest.
        """
        *outer, rows, columns = self.extents.T
        chunks, rest = divmod(rows, text.CHUNK)
        whole = np.column_stack([*outer, chunks, columns, np.full_like(rows, text.CHUNK)])
        extents = np.stack([whole, np.column_stack([*outer, rest > 0, columns, rest])], 1)
        down = self.strides[:, -2:-1]
        strides = np.concatenate([self.strides[:, :-2], down * text.CHUNK, self.strides[:, -1:], down], 1)
        offsets = np.stack([self.offsets, self.offsets + down[:, 0] * text.CHUNK * chunks[:, None]], 1)
        extents, offsets = (each.reshape(2 * len(rows), -1) for each in (extents, offsets))
        return Tiles(extents, self.bases.repeat(2, 0), offsets, strides.repeat(2, 0))


class BoundKernel:
    """A kernel with its table of tiles and its frame.

    With `combine`, it reduces by that ufunc. With `banks`, it adds up all values in that many banks of lanes.
    """

    def __init__(
        self,
        program: list[Instruction],
        scalars: Sequence[DType],
        tiles: Tiles,
        bases: int,
        combine: np.ufunc | None,
        banks: int,
    ) -> None:
        compiler = importlib.import_module(".compiler", __package__)
        tiles, self.count = tiles.with_long_rows(), len(tiles.extents)
        rows, length = tiles.extents[:, -2:].max(0)
        has_calls = combine or any(each.op == "call" for each in program)
        if rows >= text.CHUNK // 4 and length <= (_SHORT_FOR_A_CALL if has_calls else _SHORT_ROW):
            tiles = tiles.by_columns()
        ending = "add" if banks else "call" if combine else "store"
        listing = Listing(program, _steps(program, tiles, ending != "store"), len(scalars), ending)
        kernel = compiler.kernel_for(listing.text)
        self.is_compiled, self._run = kernel is not None, compiler.run_tiles
        count, dims, pointers = tiles.strides.shape
        self._table = np.column_stack([*tiles[:3], tiles.strides.reshape(count, -1)]).astype(np.int64, "C")

        # One block has the frame, the header, the bases and room for the pointers' starts.
        memory = np.zeros(listing.nbytes + 8 * (compiler.BASES + bases + pointers) + 64, np.uint8)
        memory = memory[-address_of(memory) % 64 :][: len(memory) - 64]
        words, frame = memory.view(np.int64), address_of(memory)
        self._header, bases_offset = frame + listing.nbytes, listing.nbytes + 8 * compiler.BASES
        header = words[listing.nbytes // 8 :]
        header[[compiler.KERNEL, compiler.FRAME, compiler.TABLE]] = (
            kernel or 0,
            frame,
            address_of(self._table),
        )
        header[[compiler.DIMENSIONS, compiler.POINTERS]] = dims, pointers
        header[compiler.STARTS] = frame + bases_offset + 8 * bases
        words[text.BANKS] = banks
        _fill_calls(listing, words, frame, combine)
        offsets = [bases_offset + 8 * at for at in range(bases)]
        offsets += [*map(listing.scalar_offset, range(len(scalars))), 8 * text.CHUNKS_DONE]
        formats = [np.int64] * bases + [*scalars, np.int64]
        fields: Any = {"names": list(map(str, offsets)), "formats": formats, "offsets": offsets}
        self._arguments = np.ndarray((), np.dtype(fields), memory)
        self._parts, self.nbytes = count // self.count, memory.nbytes + self._table.nbytes

    def bind(self, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        self._arguments[()] = (*addresses, *scalars, 0)

    def run(self, first: int, last: int) -> None:
        """Compute a range of the tiles."""
        self._run(self._header, first * self._parts, last * self._parts)


def _steps(program: list[Instruction], tiles: Tiles, reduces: bool) -> tuple[str, ...]:
    """Return how each pointer moves along a row. In a row of one element, that doesn't matter."""
    sizes = {each.operands[0]: each.dtype.itemsize for each in program if each.op == "load"}
    sizes[0] = program[-1].dtype.itemsize
    along = tiles.strides[tiles.extents[:, -1] > 1, -1]
    steps = [
        "one" if (strides == sizes[k]).all() else "any" if strides.any() or not k else "none"
        for k, strides in enumerate(along.T)
    ]
    return ("any" if reduces else steps[0], *steps[1:])


def _fill_calls(listing: Listing, words: Array, frame: int, combine: np.ufunc | None) -> None:
    program, last = listing.program, len(listing.program) - 1
    calls = [(program[at].ufunc, (*program[at].operands, at)) for at in listing.calls]
    for number, (ufunc, values) in enumerate(calls + [(combine, (last,) * 3)] * bool(combine)):
        loop = loop_of(ufunc, tuple(program[at].dtype for at in values[:-1]))
        assert loop
        call = words[listing.call_offset(number) // 8 :]
        call[[text.FUNCTION, text.CONTEXT, text.AUXDATA]] = loop[:3]
        for place, at in enumerate(values):
            if at in listing.buffers:
                offset, stride = listing.buffers[at], program[at].dtype.itemsize
            else:
                offset, stride = listing.scalar_offset(program[at].operands[0]), 0
            call[[text.DATA + place, text.STRIDES + place]] = frame + offset, stride
