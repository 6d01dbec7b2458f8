"""NumPy's .npy files: one array, with no name, attributes or checksums."""

import io
import os

import numpy as np
from numpy.lib import format as npy_format

from .. import dtypes
from ..dtypes import DType
from ..errors import CorruptionError, Error, UnsupportedError
from ..layout import Shape
from .paths import explaining
from .raw import Extent
from .stored import RawTensor, TensorInfo

_LARGEST_HEADER = 1 << 17


def name_in(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def open_tensor(path: str) -> RawTensor:
    with explaining("read", path), open(path, "rb") as file:
        start = io.BytesIO(
            file.read(_LARGEST_HEADER)
        )  # NumPy would first read whatever length a header claims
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
    return RawTensor(path, extent, TensorInfo(name_in(path), shape, dtype), "F" if is_fortran else "C")


def header(shape: Shape, dtype: DType) -> bytes:
    descr = npy_format.dtype_to_descr(npy_format.drop_metadata(dtype))
    if dtypes.is_extended(dtype) or npy_format.descr_to_dtype(descr) != dtype:
        raise UnsupportedError(f"A .npy file can't name the dtype {dtype}. Save it to an HDF5 file.")
    written = io.BytesIO()
    try:
        npy_format.write_array_header_1_0(written, {"descr": descr, "fortran_order": False, "shape": shape})
    except ValueError as error:
        raise UnsupportedError(f"A .npy header can't hold {dtype}. Save it to an HDF5 file.") from error
    return written.getvalue()
