"""Calls of CuPy, which is imported on first use, and the errors that they give."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ...dtypes import DType
from ...errors import DeviceError, UnsupportedError, also_a

PORTABLE = 1  # cudaHostAllocPortable: pinned for every GPU of the process
_OLDEST_CUPY = 14  # CuPy 13 computes wrongly with bfloat16
_INSTALL = (
    "In the hpcparallel checkout, pip install '.[cuda13]', or '.[cuda12]' if `nvidia-smi` shows CUDA 12."
)


@functools.cache
def library() -> ModuleType:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        message = f"Device 'cuda' needs cupy, which can't be imported ({error}).\n{_INSTALL}"
        raise DeviceError(message) from error
    if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
        raise DeviceError(
            f"Device 'cuda' needs CuPy {_OLDEST_CUPY} or later, not {cupy.__version__}.\n{_INSTALL}"
        )
    return cupy


@contextlib.contextmanager
def using(index: int, stream: Any = None) -> Iterator[ModuleType]:
    """Make a device current, and perhaps a stream, and turn CuPy's errors into ours."""
    cupy = library()
    try:
        with cupy.cuda.Device(index), contextlib.nullcontext() if stream is None else stream:
            yield cupy
    except cupy.cuda.memory.OutOfMemoryError as error:
        message = f"cuda:{index}: {error}\nDrop arrays that are no longer needed, or use more GPUs."
        raise also_a(DeviceError, MemoryError, message) from None
    except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        raise DeviceError(f"A CUDA call failed on cuda:{index}: {error}") from error


def computes_with(dtype: DType) -> bool:
    return (dtype.kind in "biufc" and dtype.char not in "gG") or dtype.name == "bfloat16"


def lacking(what: str) -> UnsupportedError:
    return UnsupportedError(f"CuPy has no {what}.\nMove the tensor with t.to('cpu').")


def cannot_compile(error: Exception) -> DeviceError:
    return DeviceError(
        f"CuPy can't compile a kernel: {error}\nIt needs a CUDA toolkit, which these extras bring. {_INSTALL}"
    )
