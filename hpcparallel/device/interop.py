"""DLPack and the array interfaces, for a tensor whose back end has an array library."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ..dtypes import Array, DType, is_extended
from ..errors import UnsupportedError, also_a
from .backends import cuda
from .devices import Device
from .pools import Buffer

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED, _DLPACK_MANAGED = 1, 2, 3, 13


class ArrayExports(ABC):
    """The protocols by which other libraries view a tensor.

    Each view holds the buffer, so the pool can't reuse that even if the tensor is released.
    """

    dtype: DType
    _device: Device
    _lent: Buffer | None = None

    @abstractmethod
    def as_array(self) -> Any: ...

    @abstractmethod
    def _live(self) -> Buffer: ...

    def __dlpack__(self, **options: Any) -> Any:
        return self.as_array().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self.as_array().__dlpack_device__()
        return kind, index

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if self._device.kind != "cpu":
            raise UnsupportedError(
                f"NumPy can't view or compute on a tensor on {self._device.name}. Copy it with to_host()."
            )
        return np.array(self.as_array(), dtype, copy=copy)

    @property
    def __array_struct__(self) -> Any:
        # NumPy tries this form first. Its capsule holds the buffer for just as long as the view lasts.
        return self._described("cpu").__array_struct__

    @property
    def __array_interface__(self) -> Any:
        return self._lend(self._described("cpu").__array_interface__)

    @property
    def __cuda_array_interface__(self) -> Any:
        return self._lend(self._described("cuda").__cuda_array_interface__)

    def _described(self, kind: str) -> Any:
        """Return the array behind an interface. An AttributeError tells a consumer that there is none."""
        if self._device.kind != kind:
            raise AttributeError(f"A tensor on {self._device.name} has no array interface for {kind}.")
        if kind == "cpu" and (self.dtype.kind not in "biufc" or is_extended(self.dtype)):
            raise AttributeError(f"The array interface would lose dtype {self.dtype}. Use numpy.asarray.")
        return self.as_array()

    def _lend(self, interface: Any) -> Any:
        # Such a consumer holds only the tensor, so the tensor must hold the buffer even after release.
        self._lent = self._live()
        return interface


def import_array(value: Any) -> Any:
    """Return a NumPy or CuPy view of another library's array."""
    if isinstance(value, np.ndarray):
        return value
    if hasattr(value, "__dlpack_device__"):
        kind = value.__dlpack_device__()[0]
        try:
            if kind in (_DLPACK_CPU, _DLPACK_PINNED):
                return np.from_dlpack(value)
            if kind in (_DLPACK_CUDA, _DLPACK_MANAGED):
                return cuda.library().from_dlpack(value)
        except (BufferError, RuntimeError, TypeError) as error:
            message = f"This {type(value).__name__} can't be shared through DLPack: {error}"
            raise also_a(UnsupportedError, BufferError, message) from error
    raise UnsupportedError(
        f"A {type(value).__name__} offers no host or CUDA memory through DLPack.\n"
        "Use from_host to copy it, or from_address to wrap its memory."
    )
