"""`DeviceTensor`, an array on one device, with all that a vendor kernel needs beside it."""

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
from .torch_tensors import array_of, is_torch_tensor


class DeviceTensor(ArrayExports):
    """An array in the memory of one device, with all that a vendor kernel needs beside it.

    Not collective. Make one with `empty`, `from_host`, `from_image`, `from_address` or `from_dlpack`. Every
    call returns with its copies finished. Indexing by slices gives a view. A `with` block releases the
    tensor at its end.

    Attributes
    ----------
    shape : tuple of int
        The extent of each dimension.
    dtype : numpy.dtype
        The type of the elements.
    strides : tuple of int
        The bytes from one index to the next, for each dimension.
    stream : Stream
        The stream on which the tensor's copies run.
    writable : bool
        False if the tensor wraps a read-only array.

    Examples
    --------
    >>> with hp.DeviceTensor.from_host(np.arange(6).reshape(2, 3), "cpu") as tensor:
    ...     print(tensor[:, 1:].to_host().tolist())
    [[1, 2], [4, 5]]
    >>> tensor.released
    True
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
        """Allocate a row-major tensor from the device's pool, without setting its values.

        Not collective.

        Parameters
        ----------
        shape : int or sequence of int
            The tensor's shape.
        dtype : dtype
            The type of the elements.
        device : str
            "cpu", "cuda", "cuda:N", "ascend" or "ascend:N".
        stream : Stream, optional
            The tensor's stream, which may also be a CuPy stream or a pyACL stream handle. The default is
            the one that the device keeps.

        Returns
        -------
        DeviceTensor
        """
        shape, dtype, opened = as_shape(shape), movable(dtype), open_device(device)
        queue = stream_on(opened, stream)
        return cls(
            opened.pool.allocate(math.prod(shape) * dtype.itemsize, queue), shape, dtype, opened, queue
        )

    @classmethod
    def from_host(cls, array: ArrayLike, device: str, *, stream: Any = None) -> Self:
        """Copy a host array to a new row-major tensor.

        Not collective.

        Parameters
        ----------
        array : array_like
            The values.
        device : str
            "cpu", "cuda", "cuda:N", "ascend" or "ascend:N".
        stream : Stream, optional
            The tensor's stream, which may also be a CuPy stream or a pyACL stream handle. The default is
            the one that the device keeps.

        Returns
        -------
        DeviceTensor
        """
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
        """Copy an image to a new tensor, as a batch of one.

        Not collective. Nothing is transposed.

        Parameters
        ----------
        array : array_like
            An image of 2 to 4 dimensions, or an encoded image of one dimension, which keeps its shape.
        device : str
            "cpu", "cuda", "cuda:N", "ascend" or "ascend:N".
        is_hwc : bool, default True
            Whether the channels come last.
        channels : iterable of int, default (1, 3)
            The numbers of channels that an image of 3 or 4 dimensions may have.
        stream : Stream, optional
            The tensor's stream, which may also be a CuPy stream or a pyACL stream handle. The default is
            the one that the device keeps.

        Returns
        -------
        DeviceTensor
            Its shape is (1, H, W, C), or (1, C, H, W) if `is_hwc` is False.
        """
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
        """Wrap row-major memory that something else has allocated.

        Not collective. The tensor never frees that memory.

        Parameters
        ----------
        address : int
            The address of the first element.
        shape : int or sequence of int
            The tensor's shape.
        dtype : dtype
            The type of the elements.
        device : str
            "cpu", "cuda", "cuda:N", "ascend" or "ascend:N".
        stream : Stream, optional
            The tensor's stream, which may also be a CuPy stream or a pyACL stream handle. The default is
            the one that the device keeps.
        owner : object, optional
            An object to keep alive for as long as the memory is in use.

        Returns
        -------
        DeviceTensor
        """
        shape, dtype, opened = as_shape(shape), movable(dtype), open_device(device)
        nbytes = math.prod(shape) * dtype.itemsize
        address = whole_number(address, f"The address of {nbytes} bytes", least=1 if nbytes else 0)
        queue = stream_on(opened, stream)
        # On CUDA, whoever else has the memory may be using any stream.
        user = opened if opened.kind == "cuda" else queue
        return cls(Buffer(address, nbytes, user, owner), shape, dtype, opened, queue)

    @classmethod
    def from_dlpack(cls, value: Any, *, stream: Any = None) -> Self:
        """Wrap the memory of another library's array, without a copy.

        Not collective.

        Parameters
        ----------
        value : object
            A NumPy, CuPy or PyTorch array, or anything else that offers host or CUDA memory through DLPack.
        stream : Stream, optional
            The tensor's stream, which may also be a CuPy stream or a pyACL stream handle. The default is
            the one that the device keeps.

        Returns
        -------
        DeviceTensor
        """
        is_torch = is_torch_tensor(value) and not value.requires_grad  # PyTorch refuses to export the others.
        array = array_of(value) if is_torch else import_array(value)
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
        """The device's full name, such as "cuda:0"."""
        return self._device.name

    @property
    def context(self) -> int | None:
        """The handle of the context in which the tensor's stream takes work, or None on the CPU."""
        return self.stream.context()

    @property
    def address(self) -> int:
        """The address of the first element, which is 0 for a tensor that was made without elements."""
        return self._live().address + self._offset

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order, without gaps."""
        return is_row_major(self.shape, self.strides, self.dtype.itemsize)

    @property
    def released(self) -> bool:
        """Whether `release` has been called."""
        return self._buffer is None

    def to_host(self) -> Array:
        """Copy the tensor to the host, once queued work is done.

        Not collective. The tensor stays usable.

        Returns
        -------
        numpy.ndarray
            A new array with the same shape and bits.
        """
        if self.device == "cpu":
            return np.array(self.as_array(), order="C")
        source, host = self.memory(), np.empty(self.shape, self.dtype)
        copies.download(host, source, self._device)
        return host

    def as_array(self) -> Any:
        """Return a view of the tensor as an array, once queued work is done.

        Not collective. The view keeps the memory alive, even after `release`. Ascend has no such view.

        Returns
        -------
        numpy.ndarray or cupy.ndarray
        """
        array = self._device.backend.array(self._raw_array())
        self.stream.synchronize()
        self._live().user = self._device  # the view's holder may use any stream
        if not self.writable:
            array.flags.writeable = False
        return array

    def synchronize(self) -> None:
        """Wait for the work that is queued on the tensor's stream.

        Not collective. If the memory is shared with another library, this waits for the whole device.
        """
        (self._live().user or self.stream).synchronize()

    def memory(self) -> Memory:
        """Internal: return the tensor's bytes in the form in which the runtime moves them."""
        shared = self._live().user is self._device
        return self._device.backend.memory(self._raw_array(), None if shared else self.stream.opened())

    def __getitem__(self, index: slice | tuple[Any, ...]) -> "DeviceTensor":
        """Return a view by slices.

        Needs no MPI. The view shares the memory and the stream, and keeps the memory after a release.

        Parameters
        ----------
        index : slice or tuple of slice
            A slice for each of the leading dimensions.

        Returns
        -------
        DeviceTensor
        """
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
        """The scratch bytes from `add_workspace`, or None."""
        self._live()
        return self._workspace

    @property
    def float_arrays(self) -> tuple["DeviceTensor", ...]:
        """The arrays from `add_float_array`, in the order in which they were added."""
        self._live()
        return tuple(self._float_arrays)

    @property
    def int_arrays(self) -> tuple["DeviceTensor", ...]:
        """The arrays from `add_int_array`, in the order in which they were added."""
        self._live()
        return tuple(self._int_arrays)

    @property
    def descriptor(self) -> Any:
        """The handle that was given to `attach_descriptor`, or None."""
        self._live()
        return self._descriptor[0] if self._descriptor else None

    def add_workspace(self, nbytes: int) -> "DeviceTensor":
        """Allocate scratch bytes for a kernel, which are released with the tensor.

        Not collective. A tensor has at most one workspace.

        Parameters
        ----------
        nbytes : int
            The size of the workspace.

        Returns
        -------
        DeviceTensor
            The workspace, of dtype uint8.
        """
        if (existing := self.workspace) is not None:
            raise ArgumentError(
                f"A tensor has one workspace, and this one has {existing.nbytes} bytes already.\n"
                "Ask once, for the most that any of its kernels needs."
            )
        nbytes = whole_number(nbytes, "A workspace's size in bytes", least=1)
        self._workspace = DeviceTensor.empty(nbytes, np.uint8, self.device, stream=self.stream)
        return self._workspace

    def add_float_array(self, values: ArrayLike) -> "DeviceTensor":
        """Copy a kernel's parameters to the device as float32.

        Not collective. The copy is released with the tensor.

        Parameters
        ----------
        values : array_like
            One or more real numbers.

        Returns
        -------
        DeviceTensor
        """
        return self._add(self._float_arrays, parameter_array(values, np.float32))

    def add_int_array(self, values: ArrayLike) -> "DeviceTensor":
        """Copy a kernel's parameters to the device as int64.

        Not collective. The copy is released with the tensor.

        Parameters
        ----------
        values : array_like
            One or more integers.

        Returns
        -------
        DeviceTensor
        """
        return self._add(self._int_arrays, parameter_array(values, np.int64))

    def attach_descriptor(self, handle: Any, destroy: Callable[[Any], object]) -> None:
        """Take ownership of a vendor's description of the tensor.

        Not collective. A tensor has at most one descriptor.

        Parameters
        ----------
        handle : object
            The descriptor.
        destroy : callable
            `release` calls `destroy(handle)`, once.
        """
        if self.descriptor is not None:
            raise ArgumentError(f"A tensor has one descriptor, and this one has {self.descriptor!r} already.")
        if handle is None or not callable(destroy):
            raise ArgumentError(
                f"attach_descriptor takes a handle and the function that destroys it, not {handle!r} "
                f"and {destroy!r}."
            )
        self._descriptor = handle, destroy

    def release(self) -> None:
        """Wait for the stream, and then free all that the tensor owns.

        Not collective. If one step fails, the others still run. A second call does nothing. A `with` block
        and garbage collection call this too.
        """
        if self._buffer is None:
            return
        with contextlib.ExitStack() as steps:  # the callbacks run from last to first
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
