"""The base of every format's reader."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ...dtypes import Array, DType
from ...errors import CorruptionError
from ...layout import Layout, Shape
from ...layout.boxes import part_of, shape_of
from ...layout.placement import Box
from ..batching.tiles import blocks_touching, tile_shape
from ..filesystem.extents import Extent, PackedExtent, array_in
from ..filesystem.paths import translate_os_errors

_PAGE_BYTES = 4096


@dataclass(frozen=True)
class TensorInfo:
    """What a file says about a tensor.

    Attributes
    ----------
    name : str
        The tensor's name in the file.
    shape : tuple of int
        Its shape.
    dtype : numpy.dtype
        The type of its elements.
    chunks : tuple of int or None
        The shape of its chunks, if it is stored in chunks.
    compression : str or None
        The name of its compression filter.
    layout : Layout or None
        The layout that it was saved in, if hpcparallel saved it.
    has_checksums : bool
        Whether `load` can check its data.
    attrs : dict
        The tensor's attributes.
    file_attrs : dict
        The file's attributes.
    """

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
        """The tensor's size in bytes, uncompressed."""
        return math.prod(self.shape) * self.dtype.itemsize


class TensorReader(ABC):
    """An open tensor, of which one process reads boxes. Boxes that align with `block` are cheapest."""

    shape: Shape
    dtype: DType
    block: Shape
    layout: Layout | None = None
    order = "C"
    needs_whole_blocks = False
    verifies = False
    """Whether `read` compares the values with our checksums."""
    selected: Sequence[range] | None = None
    """If set, the only indices whose values will be used."""
    identity = ""
    """Text that differs between two versions of the file, for the ranks to compare."""

    @abstractmethod
    def read(self, box: Box, scratch: Array) -> Array:
        """Read the values in `box` into the byte array `scratch`, and return them."""

    def read_checked(self, box: Box, scratch: Array) -> None:
        """Read any box into `scratch`, in row-major order. Checksums cover whole blocks, so read those."""
        around = box
        if self.needs_whole_blocks:
            rows = zip(blocks_touching(box, self.block), self.block, self.shape, strict=True)
            around = tuple((first * size, min(last * size, extent)) for (first, last), size, extent in rows)
        if around == box and self.order == "C":
            self.read(box, scratch)
            return
        values = self.read(around, np.empty(math.prod(shape_of(around)) * self.dtype.itemsize, np.uint8))
        array_in(scratch, shape_of(box), self.dtype)[...] = part_of(values, around, box)

    def require_sources(self, box: Box) -> None:  # noqa: B027
        """Raise if a part of `box` is stored in another file, and that file is missing or short."""

    def finish_checks(self) -> None:  # noqa: B027
        """Raise if anything that was read is damaged. Collective if it was opened with a context."""

    def encoding(self) -> list[str]:
        """Say how another writer has packed or filled the values, in a few words for each way."""
        return []

    @abstractmethod
    def info(self) -> TensorInfo: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RawReader(TensorReader):
    """A tensor that is plain bytes at an offset, as in .npy and safetensors files."""

    # Reading part of a page costs as much as reading all of it.
    needs_whole_blocks = True

    def __init__(self, path: str, extent: Extent | PackedExtent, info: TensorInfo, order: str = "C") -> None:
        """In order "F", the extent is that of the transpose."""
        self.path, self.shape, self.dtype, self.order, self._info = path, info.shape, info.dtype, order, info
        self._way = 1 if order == "C" else -1
        self._extent = extent
        self.block = tile_shape(self._extent.shape, _PAGE_BYTES // self.dtype.itemsize)[:: self._way]
        with translate_os_errors("read", path):
            if (size := os.path.getsize(path)) < extent.end:
                raise CorruptionError(
                    f"{path} is truncated: it has {size} bytes, but should have {extent.end}."
                )
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115

    def read(self, box: Box, scratch: Array) -> Array:
        out = array_in(scratch, shape_of(box[:: self._way]), self.dtype)
        with translate_os_errors("read", self.path):
            self._extent.read(self._file.fileno(), box[:: self._way], out, self.path)
        return out if self.order == "C" else out.T

    def info(self) -> TensorInfo:
        return self._info

    def close(self) -> None:
        self._file.close()
