"""DeviceTensor: an array on one device, with all that a vendor kernel needs beside it."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..dtypes import Array, DType, movable
from ..errors import ArgumentError, DeviceError, IndexingError, UnsupportedError, unchangeable
from ..layout.shapes import Shape, ShapeLike, as_shape, c_strides, whole_number
from . import copies
from .addresses import address_of
from .backends import cuda
from .devices import Device, Stream, open_device, stream_on
from .interface import RawArray
from .interop import ArrayExports, import_array
from .kernel_inputs import batch_of_one, parameter_array
from .memory import Memory, is_row_major
from .pools import Buffer


class DeviceTensor(ArrayExports):
    """An array in the memory of "cpu", "cuda:N" or "ascend:N". Nothing here is collective.

    Make one with `empty`, `from_host`, `from_image`, `from_address` or `from_dlpack`. Every call returns
    with its copies finished. `stream=` takes a `Stream`, a CuPy stream or a pyACL stream handle; without
    it, the tensor uses its device's default stream.
    """

    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    _buffer: Buffer | None = None

    def __init__(self, buffer: Buffer, shape: Shape, dtype: DType, device: Device, stream: Stream) -> None:
        vars(self).update(shape=shape, dtype=dtype, strides=c_strides(shape, dtype.itemsize))
        self.stream, self.writable = stream, True
        self._device, self._buffer, self._offset = device, buffer, 0
        self._workspace: DeviceTensor | None = None
        self._float_arrays: list[DeviceTensor] = []
        self._int_arrays: list[DeviceTensor] = []
        self._descriptor: tuple[Any, Callable[[Any], object]] | None = None
        device.tensors.add(self)

    @classmethod
    def empty(cls, shape: ShapeLike, dtype: DTypeLike, device: str, *, stream: Any = None) -> Self:
        """A row-major tensor from the device's pool, with whatever bytes were there."""
        shape, dtype, opened = as_shape(shape), movable(dtype), open_device(device)
        queue = stream_on(opened, stream)
        return cls(
            opened.pool.allocate(math.prod(shape) * dtype.itemsize, queue), shape, dtype, opened, queue
        )

    @classmethod
    def from_host(cls, array: ArrayLike, device: str, *, stream: Any = None) -> Self:
        """A row-major copy of a host array."""
        host = np.asarray(array)
        tensor = cls.empty(host.shape, host.dtype, device, stream=stream)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(tensor.release)
            if tensor.device == "cpu":
                tensor.as_array()[...] = host
            else:
                copies.upload(tensor.memory(), host, tensor._device)
            on_failure.pop_all()
        return tensor

    @classmethod
    def from_image(
        cls,
        array: ArrayLike,
        device: str,
        *,
        is_hwc: bool = True,
        channels: Iterable[int] = (1, 3),
        stream: Any = None,
    ) -> Self:
        """A copy of an image as a batch of one, (1, H, W, C) or (1, C, H, W). Nothing is transposed."""
        host = np.asarray(array)
        return cls.from_host(host.reshape(batch_of_one(host.shape, is_hwc, channels)), device, stream=stream)

    @classmethod
    def from_address(
        cls,
        address: int,
        shape: ShapeLike,
        dtype: DTypeLike,
        device: str,
        *,
        stream: Any = None,
        owner: object = None,
    ) -> Self:
        """Wrap row-major memory that is never freed here. `owner` is kept alive for as long as it is used."""
        shape, dtype, opened = as_shape(shape), movable(dtype), open_device(device)
        nbytes = math.prod(shape) * dtype.itemsize
        address = whole_number(address, f"The address of {nbytes} bytes", least=1 if nbytes else 0)
        queue = stream_on(opened, stream)
        # On CUDA, whoever else has the memory may be using any stream.
        user = opened if opened.kind == "cuda" else queue
        return cls(Buffer(address, nbytes, user, owner), shape, dtype, opened, queue)

    @classmethod
    def from_dlpack(cls, value: Any, *, stream: Any = None) -> Self:
        """Share the memory of a NumPy, CuPy or PyTorch array, or of anything else that speaks DLPack."""
        array = import_array(value)
        if on_host := isinstance(array, np.ndarray):
            address, device = address_of(array), "cpu"
        else:
            address, device = cuda.raw_array_of(array).address, f"cuda:{array.device.id}"
        tensor = cls.from_address(address, array.shape, array.dtype, device, stream=stream, owner=array)
        vars(tensor).update(strides=array.strides, writable=not on_host or array.flags.writeable)
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shape", "dtype", "strides"):
            raise unchangeable(
                self, name, "Wrap its memory anew with DeviceTensor.from_address(..., owner=t)."
            )
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        state = ", released" if self.released else ""
        return f"DeviceTensor(shape={self.shape}, dtype={self.dtype}, device={self.device!r}{state})"

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def context(self) -> int | None:
        """The handle of the device's context, or None on the CPU."""
        return self._device.backend.context

    @property
    def address(self) -> int:
        """Where the first element is. A tensor that was made with no elements has address 0."""
        return self._live().address + self._offset

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return is_row_major(self.shape, self.strides, self.dtype.itemsize)

    @property
    def released(self) -> bool:
        return self._buffer is None

    def to_host(self) -> Array:
        """A new NumPy array of the same shape and bits, once queued work is done. Nothing is freed."""
        if self.device == "cpu":
            return np.array(self.as_array(), order="C")
        source, host = self.memory(), np.empty(self.shape, self.dtype)
        copies.download(host, source, self._device)
        return host

    def as_array(self) -> Any:
        """A NumPy or CuPy view, once queued work is done. It holds the memory, even after release."""
        array = self._device.backend.array(self._raw_array())
        self.stream.synchronize()
        self._live().user = self._device  # the view's holder may use any stream
        if not self.writable:
            array.flags.writeable = False
        return array

    def synchronize(self) -> None:
        """Wait for the tensor's stream, or for the whole device if the memory is shared with a library."""
        (self._live().user or self.stream).synchronize()

    def memory(self) -> Memory:
        """The tensor's bytes, as the runtime moves them."""
        shared = self._live().user is self._device
        return self._device.backend.memory(self._raw_array(), None if shared else self.stream.native)

    def __getitem__(self, index: slice | tuple[Any, ...]) -> "DeviceTensor":
        """A view by slices. It shares the memory and the stream, and keeps the memory after release."""
        offset, shape, strides = self._offset, list(self.shape), list(self.strides)
        for dim, cut in enumerate(_slices(index, self.ndim)):
            picked = range(shape[dim])[cut]
            offset += picked.start * strides[dim] if picked else 0
            shape[dim], strides[dim] = len(picked), strides[dim] * picked.step
        view = DeviceTensor(self._live(), tuple(shape), self.dtype, self._device, self.stream)
        vars(view).update(_offset=offset, strides=tuple(strides), writable=self.writable)
        return view

    @property
    def workspace(self) -> "DeviceTensor | None":
        self._live()
        return self._workspace

    @property
    def float_arrays(self) -> tuple["DeviceTensor", ...]:
        self._live()
        return tuple(self._float_arrays)

    @property
    def int_arrays(self) -> tuple["DeviceTensor", ...]:
        self._live()
        return tuple(self._int_arrays)

    @property
    def descriptor(self) -> Any:
        self._live()
        return self._descriptor[0] if self._descriptor else None

    def add_workspace(self, nbytes: int) -> "DeviceTensor":
        """Allocate a kernel's scratch bytes, which are released with the tensor. There is at most one."""
        if (existing := self.workspace) is not None:
            raise ArgumentError(
                f"A tensor has one workspace, and this one has {existing.nbytes} bytes already.\n"
                "Ask once, for the most that any of its kernels needs."
            )
        nbytes = whole_number(nbytes, "A workspace's size in bytes", least=1)
        self._workspace = DeviceTensor.empty(nbytes, np.uint8, self.device, stream=self.stream)
        return self._workspace

    def add_float_array(self, values: ArrayLike) -> "DeviceTensor":
        """Copy a kernel's parameters to the device as float32. They are released with the tensor."""
        return self._add(self._float_arrays, parameter_array(values, np.float32))

    def add_int_array(self, values: ArrayLike) -> "DeviceTensor":
        """Copy a kernel's parameters to the device as int64. They are released with the tensor."""
        return self._add(self._int_arrays, parameter_array(values, np.int64))

    def attach_descriptor(self, handle: Any, destroy: Callable[[Any], object]) -> None:
        """Own a vendor's description of the tensor: release calls `destroy(handle)`, once."""
        if self.descriptor is not None:
            raise ArgumentError(f"A tensor has one descriptor, and this one has {self.descriptor!r} already.")
        if handle is None or not callable(destroy):
            raise ArgumentError(
                f"attach_descriptor takes a handle and the function that destroys it, not {handle!r} "
                f"and {destroy!r}."
            )
        self._descriptor = handle, destroy

    def release(self) -> None:
        """Wait for the stream, then let go of all that the tensor owns, even if a step fails.

        Safe to call twice. A `with` block and garbage collection call it too.
        """
        if self._buffer is None:
            return
        with contextlib.ExitStack() as steps:  # which run last to first
            steps.callback(self._forget)
            for extra in (self._workspace, *self._float_arrays, *self._int_arrays):
                if extra is not None:
                    steps.callback(extra.release)
            if self._descriptor:
                steps.callback(self._descriptor[1], self._descriptor[0])
                self._descriptor = None
            self.synchronize()

    def __enter__(self) -> Self:
        self._live()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.release()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A DeviceTensor can't be pickled or copied as an object. Use to_host().")

    def _forget(self) -> None:
        self._buffer = self._workspace = None
        self._float_arrays, self._int_arrays = [], []

    def _add(self, arrays: list["DeviceTensor"], values: Array) -> "DeviceTensor":
        self._live()
        arrays.append(DeviceTensor.from_host(values, self.device, stream=self.stream))
        return arrays[-1]

    def _raw_array(self) -> RawArray:
        return RawArray(self.address, self.shape, self.dtype, self.strides, self._buffer)

    def _live(self) -> Buffer:
        if self._buffer is None:
            raise DeviceError(f"{self!r} has been released. Copy what you need with to_host() before that.")
        return self._buffer


def _slices(index: Any, ndim: int) -> tuple[slice, ...]:
    cuts = index if isinstance(index, tuple) else (index,)
    cuts = cuts[:-1] if cuts and cuts[-1] is Ellipsis else cuts
    if not all(isinstance(cut, slice) for cut in cuts):
        raise UnsupportedError(f"A DeviceTensor is indexed by slices, not {index!r}. Use to_host() first.")
    if len(cuts) > ndim:
        raise IndexingError(f"{len(cuts)} slices are too many for {ndim} dimensions.")
    return cuts
