"""A whole tensor as the chunks that ranks saved of it, and the reader that assembles a box from them."""

import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from ....dtypes import Array, DType
from ....errors import CorruptionError, LayoutError, UnsupportedError
from ....layout import Shape
from ....layout.boxes import contains, intersection, part_of, shape_of, show_box, slices_within, tile
from ....layout.placement import Box, Boxes
from ....layout.runs import interval
from ...batching.tiles import whole_box
from ...filesystem.extents import array_in
from ...filesystem.paths import FileVersion, translate_os_errors, version_of
from ...messages import changed, listing
from ..reader import TensorInfo, TensorReader
from .archives import read_state_dict
from .tensors import SavedTensor


class SavedChunk(NamedTuple):
    """A box of a tensor in the file `path`. A range gives the offsets of an archive that holds it."""

    box: Box
    path: str
    stored: SavedTensor | range


class ChunkedTensor:
    """A tensor whose chunks cover it exactly once. The constructor raises if they don't."""

    __slots__ = ("chunks", "dtype", "name", "placement", "shape")

    def __init__(self, name: str, shape: Shape, dtype: DType, chunks: Sequence[SavedChunk]) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self.chunks = sorted((c for c in chunks if 0 not in shape_of(c.box)), key=lambda chunk: chunk.box)
        self.placement = _placement(shape, tuple(chunk.box for chunk in self.chunks))
        if self.placement is None and (self.chunks or 0 not in shape):
            raise self._fault()

    def touching(self, box: Box) -> Iterator[tuple[SavedChunk, Box]]:
        """Yield each chunk that has a part of `box`, and that part."""
        region = tuple(itertools.starmap(interval, box))
        for (cell,) in self.placement.cells_touching(region) if self.placement else ():
            if (part := intersection(self.chunks[cell].box, box)) is not None:
                yield self.chunks[cell], part

    def _fault(self) -> CorruptionError:
        held = sum(math.prod(shape_of(chunk.box)) for chunk in self.chunks)
        problem = "leave a gap in" if held < math.prod(self.shape) else "overlap in, or reach outside,"
        lines = listing([f"{show_box(chunk.box)} in {chunk.path}" for chunk in self.chunks])
        return CorruptionError(
            f"The chunks of {self.name!r} {problem} its shape {self.shape}:{lines}\n"
            "Check that the folder has all the files of one save, and none of another."
        )


def unchunked(name: str, path: str, saved: SavedTensor) -> ChunkedTensor:
    return ChunkedTensor(name, saved.shape, saved.dtype, [SavedChunk(whole_box(saved.shape), path, saved)])


def box_at(offsets: Shape, sizes: Shape) -> Box:
    if len(offsets) != len(sizes):
        raise ValueError(f"a chunk of shape {sizes} has the offsets {offsets}")
    return tuple((start, start + size) for start, size in zip(offsets, sizes, strict=True))


@functools.lru_cache(maxsize=64)  # A model's layers repeat, and with them their chunks.
def _placement(shape: Shape, boxes: tuple[Box, ...]) -> Boxes | None:
    """Return a placement with a cell for each box, in order, if the boxes cover the shape exactly once."""
    whole = whole_box(shape)
    if not boxes or not all(len(box) == len(shape) and contains(whole, box) for box in boxes):
        return None
    try:
        placement = tile(shape, dict(enumerate(boxes)))
    except LayoutError:
        return None
    # PyTorch saves one copy of a replicated chunk, so a second is from another save.
    return placement if placement.cell_count == len(boxes) else None


class TorchCheckpoint(NamedTuple):
    """What a checkpoint's headers say. `versions` has each of its files, as it was before it was read."""

    tensors: Mapping[str, ChunkedTensor]
    attrs: Mapping[str, Any]
    versions: Mapping[str, FileVersion]
    digest: str
    caution: str = ""


class ChunkedReader(TensorReader):
    """It keeps no file open between reads, as a tensor may lie in thousands."""

    def __init__(self, checkpoint: TorchCheckpoint, name: str) -> None:
        self._checkpoint, self._tensor = checkpoint, checkpoint.tensors[name]
        self.shape, self.dtype, self.identity = self._tensor.shape, self._tensor.dtype, checkpoint.digest
        self.block = (1,) * len(self.shape)
        self._located: dict[Box, SavedTensor] = {}

    def read(self, box: Box, scratch: Array) -> Array:
        out = array_in(scratch, shape_of(box), self.dtype)
        for chunk, part in self._tensor.touching(box):
            own = tuple((index.start, index.stop) for index in slices_within(chunk.box, part))
            with translate_os_errors("read", chunk.path), open(chunk.path, "rb") as file:
                self._locate(chunk, file).read(file.fileno(), own, part_of(out, box, part), chunk.path)
        return out

    def require_sources(self, box: Box) -> None:
        for chunk, _ in self._tensor.touching(box):
            with translate_os_errors("read", chunk.path), open(chunk.path, "rb") as file:
                self._locate(chunk, file)

    def _locate(self, chunk: SavedChunk, file: BinaryIO) -> SavedTensor:
        if FileVersion.of(os.fstat(file.fileno())) != self._checkpoint.versions[chunk.path]:
            raise changed(chunk.path)
        if isinstance(chunk.stored, SavedTensor):
            return chunk.stored
        if chunk.box not in self._located:
            self._located[chunk.box] = self._read_header(chunk, chunk.stored, file)
        return self._located[chunk.box]

    def _read_header(self, chunk: SavedChunk, span: range, file: BinaryIO) -> SavedTensor:
        name = self._tensor.name
        what = f"the chunk {show_box(chunk.box)} of {name!r} in {chunk.path}"
        try:
            found = read_state_dict(file, span, what, name).tensors.get(name)
        except UnsupportedError as error:  # .metadata has promised a plain tensor.
            raise CorruptionError(str(error)) from None
        if found is None or (found.shape, found.dtype) != (shape_of(chunk.box), self.dtype):
            has = "no tensor" if found is None else f"{found.shape} {found.dtype}"
            raise CorruptionError(
                f"By .metadata, {what} is {shape_of(chunk.box)} {self.dtype}, but the file has {has}.\n"
                "Check that the files are all of one save."
            )
        return found

    def is_current(self) -> bool:
        """Return whether the tensor's files are as they were when their headers were read."""
        paths = {chunk.path for chunk in self._tensor.chunks}
        return all(version_of(path) == self._checkpoint.versions[path] for path in paths)

    def info(self) -> TensorInfo:
        shapes = [shape_of(chunk.box) for chunk in self._tensor.chunks]
        largest = max(shapes, key=math.prod) if shapes[1:] else None
        attrs = dict(self._checkpoint.attrs)
        return TensorInfo(self._tensor.name, self.shape, self.dtype, largest, file_attrs=attrs)

    def close(self) -> None:
        self._located.clear()
