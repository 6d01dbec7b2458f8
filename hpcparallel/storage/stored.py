"""A tensor in a file, whatever the format."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ..dtypes import Array, DType
from ..errors import CorruptionError
from ..layout import Layout, Shape
from ..layout.placement import Box
from .batches import shape_of, tile_shape
from .checksums import Checker
from .packed import PackedExtent
from .paths import explaining
from .raw import Extent, array_in

_PAGE_BYTES = 4096


@dataclass(frozen=True)
class TensorInfo:
    """What a file says about a tensor. `layout` is the one that it was saved in, if hpcparallel saved it."""

    name: str
    shape: Shape
    dtype: DType
    chunks: Shape | None = None
    compression: str | None = None
    layout: Layout | None = None
    has_checksums: bool = False
    attrs: dict[str, Any] = field(default_factory=dict)
    file_attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Stored(ABC):
    """An open tensor that one process reads boxes of. Boxes that follow `block` are the cheapest to read."""

    shape: Shape
    dtype: DType
    block: Shape
    layout: Layout | None = None
    order = "C"
    needs_whole_blocks = False
    checker: Checker | None = None
    selected: Sequence[range] | None = None
    """If set, the only indices whose values will be used."""
    identity = ""  # tells apart two versions of a file

    @abstractmethod
    def read(self, box: Box, scratch: Array) -> Array:
        """The values in `box`, in the memory of the bytes `scratch`."""

    def require_sources(self, box: Box) -> None:  # noqa: B027
        """Raise if other files should hold a part of `box`, and don't."""

    @abstractmethod
    def info(self) -> TensorInfo: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RawTensor(Stored):
    """Plain bytes at an offset, as in .npy and safetensors files."""

    # Below a page, a read costs as much as the whole page.
    needs_whole_blocks = True

    def __init__(self, path: str, extent: Extent | PackedExtent, info: TensorInfo, order: str = "C") -> None:
        """In order "F", the extent is that of the transpose."""
        self.path, self.shape, self.dtype, self.order, self._info = path, info.shape, info.dtype, order, info
        self._way = 1 if order == "C" else -1
        self._extent = extent
        self.block = tile_shape(self._extent.shape, _PAGE_BYTES // self.dtype.itemsize)[:: self._way]
        with explaining("read", path):
            if (size := os.path.getsize(path)) < extent.end:
                raise CorruptionError(
                    f"{path} is truncated: it has {size} bytes, but should have {extent.end}."
                )
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115

    def read(self, box: Box, scratch: Array) -> Array:
        out = array_in(scratch, shape_of(box[:: self._way]), self.dtype)
        with explaining("read", self.path):
            self._extent.read(self._file.fileno(), box[:: self._way], out, self.path)
        return out if self.order == "C" else out.T

    def info(self) -> TensorInfo:
        return self._info

    def close(self) -> None:
        self._file.close()
