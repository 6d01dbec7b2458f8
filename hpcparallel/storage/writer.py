"""One file that all ranks write at once: rank 0 makes room for the data, and each rank fills its batches."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..comm import Group, broadcast_json, deliver, guard_collective, propagate_errors, run_move
from ..device import blocks
from ..dtypes import Array
from ..layout import Shape
from ..layout.placement import Box
from ..tensor import ShardedTensor
from . import npy, pages
from .atomic import Draft
from .batches import Batches, shape_of
from .checksums import Tally, block_shape
from .hdf5_writing import Chunk, Compression, Entry, Skeleton
from .paths import explaining, suffix_of
from .raw import Extent, array_in, write_at
from .regions import Selection
from .rounds import Rounds

Batch = tuple[Box, Array]

_ROUNDS_BETWEEN_SETTLING = 32


class Writer:
    """Making one, and each method that says so, is collective. Call `discard` whatever happens."""

    def __init__(
        self, group: Group, path: str, entries: Sequence[Entry], compression: Compression | None
    ) -> None:
        self.context, self.path, self._compression = group.context, path, compression
        self._entries = {entry.name: entry for entry in entries}
        self._is_npy = suffix_of(path) == ".npy"
        self._draft: Draft | None = None
        self._skeleton: Skeleton | None = None
        self._pid, self._rounds = os.getpid(), 0
        self._written: dict[str, range] = {}
        self._closing = contextlib.ExitStack()

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which must leave its parent's file alone."""
        return self._pid == os.getpid()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Collective. A failure on any rank is raised on all."""
        with propagate_errors(self.context, "save"), explaining("write", self.path):
            yield

    def start(self, attrs: Mapping[str, Any], reserves: bool = True) -> None:
        """Collective. A file that may keep holes must not have its room reserved."""
        made = None
        with self.together():
            summed = () if self._is_npy else self._entries.values()
            self._tally = Tally(self.context, {entry.name: (entry.shape, entry.dtype) for entry in summed})
            if self.context.rank == 0:
                self._draft = Draft(self.path)
                self._closing.callback(self._draft.discard)
                made = [self._draft.path, self._make_room(self._draft.fd, attrs)]
                if reserves:
                    self._draft.reserve()
        draft, self._offsets = broadcast_json(self.context, made)
        self.file = pages.PagedFile(self.path, draft, self.context, pages.page_size(self.context))
        self._closing.callback(self.file.close)

    def put_records_away(self) -> None:
        """Collective. Frees rank 0's memory while one of many uncompressed files is being written."""
        with self.together():
            if self._skeleton:
                self._skeleton.put_away()

    def _make_room(self, fd: int, attrs: Mapping[str, Any]) -> dict[str, int | None]:
        if self._is_npy:
            (entry,) = self._entries.values()
            header = npy.header(entry.shape, entry.dtype)
            write_at(fd, 0, memoryview(header))
            os.ftruncate(fd, len(header) + math.prod(entry.shape) * entry.dtype.itemsize)
            return {entry.name: len(header)}
        self._skeleton = Skeleton(fd, attrs, self._compression)
        self._closing.callback(self._skeleton.close)
        offsets = {name: self._skeleton.add(entry) for name, entry in self._entries.items()}
        self._skeleton.start()
        return offsets

    def in_file_order(
        self, name: str, tensor: ShardedTensor, at: Shape, nbytes: int, max_buffer: int, reuse: bool
    ) -> Iterator[Batch | None]:
        """Collective. Move a tensor into batches of about `nbytes`, and yield this rank's for each round."""
        context, dtype, layout, shape = self.context, tensor.dtype, tensor.layout, self._entries[name].shape
        window = tuple((start, start + extent) for start, extent in zip(at, tensor.shape, strict=True))
        if not tensor.size:
            return
        most, block = nbytes // dtype.itemsize, block_shape(shape, dtype)
        batches = Batches(shape, block, window, window, most, layout.mesh)
        if not reuse and tensor.device == "cpu" and not self.compresses(name):
            # All are kept and none is copied again, so fewer rounds save time, if the shares stay even.
            fewest = Batches(shape, block, window, window, tensor.size, layout.mesh)
            batches = fewest if fewest.largest_share() <= tensor.size / layout.mesh.size + most else batches
        self.expect(name, window)
        with propagate_errors(context, "save"):
            rounds = Rounds(batches, Selection([range(*ends) for ends in window]), layout, context.rank)
            scratch = np.empty((rounds.largest() if reuse else rounds.share()) * dtype.itemsize, np.uint8)
            on_device = None
            if tensor.device != "cpu":
                on_device = blocks.empty(rounds.largest_shape(), dtype, tensor.device)
        for move, box, index in rounds.to_file():
            landing = batch = array_in(scratch, move.target.local_shape(context.rank), dtype)
            if on_device is not None:
                landing = (
                    tensor.local if box is None else blocks.view(on_device, tuple(map(slice, batch.shape)))
                )
            run_move(context, move, blocks.view(tensor.local, index), landing, max_buffer)
            if on_device is not None and box is not None:
                blocks.assign(batch, landing)
            scratch = scratch if reuse else scratch[batch.nbytes :]
            yield None if box is None else (box, batch)

    def expect(self, name: str, window: Box) -> None:
        """Collective. Say what the next calls of `store` will fill."""
        if not self.compresses(name):
            span = self._extent(name).span(window)
            before = self._written.get(name, range(span.start, span.start))
            if span.start < before.stop and before.start < span.stop:
                self._fence()
                before = span
            self._written[name] = range(min(span.start, before.start), max(span.stop, before.stop))
        if not self._is_npy:
            self._tally.expect(name, window)

    def _fence(self) -> None:
        """Finish all writes so far, so that their pages may get other writers."""
        self._settle()
        self._written.clear()
        if len(self.context.node.ranks) < self.context.size:  # the ranks of one node share their cache
            with self.together():
                self.file.flush(forgets=True)

    def store(self, name: str, batch: Batch | None) -> list[Chunk]:
        """Write a batch, or compress it into chunks for `place`. It makes no MPI call."""
        if batch is None:
            return []
        chunks = []
        if self._compression and self.compresses(name):
            chunks = list(self._compression.chunks(self._entries[name], *batch))
        else:
            self.file.write_box(self._extent(name), *batch)
        # Last, so that the disk is at work meanwhile.
        if not self._is_npy:
            self._tally.add(name, *batch)
        return chunks

    def compresses(self, name: str) -> bool:
        return bool(self._compression and self._compression.applies_to(self._entries[name]))

    def place(self, name: str, chunks: list[Chunk]) -> None:
        """Collective. End a round, with the chunks that `store` returned."""
        if self.compresses(name):
            self._write_chunks(name, chunks)
        # A round leaves fragments of two pages, and the many small tensors of a file may all be on one rank.
        self._rounds += 1
        if self._rounds % _ROUNDS_BETWEEN_SETTLING == 0:
            self._settle()

    def _write_chunks(self, name: str, chunks: list[Chunk]) -> None:
        """Rank 0 enters each rank's chunks in the file's index, and their owners write them."""
        own = np.array([(chunk.skipped, len(chunk.data), *chunk.start) for chunk in chunks], np.int64)
        told, places = deliver(self.context, {0: own.tobytes()}), {}
        with self.together():
            if self._skeleton:
                places = self._places(self._skeleton, name, told)
        answer = np.frombuffer(deliver(self.context, places).get(0, b""), np.int64).reshape(-1, 3)
        with self.together():
            for chunk, (offset, *room) in zip(chunks, answer.tolist(), strict=True):
                self.file.write_bytes(offset, np.frombuffer(chunk.data, np.uint8), range(*room))

    def _places(self, skeleton: Skeleton, name: str, told: Mapping[int, memoryview]) -> dict[int, bytes]:
        """For each rank's chunks: the offset, and the ends of the chunks around it that no record parts."""
        rooms: list[list[int]] = []
        placed: dict[int, list[tuple[int, list[int]]]] = {rank: [] for rank in told}
        for rank, described in told.items():
            rows = np.frombuffer(described, np.int64).reshape(-1, 2 + len(self._entries[name].shape))
            for skipped, nbytes, *start in rows.tolist():
                offset = skeleton.place(name, tuple(start), skipped, nbytes)
                if not rooms or rooms[-1][1] != offset:
                    rooms.append([offset, offset])
                rooms[-1][1] += nbytes
                placed[rank].append((offset, rooms[-1]))
        return {rank: np.array([(at, *room) for at, room in own]).tobytes() for rank, own in placed.items()}

    def _settle(self) -> None:
        """Collective. Pass on what `store` holds back: fragments of pages, and checksums."""
        pages.settle(self.context, [self.file])
        self._tally.collect()

    def commit(self) -> None:
        """Collective. Returns once the file is in place."""
        with guard_collective(self.context, "save"):
            draft = self.seal()
        with self.together():
            if draft:
                draft.commit()

    def seal(self) -> Draft | None:
        """Collective. Finish the file, and give rank 0 its draft to put in place."""
        self._settle()
        with self.together():
            self.file.flush()
        if self._tally.has_pieces():
            self._read_back()
        with self.together():
            if self._skeleton:
                self._skeleton.finish({name: self._tally.sums_of(name) for name in self._entries})
        return self._draft

    def _read_back(self) -> None:
        pieces = self._tally.written_in_pieces()
        with self.together():
            if pieces:
                with open(self.file.draft, "rb", buffering=0) as file:
                    for name, box in pieces:
                        data = np.empty(shape_of(box), self._entries[name].dtype)
                        self._extent(name).read(file.fileno(), box, data, self.path)
                        self._tally.add(name, box, data)
        self._tally.collect()

    def discard(self) -> None:
        """Close everything, and remove the file unless it is in place. Not collective."""
        self._closing.close()

    def _extent(self, name: str) -> Extent:
        entry = self._entries[name]
        return Extent(self._offsets[name], entry.shape, entry.dtype.itemsize)
