"""Tensors that wait in scratch files between two passes.

Each rank keeps the rows that it computed in a file of its own, so the folder may be on a disk of its node.
The files have no names. They end with their process, even if that is killed.
"""

import bisect
import contextlib
import itertools
import math
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np

from ...comm import CommContext, prepare, propagate_errors
from ...dtypes import Array
from ...errors import StorageError
from ...layout.boxes import contains, intersection, part_of, shape_of, slices_within, with_interval
from ...layout.intervals import Interval
from ...layout.placement import Box
from ...layout.planner.costs import show_bytes
from ...layout.planner.move import Move
from ...storage.filesystem.extents import Extent, bytes_of, write_at
from ...storage.filesystem.paths import translate_os_errors
from ..planning.placements import Shares
from ..value_info import ValueInfo
from .runner import LocalBlocks

# A rank reads about this much at once.
_BATCH_BYTES = 8 << 20

_REMEDY = "Give --scratch another folder, or --recompute to do without."


class Spill:
    """A tensor that is written band by band, and then read in any boxes."""

    def __init__(self, context: CommContext, folder: str, value: ValueInfo) -> None:
        self._context, self._folder, self._value = context, folder, value
        with _reporting(folder):
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._size = 0
        self._bands: dict[Box, tuple[Shares, int]] = {}
        """How each band was shared out, and the offset of this rank's share."""
        self._grid: list[list[Interval]] = [[] for _ in value.shape]

    def close(self) -> None:
        self._file.close()

    def write(self, band: Box, blocks: LocalBlocks) -> None:
        """Store a band, given this rank's blocks of boxes that may be larger. Not collective."""
        shares, block = next(
            pair for pair in blocks if isinstance(pair[0], Shares) and contains(pair[0].box, band)
        )
        assert isinstance(shares, Shares)
        self._bands[band] = shares.clipped(band), self._size
        for spans, span in zip(self._grid, band, strict=True):
            if not spans or span > spans[-1]:
                spans.append(span)
        if (held := shares.box_of(self._context.rank)) and (own := intersection(held, band)):
            data = bytes_of(np.ascontiguousarray(part_of(block, held, own)))
            with _reporting(self._folder):
                write_at(self._file.fileno(), self._size, data.data)
            self._size += data.size

    def read(self, target: Shares) -> Array:
        """Return this rank's block of `target`. Collective."""
        context = self._context
        block = np.empty(target.local_shape(context.rank), self._value.dtype)
        for band in itertools.product(*map(_touching, self._grid, target.box)):
            shares, offset = self._bands[band]
            for source in self._batches(shares.clipped(intersection(band, target.box) or ())):
                with propagate_errors(context, "infer") as agreement:
                    own = self._own_part(shares, offset, source)
                    agreement.then(prepare(context, Move(source, target), own, block).run)
        return block

    def _batches(self, source: Shares) -> Iterator[Shares]:
        """Divide a read across the cut, so that all ranks take part in each batch."""
        shape = shape_of(source.clip)
        dim = next((dim for dim, extent in enumerate(shape) if extent > 1 and dim != source.dim), source.dim)
        size = max(1, shape[dim] * _BATCH_BYTES // (source.largest() * self._value.dtype.itemsize))
        start, stop = source.clip[dim]
        for first in range(start, stop, size):
            yield source.clipped(with_interval(source.clip, dim, (first, min(first + size, stop))))

    def _own_part(self, shares: Shares, offset: int, source: Shares) -> Array:
        rank, dtype = self._context.rank, self._value.dtype
        if not (stored := shares.box_of(rank)) or not (box := source.box_of(rank)):
            return np.empty(source.local_shape(rank), dtype)
        # Read whole lines, as a system call for each part of a line would take longer.
        wide = (*box[:-1], stored[-1]) if math.prod(shape_of(box)[:-1]) > 64 else box
        local = tuple((index.start, index.stop) for index in slices_within(stored, wide))
        array = np.empty(shape_of(wide), dtype)
        with _reporting(self._folder):
            Extent(offset, shape_of(stored), dtype.itemsize).read(
                self._file.fileno(), local, array, "A scratch file"
            )
        return part_of(array, wide, box)


def require_space(folder: str, nbytes: int) -> None:
    """Raise unless a folder takes scratch files, and has room for `nbytes`."""
    with _reporting(folder), tempfile.TemporaryFile(dir=folder):
        if (free := shutil.disk_usage(folder).free) < nbytes:
            raise OSError(
                f"the run needs {show_bytes(nbytes)} of space there, and {show_bytes(free)} are free"
            )


def _touching(spans: list[Interval], part: Interval) -> list[Interval]:
    first = bisect.bisect_right(spans, part[0], key=lambda span: span[1])
    return spans[first : bisect.bisect_left(spans, part[1], key=lambda span: span[0])]


@contextlib.contextmanager
def _reporting(folder: str) -> Iterator[None]:
    try:
        with translate_os_errors("use a scratch file in", folder):
            yield
    except StorageError as error:
        error.args = (f"{error}\n{_REMEDY}",)
        raise
