"""NVIDIA GPUs through CuPy."""

import contextlib
import math
from typing import Any

from ...dtypes import DType
from ...errors import DeviceError, UnsupportedError
from ...layout.shapes import Shape
from ..interface import Backend, RawArray
from ..memory import Memory, Strided, bounds
from . import cuda_ipc
from .cuda_calls import PORTABLE, using
from .cuda_calls import library as library
from .cuda_memory import CudaMemory

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def device_count() -> int:
    runtime = library().cuda.runtime
    try:
        count, reason = runtime.getDeviceCount(), "it counts 0"
    except runtime.CUDARuntimeError as error:
        count, reason = 0, str(error)
    if not count:
        raise DeviceError(
            f"CuPy finds no CUDA device ({reason}).\n"
            "Install an NVIDIA driver that suits this CuPy, and check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        )
    return int(count)


def open_backend(index: int) -> Backend:
    return CudaBackend(index)


def make_current(index: int) -> None:
    """Make a GPU this thread's current device, on which CuPy computes and makes new arrays."""
    library().cuda.Device(index).use()


def as_array(value: Any) -> Any:
    """Return a CuPy view of an object that has the CUDA array interface, on the GPU where it is."""
    cupy = library()
    if isinstance(value, cupy.ndarray):
        return value
    address = value.__cuda_array_interface__["data"][0]
    # asarray would copy it to the current device. An empty array has no address, and so no device.
    index = cupy.cuda.runtime.pointerGetAttributes(address).device if address else cupy.cuda.Device().id
    with using(index):
        # Only DLPack can name a dtype such as bfloat16.
        if hasattr(value, "__dlpack__"):
            with contextlib.suppress(BufferError):
                return cupy.from_dlpack(value)
        return cupy.asarray(value)


def raw_array_of(array: Any) -> RawArray:
    return RawArray(array.data.ptr, array.shape, array.dtype, array.strides, array)


def empty(shape: Shape, dtype: DType, index: int) -> Any:
    """Allocate an array from CuPy's own pool, which also holds whatever is computed from it."""
    _require_native(dtype)
    with using(index) as cupy:
        # If it is given the memory, CuPy also accepts dtypes that it can't compute with.
        return cupy.ndarray(shape, dtype, cupy.cuda.alloc(math.prod(shape) * dtype.itemsize))


def _require_native(dtype: DType) -> None:
    if not dtype.isnative:
        raise UnsupportedError(
            f"CuPy would misread dtype {dtype}, whose byte order is not the GPU's.\n"
            "Convert the data first, with astype(dtype.newbyteorder('='))."
        )


class CudaBackend(Backend):
    alignment = 256

    def __init__(self, index: int) -> None:
        self.index = index
        with using(index) as cupy:
            cupy.cuda.runtime.free(0)  # makes the device's primary context current
            self.context = cupy.cuda.driver.ctxGetCurrent()

    def allocate(self, nbytes: int, *, pinned: bool) -> int:
        with using(self.index) as cupy:
            runtime = cupy.cuda.runtime
            try:
                return int(runtime.hostAlloc(nbytes, PORTABLE) if pinned else runtime.malloc(nbytes))
            except runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
            # Our pool will try again, so first free CuPy's cache, which may be what holds the memory.
            if pinned:
                cupy.get_default_pinned_memory_pool().free_all_blocks()
                raise MemoryError("the host can pin no more")
            cupy.get_default_memory_pool().free_all_blocks()
            free, total = runtime.memGetInfo()
            raise MemoryError(f"the device has {free} of {total} free")

    def free(self, address: int, *, pinned: bool) -> None:
        with using(self.index) as cupy:
            (cupy.cuda.runtime.freeHost if pinned else cupy.cuda.runtime.free)(address)

    def create_stream(self) -> Any:
        # A blocking stream keeps its order with the default one, where CuPy and PyTorch work.
        with using(self.index) as cupy:
            return cupy.cuda.Stream(non_blocking=False)

    def destroy_stream(self, stream: Any) -> None:
        """Do nothing, because CuPy destroys a stream when the last reference to it goes."""

    def handle_of(self, stream: Any) -> int | None:
        cuda = library().cuda
        # The default streams, and some external ones, have device -1.
        if isinstance(stream, cuda.Stream | cuda.ExternalStream) and stream.device_id in (self.index, -1):
            return int(stream.ptr)
        return None

    def synchronize(self, stream: Any = None) -> None:
        with using(self.index) as cupy:
            if stream is None:
                cupy.cuda.runtime.deviceSynchronize()
            else:
                stream.synchronize()
        cuda_ipc.release_closed()

    def memory(self, raw: RawArray, stream: Any) -> Memory:
        return CudaMemory(self, self.index, raw, stream)

    def array(self, raw: RawArray) -> Any:
        address, shape, dtype, strides, owner = raw
        _require_native(dtype)
        if 0 in shape:
            return empty(shape, dtype, self.index)
        low, high = bounds(Strided(0, shape, strides, dtype.itemsize))
        with using(self.index) as cupy:
            memory = cupy.cuda.UnownedMemory(address + low, high - low, owner, self.index)
            return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, -low), strides)

    def close(self) -> None:
        """Do nothing, because every other library in the process shares the primary context."""
