"""Reads one tensor from a series' frames, with one of them open at a time."""

import contextlib
import dataclasses
import math
import os

from ....dtypes import Array
from ....errors import CorruptionError, Error, StorageError, also_a
from ....layout.boxes import shape_of
from ....layout.placement import Box
from ...checksums import block_shape
from ...filesystem.extents import array_in
from ..hdf5.reader import Hdf5Reader
from ..reader import TensorInfo, TensorReader
from .catalog import FILE, INDEX, TIME, Catalog


class SeriesReader(TensorReader):
    def __init__(self, folder: str, name: str, listed: Catalog, verify: bool) -> None:
        self._folder, self._name, self.verifies = folder, name, verify
        self._indices, self._files = listed.column(INDEX), listed.column(FILE)
        self._attrs = {"indices": self._indices, "times": listed.column(TIME), **listed.geometry}
        shape, self.dtype = listed.tensors[name]
        self.shape, self.block = (len(self._indices), *shape), (1, *block_shape(shape, self.dtype))
        self.needs_whole_blocks, self.identity = verify, listed.revision
        self._open: dict[int, Hdf5Reader] = {}

    def read(self, box: Box, scratch: Array) -> Array:
        out = array_in(scratch, shape_of(box), self.dtype)
        frame_bytes = math.prod(out.shape[1:]) * self.dtype.itemsize
        for at, row in enumerate(range(*box[0])):
            room = scratch[at * frame_bytes : (at + 1) * frame_bytes]
            if self.selected and row not in self.selected[0]:
                room[...] = 0  # Nobody uses these values, but they may be converted.
            else:
                self._frame(row).read_checked(box[1:], room)
        return out

    def require_sources(self, box: Box) -> None:
        for row in range(*box[0]):
            self._path_of(row)

    def _path_of(self, row: int) -> str:
        if not os.path.exists(path := os.path.join(self._folder, self._files[row].decode())):
            raise also_a(
                StorageError,
                FileNotFoundError,
                f"The frame with index {self._indices[row]} is missing: there is no {path}.\n"
                "Put that file back, or write the frame again. A region= without it still loads.",
            )
        return path

    def _frame(self, row: int) -> Hdf5Reader:
        if row not in self._open:
            self.close()
            frame = self._open[row] = Hdf5Reader(self._path_of(row), self._name, self.verifies, None)
            if (frame.shape, frame.dtype) != (self.shape[1:], self.dtype):
                self.close()
                raise CorruptionError(
                    f"{frame.path} doesn't belong to its series: {self._name!r} is {frame.shape} "
                    f"{frame.dtype} there, not {self.shape[1:]} {self.dtype}.\nWrite that frame again."
                )
        return self._open[row]

    def info(self) -> TensorInfo:
        found = TensorInfo(self._name, self.shape, self.dtype, has_checksums=True, file_attrs=self._attrs)
        if len(self._indices):
            with contextlib.suppress(Error):  # A bad frame is reported when it is read.
                first = self._frame(0).info()
                found = dataclasses.replace(found, compression=first.compression, attrs=first.attrs)
        return found

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
