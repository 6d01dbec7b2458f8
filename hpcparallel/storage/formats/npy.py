"""NumPy's .npy files: one array, with no name, attributes or checksums."""

import io
import os

import numpy as np
from numpy.lib import format as npy_format

from ... import dtypes
from ...comm import CommContext
from ...dtypes import DType
from ...errors import ArgumentError, CorruptionError, Error, UnsupportedError
from ...layout import Shape
from ..filesystem.extents import Extent, write_at
from ..filesystem.paths import translate_os_errors
from .base import FileFormat
from .reader import RawReader, TensorInfo, TensorReader
from .writer import FileContents, TensorWriter

_LARGEST_HEADER = 1 << 17


class NpyWriter(TensorWriter):
    def __init__(self, context: CommContext, path: str, contents: FileContents, header_rank: int = 0) -> None:
        super().__init__(context, path, contents, header_rank)
        tensors, attrs, compression, options = contents
        is_compressed = not (compression is None or compression is False) or options is not None
        if len(tensors) != 1 or attrs or tensors[0].attrs or is_compressed:
            raise ArgumentError(
                f"{path} can hold one tensor, with no attributes or compression. Use an HDF5 file."
            )
        shape, dtype = tensors[0].shape, tensors[0].dtype
        self._header = _header(shape, dtype)
        self._data = Extent(len(self._header), shape, dtype.itemsize)

    def _extent(self, name: str) -> Extent:
        return self._data

    def _lay_out(self, fd: int) -> None:
        write_at(fd, 0, memoryview(self._header))
        os.ftruncate(fd, self._data.end)


class NpyFormat(FileFormat):
    name = ".npy"
    suffixes = (".npy",)
    writer = NpyWriter
    has_names = False

    def list_tensors(self, path: str) -> list[str]:
        return [_name_of(path)]

    def open(self, path: str, name: str, verify: bool, context: CommContext | None) -> TensorReader:
        return _open(path)


def _name_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _open(path: str) -> RawReader:
    with translate_os_errors("read", path), open(path, "rb") as file:
        # Given the file itself, NumPy would read whatever length a header claims.
        start = io.BytesIO(file.read(_LARGEST_HEADER))
        try:
            version = npy_format.read_magic(start)
            if version == (1, 0):
                shape, is_fortran, dtype = npy_format.read_array_header_1_0(start)
            else:
                shape, is_fortran, dtype = npy_format.read_array_header_2_0(start)
            dtypes.movable(dtype)
            offset = start.tell()
            if version > (2, 0):  # NumPy reads a UTF-8 header only as part of opening the array
                dtype = np.load(path, mmap_mode="r").dtype
            np.broadcast_to(np.uint8(0), shape)  # raises unless an array can have that shape
        except Error as error:
            raise UnsupportedError(f"Can't load {path}: {error}") from None
        except OSError:
            raise
        except Exception as error:  # a header is a Python literal, which can fail in any way
            raise CorruptionError(f"{path} is not a .npy file, or is damaged: {error!r}") from error
    extent = Extent(offset, shape[::-1] if is_fortran else shape, dtype.itemsize)
    return RawReader(path, extent, TensorInfo(_name_of(path), shape, dtype), "F" if is_fortran else "C")


def _header(shape: Shape, dtype: DType) -> bytes:
    descr = npy_format.dtype_to_descr(npy_format.drop_metadata(dtype))
    if dtypes.is_extended(dtype) or npy_format.descr_to_dtype(descr) != dtype:
        raise UnsupportedError(f"A .npy file can't name the dtype {dtype}. Save it to an HDF5 file.")
    written = io.BytesIO()
    try:
        npy_format.write_array_header_1_0(written, {"descr": descr, "fortran_order": False, "shape": shape})
    except ValueError as error:
        raise UnsupportedError(f"A .npy header can't hold {dtype}. Save it to an HDF5 file.") from error
    return written.getvalue()
