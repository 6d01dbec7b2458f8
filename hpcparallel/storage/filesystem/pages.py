"""Writes one file from many ranks, so that no page of it has two writers.

An NFS client may write back a whole page of which it changed a part, and so undo another client's bytes.
So a rank writes only the pages that it has whole. It sends its fragments of other pages to their owners.
"""

import contextlib
import mmap
import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from ...comm import CommContext, allgather_ints, deliver, propagate_errors
from ...dtypes import Array
from ...layout.placement import Box
from .extents import Extent, write_run
from .paths import translate_os_errors

_RECORD = struct.Struct("<qqq")  # a file's place in the list, and a fragment's offset and length


@dataclass
class _Page:
    owner: int
    nbytes: int = 0
    fragments: dict[int, bytes] = field(default_factory=dict)


def page_size(context: CommContext) -> int:
    """Return the largest page size of any rank, or 1 if there is only one rank. Collective."""
    return int(allgather_ints(context, mmap.PAGESIZE).max()) if context.size > 1 else 1


class PagedFile:
    """One rank's access to the hidden file that will become `path`. No method calls MPI.

    The header rank writes the file's headers, so it owns every page that may hold a part of one.
    """

    def __init__(
        self, path: str, hidden_path: str, context: CommContext, page_bytes: int, header_rank: int
    ) -> None:
        self.path, self.hidden_path = path, hidden_path
        self._ranks, self._page_bytes, self._header_rank = context.size, page_bytes, header_rank
        self._held: dict[int, _Page] = {}
        self._fd: int | None = None

    def write_box(self, extent: Extent, box: Box, data: Array) -> None:
        """Write a box of an array. No other rank may write between its first element and its last."""
        self._write(extent.runs(box, data), extent.span(box), range(extent.offset, extent.end))

    def write_bytes(self, offset: int, run: Array, room: range) -> None:
        self._write([(offset, run)], range(offset, offset + len(run)), room)

    def _write(self, runs: Iterable[tuple[int, Array]], span: range, room: range) -> None:
        """Write runs of bytes, each at its offset. Some may be held back until `settle`.

        The runs lie within `span`, where no other rank writes. That lies in `room`, which has no header.
        """
        low, high = span.start + -span.start % self._page_bytes, span.stop - span.stop % self._page_bytes
        for offset, run in runs:
            if low <= offset and offset + len(run) <= high:
                self.put(offset, run)
                continue
            head = min(len(run), max(0, low - offset))
            tail = min(len(run), max(head, high - offset))
            self._hold(offset, run[:head], room)
            self.put(offset + head, run[head:tail])
            self._hold(offset + tail, run[tail:], room)

    def put(self, offset: int, run: Array) -> None:
        """Write bytes into pages that this rank owns."""
        if len(run):
            if self._fd is None:
                # Open it write-only. Otherwise NFS reads each page before it writes it.
                self._fd = os.open(self.hidden_path, os.O_WRONLY)
            write_run(self._fd, offset, run)

    def _hold(self, offset: int, run: Array, room: range) -> None:
        if not len(run):
            return
        start = offset - offset % self._page_bytes
        if not (page := self._held.get(start)):
            is_inside = room.start <= start <= room.stop - self._page_bytes
            # The borders between ranks are evenly spaced, so only a hash spreads the owners evenly.
            owner = (
                xxhash.xxh3_64_intdigest(str(start).encode()) % self._ranks
                if is_inside
                else self._header_rank
            )
            page = self._held[start] = _Page(owner)
        page.fragments[offset] = run.tobytes()
        page.nbytes += len(run)
        if page.nbytes == self._page_bytes:  # This rank has filled the page alone.
            del self._held[start]
            self.put(
                start, np.frombuffer(b"".join(map(page.fragments.pop, sorted(page.fragments))), np.uint8)
            )

    @property
    def held_bytes(self) -> int:
        """An upper bound on the bytes that wait for `settle`."""
        return len(self._held) * self._page_bytes

    def take_fragments(self) -> Iterator[tuple[int, int, bytes]]:
        """Remove the fragments that are held back, and yield the owner, offset and bytes of each."""
        held, self._held = self._held, {}
        return ((page.owner, *fragment) for page in held.values() for fragment in page.fragments.items())

    def flush(self, drop_cache: bool = False) -> None:
        """Make this rank's writes durable and visible to other nodes, and optionally drop the page cache."""
        if (fd := self._fd) is not None:
            self._fd = None
            try:
                os.fsync(fd)
                if drop_cache:
                    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            finally:
                os.close(fd)

    def close(self) -> None:
        if (fd := self._fd) is not None:
            self._fd = None
            with contextlib.suppress(OSError):
                os.close(fd)


def settle(context: CommContext, files: Sequence[PagedFile]) -> None:
    """Send the held fragments to their owners, which write them. Collective, over one list of files."""
    parcels: dict[int, bytearray] = defaultdict(bytearray)
    with propagate_errors(context, "save"):
        for number, file in enumerate(files):
            for owner, offset, data in file.take_fragments():
                parcels[owner] += _RECORD.pack(number, offset, len(data)) + data
    arrived = deliver(context, parcels)
    with propagate_errors(context, "save"):
        for parcel in arrived.values():
            while parcel:
                (number, offset, nbytes), parcel = _RECORD.unpack_from(parcel), parcel[_RECORD.size :]
                with translate_os_errors("write", files[number].path):
                    files[number].put(offset, np.frombuffer(parcel[:nbytes], np.uint8))
                parcel = parcel[nbytes:]
