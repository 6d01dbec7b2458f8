"""Copies to and from the strided parts of a block on a GPU."""

import contextlib
import functools
import os
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ...dtypes import Array, DType
from ..addresses import address_of, owner_of
from ..interface import Backend, RawArray
from ..memory import Memory, Strided, is_one_run, packed, shifted, without_repeats
from . import cuda_kernel
from .cuda_calls import PORTABLE, cannot_compile, computes_with, library, using

# The copy engine has a cost for each row, so a kernel packs narrower ones.
_MIN_ROW_FOR_ENGINE = 1 << 10
_MAX_PITCH = 2**31 - 1

_pinned: weakref.WeakSet[object] = weakref.WeakSet()


class CudaMemory(Memory):
    """Memory on a GPU. It packs there, so that a chunk crosses the bus in one copy.

    With no stream, work goes on CuPy's current one, and `synchronize` waits for the whole device. CuPy's
    pool reuses memory in stream order, so scratch can be dropped as soon as its work is queued. CUDA makes
    a copy to or from unpinned memory block for as long as it needs that memory.
    """

    __slots__ = ("_address", "_backend", "_index", "_owner", "_stream")

    def __init__(self, backend: Backend, index: int, raw: RawArray, stream: Any) -> None:
        self._backend, self._index, self._stream = backend, index, stream
        self._address, self.strides, self._owner = raw.address, raw.strides, raw.owner

    def pack(self, parts: Sequence[Strided], into: Array) -> None:
        if not (nbytes := _fitted(parts, into)):
            return
        with using(self._index, self._stream) as cupy:
            ends = packed(parts[0], address_of(into)), self._placed(parts[0])
            if len(parts) == 1 and _copy_by_engine(cupy, *ends):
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
        with using(self._index, self._stream) as cupy:
            ends = self._placed(parts[0]), packed(parts[0], address_of(data))
            if len(parts) == 1 and _copy_by_engine(cupy, *ends):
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
        with using(self._index, self._stream) as cupy:
            for theirs, ours in pairs:
                _copy(cupy, self._placed(ours), source._placed(theirs))

    def copy_out(self, pairs: Sequence[Sequence[Strided]]) -> None:
        """Copy each (part of this, part whose offset is an address that this GPU can write to)."""
        with using(self._index, self._stream) as cupy:
            for ours, theirs in pairs:
                _copy(cupy, theirs, self._placed(ours))

    def add(self, data: Array, parts: Sequence[Strided], dtype: DType) -> None:
        if not (nbytes := _fitted(parts, data)):
            return
        if not computes_with(dtype):
            super().add(data, parts, dtype)
            return
        with using(self._index, self._stream) as cupy:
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
        with using(self._index) as cupy, contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
            cupy.cuda.runtime.hostRegister(address := address_of(host), host.nbytes, PORTABLE)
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
    are_rows = len(target.shape) == 1 and all(width <= pitch <= _MAX_PITCH for pitch in pitches)
    if not are_rows or width < _MIN_ROW_FOR_ENGINE:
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
