"""One file that all ranks write at once: rank 0 makes room for the data, and each rank fills its batches."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..comm import (
    Group,
    allgather_json,
    allreduce_ints,
    broadcast_json,
    guard_collective,
    propagate_errors,
    run_move,
)
from ..device import blocks
from ..dtypes import Array
from ..layout import Shape
from ..layout.mapping import Stretch, Stretches
from ..layout.moves import Move
from ..layout.placement import Box
from ..tensor import ShardedTensor
from . import npy
from .atomic import Draft
from .batches import Batches, shape_of
from .checksums import Tally
from .hdf5_writing import Chunk, Compression, Entry, Skeleton
from .paths import explaining, suffix_of
from .raw import Extent, array_in, write_at

Batch = tuple[Box, Array]


class Writer:
    """Making one, and each method that says so, is collective. Call `discard` whatever happens."""

    def __init__(
        self, group: Group, path: str, entries: Sequence[Entry], compression: Compression | None
    ) -> None:
        self.context, self.path, self._compression = group.context, path, compression
        self._entries = {entry.name: entry for entry in entries}
        self._tallies = {entry.name: Tally(entry.shape, entry.dtype) for entry in entries}
        self._is_npy = suffix_of(path) == ".npy"
        self._draft: Draft | None = None
        self._skeleton: Skeleton | None = None
        self._fd: int | None = None
        self._pid = os.getpid()

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which must leave its parent's file alone."""
        return self._pid == os.getpid()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Collective. A failure on any rank is raised on all."""
        with propagate_errors(self.context, "save"), explaining("write", self.path):
            yield

    def start(self, attrs: Mapping[str, Any]) -> None:
        """Collective."""
        made = None
        with self.together():
            if self.context.rank == 0:
                self._draft = Draft(self.path)
                made = [self._draft.path, self._make_room(self._draft.fd, attrs)]
        self._draft_path, self._offsets = broadcast_json(self.context, made)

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
        offsets = {name: self._skeleton.add(entry) for name, entry in self._entries.items()}
        self._skeleton.start()
        return offsets

    def in_file_order(
        self, name: str, tensor: ShardedTensor, at: Shape, nbytes: int, max_buffer: int, reuse: bool
    ) -> Iterator[Batch | None]:
        """Collective. Move a tensor into batches of about `nbytes`, and yield this rank's for each round."""
        context, tally, dtype = self.context, self._tallies[name], tensor.dtype
        window = tuple((start, start + extent) for start, extent in zip(at, tensor.shape, strict=True))
        most, mesh = nbytes // dtype.itemsize, tensor.layout.mesh
        batches = Batches(tally.shape, tally.block, window, window, most, mesh)
        if not reuse and tensor.device == "cpu" and not self.compresses(name):
            # All are kept and none is copied again, so fewer rounds save time, if the shares stay even.
            fewest = Batches(tally.shape, tally.block, window, window, tensor.size, mesh)
            batches = fewest if fewest.largest_share() <= tensor.size / mesh.size + most else batches
        source = tensor.layout.place(tensor.shape)
        shifted = Stretches([[Stretch(stop - start, 0, start)] for start, stop in window])
        with propagate_errors(context, "save"):
            held = batches.largest() if reuse else batches.share_of(context.rank)
            scratch = np.empty(held * dtype.itemsize, np.uint8)
            on_device = None
            if tensor.device != "cpu":
                on_device = blocks.empty(batches.largest_shape(), dtype, tensor.device)
        if tensor.size:
            tally.expect(window)
        for turn in batches.turns():
            box, batch = turn.box_of(context.rank), array_in(scratch, turn.local_shape(context.rank), dtype)
            landing = batch
            if on_device is not None:
                landing = (
                    tensor.local if box is None else blocks.view(on_device, tuple(map(slice, batch.shape)))
                )
            run_move(context, Move(source, turn, shifted), tensor.local, landing, max_buffer)
            if on_device is not None and box is not None:
                blocks.assign(batch, landing)
            scratch = scratch if reuse else scratch[batch.nbytes :]
            yield None if box is None else (box, batch)

    def store(self, name: str, batch: Batch | None) -> list[Chunk]:
        """Write a batch, or compress it into chunks for `place`. It makes no MPI call."""
        if batch is None:
            return []
        chunks = []
        if self._compression and self.compresses(name):
            chunks = list(self._compression.chunks(self._entries[name], *batch))
        else:
            self._extent(name).write(self._open(), *batch)
        # Last, so that the disk is at work meanwhile.
        if not self._is_npy:
            self._tallies[name].add(*batch)
        return chunks

    def compresses(self, name: str) -> bool:
        return bool(self._compression and self._compression.applies_to(self._entries[name]))

    def place(self, name: str, chunks: list[Chunk]) -> None:
        """Collective. Rank 0 enters each rank's chunks in the file's index, and their owners write them."""
        sizes = allgather_json(
            self.context, [(chunk.start, chunk.skipped, len(chunk.data)) for chunk in chunks]
        )
        offsets = None
        with self.together():
            if skeleton := self._skeleton:
                offsets = [[skeleton.place(name, tuple(at), *rest) for at, *rest in own] for own in sizes]
        offsets = broadcast_json(self.context, offsets)
        with self.together():
            for chunk, offset in zip(chunks, offsets[self.context.rank], strict=True):
                write_at(self._open(), offset, memoryview(chunk.data))

    def flush(self) -> None:
        """Make this rank's writes durable, and visible to other nodes."""
        if (fd := self._fd) is not None:
            self._fd = None
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def note_stored_in_any_order(self) -> None:
        """Collective. Say that all was written by calls of `store` alone, whose boxes ignored the blocks."""
        for tally in self._tallies.values():
            tally.note_all_written(allreduce_ints(self.context, tally.sums.reshape(-1)))

    def commit(self) -> None:
        """Collective. Returns once the file is in place."""
        with guard_collective(self.context, "save"):
            draft = self.seal()
        with self.together():
            if draft:
                draft.commit()

    def seal(self) -> Draft | None:
        """Collective. Finish the file, and give rank 0 its draft to put in place."""
        with self.together():
            self.flush()
        checksums = {} if self._is_npy else {name: self._checksums(name) for name in self._entries}
        with self.together():
            if self._skeleton:
                self._skeleton.finish(checksums)
        return self._draft

    def _checksums(self, name: str) -> Array:
        context, tally = self.context, self._tallies[name]
        if tally.has_pieces:
            with self.together():
                for box in tally.written_in_pieces(context.rank, context.size):
                    data = np.empty(shape_of(box), self._entries[name].dtype)
                    self._extent(name).read(self._open(), box, data, self.path)
                    tally.add(box, data)
        if context.rank == 0:
            tally.add_unwritten()
        return allreduce_ints(context, tally.sums.reshape(-1))

    def discard(self) -> None:
        """Close everything, and remove the file unless it is in place. Not collective."""
        with contextlib.ExitStack() as closing:
            if self._draft:
                closing.callback(self._draft.discard)
            if self._skeleton:
                closing.callback(self._skeleton.close)
            if (fd := self._fd) is not None:
                self._fd = None
                with contextlib.suppress(OSError):
                    os.close(fd)

    def _extent(self, name: str) -> Extent:
        entry = self._entries[name]
        return Extent(self._offsets[name], entry.shape, entry.dtype.itemsize)

    def _open(self) -> int:
        if self._fd is None:
            self._fd = os.open(self._draft_path, os.O_RDWR)
        return self._fd
