"""`create`: a file that is written piece by piece."""

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from .. import dtypes
from ..comm import Group, as_group, guard_collective, propagate_errors
from ..errors import SECONDS_TO_SHARE_A_FAILURE, ArgumentError, IndexingError, UnsupportedError
from ..layout import Shape
from ..layout.planner.costs import check_max_buffer
from ..layout.shapes import ShapeLike, as_shape, whole_number
from .filesystem.paths import PathLike, as_path
from .formats import format_to_write
from .formats.writer import BatchWriter, FileContents, TensorEntry
from .writing import as_mapping, as_sharded, named_tensors, write_tensor


class TensorFile:
    """A file of one tensor that is written in pieces. It appears at the end of its `with` block.

    Attributes
    ----------
    shape : tuple of int
        The shape of the whole tensor.
    dtype : numpy.dtype
        The type of its elements.
    """

    def __init__(self, writer: BatchWriter, entry: TensorEntry, group: Group) -> None:
        self.shape, self.dtype = entry.shape, entry.dtype
        self._writer, self._entry, self._group = writer, entry, group
        self._discard = weakref.finalize(self, writer.discard)
        self._is_in_place = False

    def write(self, tensor: Any, at: ShapeLike = 0, *, max_buffer: int | None = None) -> None:
        """Write a piece of the tensor.

        Collective. Later writes replace earlier ones.

        Parameters
        ----------
        tensor : ShardedTensor or array
            The piece, in the file's dtype. An array must be equal on all ranks.
        at : int or tuple of int
            The index of the piece's first element. Dimensions that are left off start at 0.
        max_buffer : int, optional
            How many bytes a rank may hold beside its shards. The default is 32 MiB.
        """
        with propagate_errors(self._writer.context, "write") as agreement:
            if not self._discard.alive:
                raise ArgumentError(f"{self._writer.path} is closed.")
            tensor = as_sharded(self._entry.name, tensor, self._group, agreement)
            offset = self._offset(tensor.shape, at)
            if tensor.dtype != self.dtype:
                raise UnsupportedError(
                    f"The file holds {self.dtype}, not {tensor.dtype}. Convert with astype."
                )
            max_buffer = check_max_buffer(max_buffer, self.dtype.itemsize)
            agreement.update(path=os.path.normpath(self._writer.path), at=offset, max_buffer=max_buffer)
        try:
            with guard_collective(self._writer.context, "write"):
                write_tensor(self._writer, self._entry, tensor, offset, max_buffer)
        except BaseException:
            self._discard()  # A write that stopped halfway must never be committed.
            raise

    def _offset(self, shape: Shape, at: Any) -> Shape:
        starts = at if np.iterable(at) else [at] if self.shape or at != 0 else []
        offset = tuple(whole_number(start, "Each entry of at=", least=None) for start in starts)
        offset += (0,) * (len(self.shape) - len(offset))
        ends = zip(offset, shape, self.shape, strict=False)
        if len(offset) == len(shape) == len(self.shape) and all(0 <= a <= end - n for a, n, end in ends):
            return offset
        raise IndexingError(f"Shape {shape} at {offset} doesn't lie within the file's {self.shape}.")

    def close(self) -> None:
        """Put the file in place.

        Collective. Safe to repeat.
        """
        if self._discard.alive:
            try:
                self._writer.commit()
                self._is_in_place = True
            finally:
                self._discard()
        elif not self._is_in_place:
            raise ArgumentError(f"{self._writer.path} was not written, because of an earlier error.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self.close()
            elif isinstance(error, Exception):
                self._tell_the_others(error)
        finally:
            self._discard()

    def _tell_the_others(self, error: Exception) -> None:
        """Raise the error on the other ranks too. They would otherwise wait in their next write or close."""
        try:
            with propagate_errors(self._writer.context, "write", SECONDS_TO_SHARE_A_FAILURE):
                raise error
        except Exception as shared:
            vars(error).update(vars(shared))  # This rank keeps its own error, marked as shared.


def create(
    path: PathLike,
    name: str,
    shape: ShapeLike,
    dtype: DTypeLike,
    *,
    attrs: Mapping[str, Any] | None = None,
    group: Group | None = None,
) -> TensorFile:
    """Start a file of one tensor, which may be larger than all memory.

    Collective. Use it in a `with` block, and `write` the pieces. What is never written is zero. After an
    error, the old file stays.

    Parameters
    ----------
    path : str or os.PathLike
        An HDF5 or .npy file, or a Zarr store.
    name : str
        The tensor's name in the file.
    shape : int or tuple of int
        The shape of the whole tensor.
    dtype : dtype
        The type of its elements.
    attrs : dict, optional
        The tensor's attributes.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.

    Returns
    -------
    TensorFile

    Examples
    --------
    >>> with hp.create("long.h5", "u", 5, "int64") as file:
    ...     file.write(np.array([7, 8]), at=2)
    >>> hp.load("long.h5").gather()
    array([0, 0, 7, 8, 0])
    """
    return create_several(path, [(name, shape, dtype, attrs)], as_group(group))[0]


def create_several(
    path: PathLike, tensors: Sequence[tuple[str, ShapeLike, DTypeLike, Any]], group: Group
) -> list[TensorFile]:
    """Like `create`, for several tensors in one file. Collective.

    Each tensor is a name, a shape, a dtype and attributes. Closing the first result closes the file.
    """
    with propagate_errors(group.context, "create") as agreement:
        path, entries = as_path(path), []
        file_format = format_to_write(path)
        for name, shape, dtype, attrs in tensors:
            (name,) = named_tensors(file_format, {name: None})
            entries.append(
                TensorEntry(name, as_shape(shape), dtypes.movable(dtype), None, as_mapping(attrs, "attrs"))
            )
        agreement.update(path=os.path.normpath(path))
        agreement.update(tensors=tuple((entry.name, entry.shape, entry.dtype) for entry in entries))
        writer = file_format.writer(group.context, path, FileContents(entries, {}))
        files = [TensorFile(writer, entry, group) for entry in entries]
    try:
        writer.start(reserve=False)
    except BaseException:
        writer.discard()
        raise
    return files
