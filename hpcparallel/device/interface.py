"""The interface that each kind of device implements. Pools, streams and tensors use only this."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from ..dtypes import DType
from ..layout.shapes import Shape
from .memory import Memory


class RawArray(NamedTuple):
    """An array in a device's memory. `address` is its first element's, and `owner` keeps it alive."""

    address: int
    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    owner: object


class Backend(ABC):
    """One open device. By default, a stream is the vendor's own object. A failed call raises DeviceError."""

    alignment: int
    context: int | None = None

    @abstractmethod
    def allocate(self, nbytes: int, *, pinned: bool) -> int:
        """Allocate device memory or pinned host memory, and return its address, or raise MemoryError."""

    @abstractmethod
    def free(self, address: int, *, pinned: bool) -> None: ...

    @abstractmethod
    def create_stream(self) -> Any: ...

    @abstractmethod
    def destroy_stream(self, stream: Any) -> None: ...

    @abstractmethod
    def handle_of(self, stream: Any) -> int | None:
        """Return the integer by which kernels name a stream, or None if it isn't one of this device."""

    def borrow_stream(self, native: Any) -> Any:
        """Return the stream that stands for a user's own. Override this to keep more than the vendor's."""
        return native

    def native_of(self, stream: Any) -> Any:
        """Return the vendor's object for a stream that was made or borrowed here."""
        return stream

    def context_of(self, stream: Any) -> int | None:
        """Return the context in which a stream takes work, or the device's own for None."""
        return self.context

    @abstractmethod
    def synchronize(self, stream: Any = None) -> None:
        """Wait for one stream, or for all."""

    @abstractmethod
    def memory(self, raw: RawArray, stream: Any) -> Memory:
        """Return the bytes of `raw` as a `Memory`, which queues its copies on `stream`."""

    @abstractmethod
    def array(self, raw: RawArray) -> Any:
        """Return an array that views `raw` and holds its owner. Raise if there is no array library."""

    @abstractmethod
    def close(self) -> None:
        """Release the device. All its memory has been freed by now."""
