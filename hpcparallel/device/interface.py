"""What a kind of device supplies. Pools, streams and tensors are built on this alone."""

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
    """One open device. A stream is the vendor's own object. A failed call raises DeviceError."""

    alignment: int
    context: int | None = None

    @abstractmethod
    def allocate(self, nbytes: int, *, pinned: bool) -> int:
        """The address of new device memory, or of pinned host memory. Raises MemoryError if it is full."""

    @abstractmethod
    def free(self, address: int, *, pinned: bool) -> None: ...

    @abstractmethod
    def create_stream(self) -> Any: ...

    @abstractmethod
    def destroy_stream(self, stream: Any) -> None: ...

    @abstractmethod
    def handle_of(self, stream: Any) -> int | None:
        """The integer that kernels take for a stream, or None if it isn't a stream of this device."""

    @abstractmethod
    def synchronize(self, stream: Any = None) -> None:
        """Wait for one stream, or for all."""

    @abstractmethod
    def memory(self, raw: RawArray, stream: Any) -> Memory:
        """The bytes of a raw, with their copies queued on `stream`."""

    @abstractmethod
    def array(self, raw: RawArray) -> Any:
        """An array that shares a raw and holds its owner. Raises where there is no array library."""

    @abstractmethod
    def close(self) -> None:
        """Give the device back. Its memory has been freed."""
