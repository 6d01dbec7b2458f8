"""NVIDIA GPUs through CuPy, which is imported on first use."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ...dtypes import Array, DType
from ...errors import DeviceError, MissingExtraError, UnsupportedError, also_a, import_extra
from ...layout.shapes import Shape
from ..addresses import address_of
from ..interface import Backend, RawArray
from ..memory import Memory, Strided, bounds, is_one_run, packed
from . import cuda_kernel

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_PORTABLE = 1  # cudaHostAllocPortable: pinned for every GPU of the process


@functools.cache
def library() -> ModuleType:
    try:
        return import_extra("cupy", "cuda", "Device 'cuda'")
    except MissingExtraError as error:
        raise DeviceError(str(error)) from error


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
    with _on(index):
        return cupy.asarray(value)


def raw_array_of(array: Any) -> RawArray:
    return RawArray(array.data.ptr, array.shape, array.dtype, array.strides, array)


def empty(shape: Shape, dtype: DType, index: int) -> Any:
    """Allocate an array from CuPy's own pool, which also holds whatever is computed from it."""
    _require_native(dtype)
    with _on(index) as cupy:
        # If it is given the memory, CuPy also accepts dtypes that it can't compute with.
        return cupy.ndarray(shape, dtype, cupy.cuda.alloc(math.prod(shape) * dtype.itemsize))


@contextlib.contextmanager
def _on(index: int, stream: Any = None) -> Iterator[ModuleType]:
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
        with _on(index) as cupy:
            cupy.cuda.runtime.free(0)  # makes the device's primary context current
            self.context = cupy.cuda.driver.ctxGetCurrent()

    def allocate(self, nbytes: int, *, pinned: bool) -> int:
        with _on(self.index) as cupy:
            runtime = cupy.cuda.runtime
            try:
                return int(runtime.hostAlloc(nbytes, _PORTABLE) if pinned else runtime.malloc(nbytes))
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
        with _on(self.index) as cupy:
            (cupy.cuda.runtime.freeHost if pinned else cupy.cuda.runtime.free)(address)

    def create_stream(self) -> Any:
        # A blocking stream keeps its order with the default one, where CuPy and PyTorch work.
        with _on(self.index) as cupy:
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
        with _on(self.index) as cupy:
            if stream is None:
                cupy.cuda.runtime.deviceSynchronize()
            else:
                stream.synchronize()

    def memory(self, raw: RawArray, stream: Any) -> Memory:
        return CudaMemory(self, raw, stream)

    def array(self, raw: RawArray) -> Any:
        address, shape, dtype, strides, owner = raw
        _require_native(dtype)
        if 0 in shape:
            return empty(shape, dtype, self.index)
        low, high = bounds(Strided(0, shape, strides, dtype.itemsize))
        with _on(self.index) as cupy:
            memory = cupy.cuda.UnownedMemory(address + low, high - low, owner, self.index)
            return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, -low), strides)

    def close(self) -> None:
        """Do nothing, because every other library in the process shares the primary context."""


class CudaMemory(Memory):
    """Memory on a GPU. It packs there, so that a chunk crosses the bus in one copy.

    With no stream, work goes on CuPy's current one, and `synchronize` waits for the whole device. CuPy's
    pool reuses memory in stream order, so scratch can be dropped as soon as its work is queued. CUDA makes
    a copy to or from unpinned memory block for as long as it needs that memory.
    """

    __slots__ = ("_address", "_backend", "_owner", "_stream")

    def __init__(self, backend: CudaBackend, raw: RawArray, stream: Any) -> None:
        self._backend, self._stream = backend, stream
        self._address, self.strides, self._owner = raw.address, raw.strides, raw.owner

    def pack(self, parts: Sequence[Strided], into: Array) -> None:
        if not (nbytes := _fitted(parts, into)):
            return
        with _on(self._backend.index, self._stream) as cupy:
            if len(parts) == 1 and is_one_run(parts[0]):
                _copy_run(cupy, address_of(into), self._address + parts[0].offset, nbytes)
                return
            scratch = cupy.cuda.alloc(nbytes)
            at = scratch.ptr
            for part in parts:
                _copy(cupy, packed(part, at), self._placed(part))
                at += part.nbytes
            _copy_run(cupy, address_of(into), scratch.ptr, nbytes)

    def unpack(self, data: Array, parts: Sequence[Strided]) -> None:
        if not (nbytes := _fitted(parts, data)):
            return
        with _on(self._backend.index, self._stream) as cupy:
            if len(parts) == 1 and is_one_run(parts[0]):
                _copy_run(cupy, self._address + parts[0].offset, address_of(data), nbytes)
                return
            scratch = cupy.cuda.alloc(nbytes)
            at = scratch.ptr
            _copy_run(cupy, at, address_of(data), nbytes)
            for part in parts:
                _copy(cupy, self._placed(part), packed(part, at))
                at += part.nbytes

    def copy_from(self, source: Memory, pairs: Sequence[Sequence[Strided]]) -> None:
        assert isinstance(source, CudaMemory)
        if source._stream is not self._stream:
            source.synchronize()
        with _on(self._backend.index, self._stream) as cupy:
            for theirs, ours in pairs:
                _copy(cupy, self._placed(ours), source._placed(theirs))

    @property
    def is_exposed(self) -> bool:
        return os.environ.get("HPCPARALLEL_CUDA_AWARE_MPI") == "1"

    def exposed(self, part: Strided) -> Any:
        if not self.is_exposed:
            return None
        address = self._address + part.offset
        return self._backend.array(RawArray(address, (part.width,), np.dtype(np.uint8), (1,), self._owner))

    def synchronize(self) -> None:
        self._backend.synchronize(self._stream)

    def _placed(self, part: Strided) -> Strided:
        """Return the part with an address in place of its offset."""
        return Strided(self._address + part.offset, *part[1:])


def _fitted(parts: Sequence[Strided], host: Array) -> int:
    nbytes = sum(part.nbytes for part in parts)
    assert nbytes <= host.nbytes, "CUDA would run past the end of the host buffer"
    return nbytes


def _copy_run(cupy: ModuleType, target: int, source: int, nbytes: int) -> None:
    runtime = cupy.cuda.runtime
    runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, cupy.cuda.get_current_stream().ptr)


def _copy(cupy: ModuleType, target: Strided, source: Strided) -> None:
    if not target.nbytes:
        return
    if is_one_run(target) and is_one_run(source):
        _copy_run(cupy, target.offset, source.offset, target.nbytes)
    else:
        launch = cuda_kernel.launch_for(target, source)
        _compiled(launch.unit, launch.ndim)((launch.blocks,), (cuda_kernel.THREADS,), launch.arguments)


@functools.cache
def _compiled(unit: int, ndim: int) -> Any:
    return library().RawKernel(cuda_kernel.source_code(unit, ndim), cuda_kernel.NAME)
