"""Lets all ranks write the chunks of an HDF5 dataset, while rank 0 keeps their index."""

import io
import os
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from ....comm import deliver
from ....layout import Shape
from ...filesystem.extents import write_at
from ..writer import CompressedChunk, TensorEntry, TensorWriter
from . import netcdf4, schema


class ChunkIndex:
    """An open HDF5 file in which chunks get their room, but are not written."""

    def __init__(self, fd: int, mode: str) -> None:
        self._disk = FileDriver(fd)
        self._file = h5py.File(self._disk, mode, libver=schema.LIBRARY_VERSIONS)
        self._datasets: dict[str, Any] = {}

    def adopt(self, name: str) -> Any:
        """Return the dataset of a netCDF variable that is in the file, and let `place` take its chunks."""
        key = netcdf4.renamed(name.encode())
        self._datasets[name] = self._file[key if key in self._file else name]
        return self._datasets[name]

    def place(self, name: str, start: Shape, skipped: int, nbytes: int) -> int:
        """Add a compressed chunk to the index. Return the offset at which its owner must write it."""
        disk = self._disk
        disk.stand_in, disk.place = np.empty(nbytes, np.uint8), None
        self._datasets[name].id.write_direct_chunk(start, disk.stand_in, skipped)
        disk.raise_failure()
        assert disk.place is not None, "HDF5 passes a direct chunk straight to its file driver"
        return disk.place

    def complete(self) -> None:
        """Close the file, and raise if any write has failed."""
        self._file.close()
        self._disk.raise_failure()

    def close(self) -> None:
        self._file.close()


def write_chunks(
    writer: TensorWriter, index: ChunkIndex | None, entry: TensorEntry, chunks: list[CompressedChunk]
) -> None:
    """Have rank 0 add every rank's chunks to the file's index. Each rank then writes its own. Collective."""
    own = np.array([(chunk.skipped, len(chunk.data), *chunk.start) for chunk in chunks], np.int64)
    told, places = deliver(writer.context, {0: own.tobytes()}), {}
    with writer.collectively():
        if index:
            places = _places(index, entry, told)
    answer = np.frombuffer(deliver(writer.context, places).get(0, b""), np.int64).reshape(-1, 3)
    with writer.collectively():
        for chunk, (offset, *room) in zip(chunks, answer.tolist(), strict=True):
            writer.file.write_bytes(offset, np.frombuffer(chunk.data, np.uint8), range(*room))


def _places(index: ChunkIndex, entry: TensorEntry, told: Mapping[int, memoryview]) -> dict[int, bytes]:
    """Return, for each rank's chunks, the offset and the ends of the run of adjacent chunks around it."""
    rooms: list[list[int]] = []
    placed: dict[int, list[tuple[int, list[int]]]] = {rank: [] for rank in told}
    for rank, described in told.items():
        rows = np.frombuffer(described, np.int64).reshape(-1, 2 + len(entry.shape))
        for skipped, nbytes, *start in rows.tolist():
            offset = index.place(entry.name, tuple(start), skipped, nbytes)
            if not rooms or rooms[-1][1] != offset:
                rooms.append([offset, offset])
            rooms[-1][1] += nbytes
            placed[rank].append((offset, rooms[-1]))
    return {rank: np.array([(at, *room) for at, room in own]).tobytes() for rank, own in placed.items()}


class FileDriver(io.RawIOBase):
    """The file object that HDF5 writes through.

    It holds back write errors until `raise_failure`, because HDF5 can't close a file after one.
    """

    def __init__(self, fd: int) -> None:
        self._fd, self._at = fd, 0
        self._failure: OSError | None = None
        self.stand_in = np.empty(0, np.uint8)  # These bytes get an offset, but are not written.
        self.place: int | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (os.fstat(self._fd).st_size if whence == os.SEEK_END else 0)
        return self._at

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        return os.preadv(self._fd, [buffer], self._at)

    def write(self, buffer: Any) -> int:
        data = np.frombuffer(buffer, np.uint8)
        if np.may_share_memory(data, self.stand_in):
            self.place = self._at
        else:
            self._attempt(write_at, self._at, data.data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        self._attempt(os.ftruncate, size)
        return size or 0

    def _attempt(self, call: Any, *arguments: Any) -> None:
        try:
            call(self._fd, *arguments)
        except OSError as error:
            self._failure = self._failure or error

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure
