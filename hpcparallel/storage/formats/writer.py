"""The bases of the formats' writers. All ranks write the data, and one rank writes the header."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...comm import CommContext, broadcast_json, guard_collective, propagate_errors
from ...dtypes import Array, DType
from ...layout import Layout, Shape
from ...layout.placement import Box
from ..checksums import block_shape
from ..filesystem import pages
from ..filesystem.atomic import AtomicFile
from ..filesystem.extents import Extent
from ..filesystem.paths import translate_os_errors

Batch: TypeAlias = tuple[Box, Array]
"""A box of a tensor, and its values."""

_ROUNDS_BETWEEN_SETTLING = 32


class TensorEntry(NamedTuple):
    """A tensor that is to be written."""

    name: str
    shape: Shape
    dtype: DType
    layout: Layout | None
    attrs: Mapping[str, Any]


class FileContents(NamedTuple):
    """Everything that a file is to hold, except for the tensors' values."""

    tensors: Sequence[TensorEntry]
    attrs: Mapping[str, Any]
    compression: Any = None
    compression_opts: Any = None


class CompressedChunk(NamedTuple):
    """A compressed block. `skipped` has a bit for each filter that was not applied."""

    start: Shape
    skipped: int
    data: bytes


class BatchWriter(ABC):
    """Writes a file or a folder atomically, from the batches of all ranks.

    The steps are `start`, then `expect` and rounds of `store` and `end_round` for each write, and `commit`.
    Call `discard` afterwards, whatever happens.

    The constructor raises if the format can't hold the contents. It does no I/O, and is not collective.
    """

    settings: str | None = None
    """The options that all ranks must agree on, as text."""

    def __init__(self, context: CommContext, path: str, contents: FileContents) -> None:
        self.context, self.path = context, path
        self._pid = os.getpid()
        self._closing = contextlib.ExitStack()

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which must leave its parent's file alone."""
        return self._pid == os.getpid()

    @contextlib.contextmanager
    def collectively(self) -> Iterator[None]:
        """Raise any rank's failure in the block on all ranks. Collective."""
        with propagate_errors(self.context, "save"), translate_os_errors("write", self.path):
            yield

    @abstractmethod
    def start(self, reserve: bool) -> None:
        """Create the hidden file. Collective. Don't `reserve` the room of a file that may keep holes."""

    def block_of(self, entry: TensorEntry) -> Shape:
        """Return the shape of the blocks that no two batches may share. Call it after `start`."""
        return block_shape(entry.shape, entry.dtype)

    def compresses(self, name: str) -> bool:
        return False

    @abstractmethod
    def expect(self, name: str, window: Box) -> None:
        """Announce the part of a tensor that the next calls of `store` will fill. Collective."""

    @abstractmethod
    def store(self, name: str, batch: Batch | None) -> list[CompressedChunk]:
        """Write a batch, or compress it into chunks for `end_round`. This makes no MPI call."""

    def end_round(self, name: str, chunks: list[CompressedChunk]) -> None:  # noqa: B027
        """End a round, given the chunks that `store` returned. Collective."""

    @abstractmethod
    def flush(self) -> None:
        """Make what this rank has written durable. This makes no MPI call."""

    @abstractmethod
    def commit(self) -> None:
        """Finish the file, and put it in place. Collective."""

    def discard(self) -> None:
        """Close everything, and remove the file unless it is in place. Not collective."""
        self._closing.close()


class TensorWriter(BatchWriter):
    """A writer whose ranks all fill one file. A format supplies `_extent` and `_lay_out`."""

    def __init__(self, context: CommContext, path: str, contents: FileContents, header_rank: int = 0) -> None:
        super().__init__(context, path, contents)
        self.header_rank, self._rounds = header_rank, 0
        self.atomic: AtomicFile | None = None
        """The hidden file. Only the header rank has it."""
        self._written: dict[str, range] = {}

    @abstractmethod
    def _extent(self, name: str) -> Extent:
        """Return where an uncompressed tensor lies in the file."""

    @abstractmethod
    def _lay_out(self, fd: int) -> Any:
        """On the header rank, give the file its size. Return any JSON that `attach` needs."""

    def start(self, reserve: bool) -> None:
        with self.collectively():
            created = self.create(reserve) if self.context.rank == self.header_rank else None
        self.attach(broadcast_json(self.context, created, self.header_rank), pages.page_size(self.context))

    def create(self, reserve: bool) -> Any:
        """Do the header rank's part of `start`. Return the JSON that every rank passes to `attach`."""
        self.atomic = AtomicFile(self.path)
        self._closing.callback(self.atomic.discard)
        details = self._lay_out(self.atomic.fd)
        if reserve:
            self.atomic.reserve()
        return [self.atomic.path, details]

    def attach(self, created: Any, page_bytes: int) -> None:
        """Do every rank's part of `start`. Not collective."""
        self.file = pages.PagedFile(self.path, created[0], self.context, page_bytes, self.header_rank)
        self._closing.callback(self.file.close)

    def expect(self, name: str, window: Box) -> None:
        if self.compresses(name):
            return
        span = self._extent(name).span(window)
        before = self._written.get(name, range(span.start, span.start))
        if span.start < before.stop and before.start < span.stop:
            self._fence()
            before = span
        self._written[name] = range(min(span.start, before.start), max(span.stop, before.stop))

    def expect_all(self) -> None:
        """Announce that `store` will write every element once, uncompressed. Not collective.

        This replaces `expect`. It comes after `create`, and lets a writer free memory until the end.
        """

    def _fence(self) -> None:
        """Finish all writes so far, so that other ranks may write their pages next."""
        self._settle()
        self._written.clear()
        if len(self.context.node.ranks) < self.context.size:  # The ranks of one node share their cache.
            with self.collectively():
                self.file.flush(drop_cache=True)

    def store(self, name: str, batch: Batch | None) -> list[CompressedChunk]:
        if batch is not None:
            self.file.write_box(self._extent(name), *batch)
        return []

    def end_round(self, name: str, chunks: list[CompressedChunk]) -> None:
        # Each round holds back fragments of two pages. With many small tensors, these pile up on one rank.
        self._rounds += 1
        if self._rounds % _ROUNDS_BETWEEN_SETTLING == 0:
            self._settle()

    def _settle(self) -> None:
        """Pass on what `store` has held back. Collective."""
        pages.settle(self.context, [self.file])

    def flush(self) -> None:
        self.file.flush()

    def commit(self) -> None:
        with guard_collective(self.context, "save"):
            pages.settle(self.context, [self.file])
            with self.collectively():
                self.file.flush()
            self.finish_data()
            with self.collectively():
                if self.atomic:
                    self.write_header(self.atomic.fd)
        with self.collectively():
            if self.atomic:
                self.atomic.commit()

    def finish_data(self) -> None:
        """Bring the header rank what it needs from the others, once all data is on disk. Collective."""

    def write_header(self, fd: int) -> None:
        """On the header rank, write what is left of the header. This is the last write."""
