"""Writes an HDF5 file with checksums, and optionally with compression."""

import functools
from typing import Any

import numpy as np

from ....comm import CommContext
from ....layout.boxes import shape_of
from ....layout.placement import Box
from ...batching.tiles import whole_box
from ...checksums import BlockChecksums
from ...filesystem.extents import Extent
from ..writer import Batch, CompressedChunk, FileContents, TensorWriter
from .chunks import write_chunks
from .compression import compression_of
from .metadata import Hdf5Metadata


class Hdf5Writer(TensorWriter):
    def __init__(self, context: CommContext, path: str, contents: FileContents, header_rank: int = 0) -> None:
        # The checksums and the index of chunks are collected on rank 0, so that is always the header rank.
        super().__init__(context, path, contents, 0)
        self._entries, self._attrs = {entry.name: entry for entry in contents.tensors}, contents.attrs
        self._compression = compression_of(contents.compression, contents.compression_opts)
        self.settings = str(self._compression.settings) if self._compression else None
        self._metadata: Hdf5Metadata | None = None

    @functools.cached_property
    def _checksums(self) -> BlockChecksums:
        """The checksums. They are made on first use, because a dry run never needs them."""
        return BlockChecksums(self.context, {name: (e.shape, e.dtype) for name, e in self._entries.items()})

    def _lay_out(self, fd: int) -> dict[str, int | None]:
        self._metadata = Hdf5Metadata(fd, self._attrs, self._compression)
        self._closing.callback(self._metadata.close)
        offsets = {name: self._metadata.add(entry) for name, entry in self._entries.items()}
        self._metadata.start()
        return offsets

    def attach(self, created: Any, page_bytes: int) -> None:
        super().attach(created, page_bytes)
        self._offsets = created[1]

    def _extent(self, name: str) -> Extent:
        entry = self._entries[name]
        return Extent(self._offsets[name], entry.shape, entry.dtype.itemsize)

    def compresses(self, name: str) -> bool:
        return bool(self._compression and self._compression.applies_to(self._entries[name]))

    def expect(self, name: str, window: Box) -> None:
        super().expect(name, window)
        self._checksums.expect(name, window)

    def expect_all(self) -> None:
        for name, entry in self._entries.items():
            self._checksums.expect(name, whole_box(entry.shape))
        if self._metadata:
            self._metadata.put_away()

    def store(self, name: str, batch: Batch | None) -> list[CompressedChunk]:
        if batch is None:
            return []
        if self._compression and self.compresses(name):
            chunks = list(self._compression.chunks(self._entries[name], *batch))
        else:
            chunks = super().store(name, batch)
        # Hash after writing, so that the disk works in the meantime.
        self._checksums.add(name, *batch)
        return chunks

    def end_round(self, name: str, chunks: list[CompressedChunk]) -> None:
        if self.compresses(name):
            write_chunks(self, self._metadata, self._entries[name], chunks)
        super().end_round(name, chunks)

    def _settle(self) -> None:
        super()._settle()
        self._checksums.collect()

    def finish_data(self) -> None:
        self._checksums.collect()
        if self._checksums.has_pieces():
            self._read_back()

    def write_header(self, fd: int) -> None:
        assert self._metadata
        self._metadata.finish({name: self._checksums.sums_of(name) for name in self._entries})

    def _read_back(self) -> None:
        """Compute the checksums of the blocks that no rank wrote whole, by reading them back."""
        pieces = self._checksums.written_in_pieces()
        with self.collectively():
            if pieces:
                with open(self.file.hidden_path, "rb", buffering=0) as file:
                    for name, box in pieces:
                        data = np.empty(shape_of(box), self._entries[name].dtype)
                        self._extent(name).read(file.fileno(), box, data, self.path)
                        self._checksums.add(name, box, data)
        self._checksums.collect()
