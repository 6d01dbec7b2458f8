"""NVIDIA GPUs through CuPy, which is imported on first use."""

import contextlib
import functools
import importlib
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ...dtypes import Array, DType
from ...errors import DeviceError, UnsupportedError, also_a
from ...layout.shapes import Shape
from ..addresses import address_of, owner_of
from ..interface import Backend, RawArray
from ..memory import Memory, Strided, bounds, is_one_run, packed, shifted, without_repeats
from . import cuda_ipc, cuda_kernel

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_PORTABLE = 1  # cudaHostAllocPortable: pinned for every GPU of the process
_OLDEST_CUPY = 14  # CuPy 13 computes wrongly with bfloat16
_INSTALL = (
    "In the hpcparallel checkout, pip install '.[cuda13]', or '.[cuda12]' if `nvidia-smi` shows CUDA 12."
)
# The copy engine takes a time for each row, so a kernel packs narrower ones faster.
_MIN_ROW_FOR_ENGINE = 1 << 10
_MAX_PITCH = 2**31 - 1

_pinned: weakref.WeakSet[object] = weakref.WeakSet()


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
        cuda_ipc.release_closed()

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
            if len(parts) == 1 and _copy_by_engine(
                cupy, packed(parts[0], address_of(into)), self._placed(parts[0])
            ):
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
            if len(parts) == 1 and _copy_by_engine(
                cupy, self._placed(parts[0]), packed(parts[0], address_of(data))
            ):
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

    def copy_out(self, pairs: Sequence[Sequence[Strided]]) -> None:
        """Copy each (part of this, part whose offset is an address that this GPU can write to)."""
        with _on(self._backend.index, self._stream) as cupy:
            for ours, theirs in pairs:
                _copy(cupy, theirs, self._placed(ours))

    def add(self, data: Array, parts: Sequence[Strided], dtype: DType) -> None:
        if not (nbytes := _fitted(parts, data)):
            return
        if not computes_with(dtype):
            super().add(data, parts, dtype)
            return
        with _on(self._backend.index, self._stream) as cupy:
            scratch = cupy.cuda.alloc(nbytes)
            _copy_run(cupy, at := scratch.ptr, address_of(data), nbytes)
            for part in parts:
                values, distinct = without_repeats(self._values(packed(part, at), dtype), part)
                held = self._values(self._placed(distinct), dtype)
                held += values
                at += part.nbytes

    def pin(self, host: Array) -> None:
        if (owner := owner_of(host)) is None or owner in _pinned:
            return
        _pinned.add(owner)
        # Copies work without pinning too, so a system that refuses it only makes them slower.
        with _on(self._backend.index) as cupy, contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
            cupy.cuda.runtime.hostRegister(address := address_of(host), host.nbytes, _PORTABLE)
            # The newest finalizer runs first, and so before the one that unmaps the memory.
            weakref.finalize(owner, cupy.cuda.runtime.hostUnregister, address).atexit = False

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
        return shifted(part, self._address)

    def _values(self, part: Strided, dtype: DType) -> Any:
        """View a part whose offset is an address, with one more dimension for the values in a run."""
        shape, strides = (*part.shape, part.width // dtype.itemsize), (*part.strides, dtype.itemsize)
        return self._backend.array(RawArray(part.offset, shape, dtype, strides, self._owner))


def _fitted(parts: Sequence[Strided], host: Array) -> int:
    nbytes = sum(part.nbytes for part in parts)
    assert nbytes <= host.nbytes, "CUDA would run past the end of the host buffer"
    return nbytes


def _copy_run(cupy: ModuleType, target: int, source: int, nbytes: int) -> None:
    runtime = cupy.cuda.runtime
    runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, cupy.cuda.get_current_stream().ptr)


def _copy_by_engine(cupy: ModuleType, target: Strided, source: Strided) -> bool:
    """Copy between the host and a GPU with no kernel, if the parts allow. Return whether they did."""
    if is_one_run(target) and is_one_run(source):
        _copy_run(cupy, target.offset, source.offset, target.nbytes)
        return True
    width, pitches = target.width, target.strides + source.strides
    if len(target.shape) > 1 or not all(
        _MIN_ROW_FOR_ENGINE <= width <= each <= _MAX_PITCH for each in pitches
    ):
        return False
    runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream().ptr
    ends = target.offset, pitches[0], source.offset, pitches[1]
    runtime.memcpy2DAsync(*ends, width, target.shape[0], runtime.memcpyDefault, stream)
    return True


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
    kernel = library().RawKernel(cuda_kernel.source_code(unit, ndim), cuda_kernel.NAME)
    try:
        kernel.compile()
    except Exception as error:  # its class depends on which part of the toolkit is missing
        raise cannot_compile(error) from error
    return kernel


def computes_with(dtype: DType) -> bool:
    return (dtype.kind in "biufc" and dtype.char not in "gG") or dtype.name == "bfloat16"


def lacking(what: str) -> UnsupportedError:
    return UnsupportedError(f"CuPy has no {what}.\nMove the tensor with t.to('cpu').")


def cannot_compile(error: Exception) -> DeviceError:
    return DeviceError(
        f"CuPy can't compile a kernel: {error}\nIt needs a CUDA toolkit, which these extras bring. {_INSTALL}"
    )
