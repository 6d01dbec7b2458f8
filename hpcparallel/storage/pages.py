"""Writing one file from many ranks, so that no page of it has two writers.

An NFS client may write back a whole page of which it changed a part, and so undo another client's bytes.
A rank writes the pages that it has whole. Its fragments of the others go to each page's owner.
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

from ..comm import CommContext, allgather_ints, deliver, propagate_errors
from ..dtypes import Array
from ..layout.placement import Box
from .paths import explaining
from .raw import Extent, write_run

_RECORD = struct.Struct("<qqq")  # a file's place in the list, and a fragment's offset and length


@dataclass
class _Page:
    owner: int
    nbytes: int = 0
    fragments: dict[int, bytes] = field(default_factory=dict)


def page_size(context: CommContext) -> int:
    """The largest of any rank's. A single rank has nothing to keep apart. Collective."""
    return int(allgather_ints(context, mmap.PAGESIZE).max()) if context.size > 1 else 1


class PagedFile:
    """One rank's way to write the draft of `path`. No method is collective, or calls MPI.

    The `keeper` writes the file's headers, so it owns every page that may hold a part of one.
    """

    def __init__(self, path: str, draft: str, context: CommContext, page_bytes: int, keeper: int = 0) -> None:
        self.path, self.draft = path, draft
        self._ranks, self._page_bytes, self._keeper = context.size, page_bytes, keeper
        self._held: dict[int, _Page] = {}
        self._fd: int | None = None

    def write_box(self, extent: Extent, box: Box, data: Array) -> None:
        """Write a box of an array, when no other rank writes between the box's first element and its last."""
        self._write(extent.runs(box, data), extent.span(box), range(extent.offset, extent.end))

    def write_bytes(self, offset: int, run: Array, room: range) -> None:
        self._write([(offset, run)], range(offset, offset + len(run)), room)

    def _write(self, runs: Iterable[tuple[int, Array]], span: range, room: range) -> None:
        """Write runs of bytes, each at its offset. Some may be held back until `settle`.

        They lie in `span`, where no other rank writes. That lies in `room`, which holds no header.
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
        """Write bytes whose pages are this rank's."""
        if len(run):
            if self._fd is None:
                # Through a descriptor that can read too, NFS would read each page first.
                self._fd = os.open(self.draft, os.O_WRONLY)
            write_run(self._fd, offset, run)

    def _hold(self, offset: int, run: Array, room: range) -> None:
        if not len(run):
            return
        start = offset - offset % self._page_bytes
        if not (page := self._held.get(start)):
            is_inside = room.start <= start <= room.stop - self._page_bytes
            # By a hash, since the borders between ranks are evenly spaced.
            owner = xxhash.xxh3_64_intdigest(str(start).encode()) % self._ranks if is_inside else self._keeper
            page = self._held[start] = _Page(owner)
        page.fragments[offset] = run.tobytes()
        page.nbytes += len(run)
        if page.nbytes == self._page_bytes:  # as between two batches of one rank
            del self._held[start]
            self.put(
                start, np.frombuffer(b"".join(map(page.fragments.pop, sorted(page.fragments))), np.uint8)
            )

    @property
    def held_bytes(self) -> int:
        """A bound on what waits for `settle`."""
        return len(self._held) * self._page_bytes

    def take_fragments(self) -> Iterator[tuple[int, int, bytes]]:
        """The owner, offset and bytes of each."""
        held, self._held = self._held, {}
        return ((page.owner, *fragment) for page in held.values() for fragment in page.fragments.items())

    def flush(self, forgets: bool = False) -> None:
        """Make this rank's writes durable, and visible to other nodes. It may then drop its node's cache."""
        if (fd := self._fd) is not None:
            self._fd = None
            try:
                os.fsync(fd)
                if forgets:
                    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            finally:
                os.close(fd)

    def close(self) -> None:
        if (fd := self._fd) is not None:
            self._fd = None
            with contextlib.suppress(OSError):
                os.close(fd)


def settle(context: CommContext, files: Sequence[PagedFile]) -> None:
    """Have the owners write all that is held back. Collective, over the same list of files."""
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
                with explaining("write", files[number].path):
                    files[number].put(offset, np.frombuffer(parcel[:nbytes], np.uint8))
                parcel = parcel[nbytes:]
