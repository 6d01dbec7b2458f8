"""The ways to write a file: all at once, in the background, or piece by piece."""

import os
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from .. import dtypes
from ..comm import Group, as_group, guard_collective, propagate_errors
from ..comm.messaging.wire import as_plain_block
from ..device import blocks
from ..errors import SECONDS_TO_SHARE_A_FAILURE, ArgumentError, Error, IndexingError, UnsupportedError
from ..layout import Layout, Shape
from ..layout.mesh import line_of
from ..layout.planner.costs import check_max_buffer
from ..layout.shapes import ShapeLike, as_shape, whole_number
from ..tensor.sharded import ShardedTensor, resolved
from . import npy
from .batches import BATCH_BYTES
from .checksums import digest_of
from .hdf5_writing import Chunk, Entry, compression_of
from .paths import PathLike, as_path, explaining, suffix_of
from .writer import Batch, Writer


def save(
    path: PathLike,
    tensors: Mapping[str, Any] | Any,
    *,
    attrs: Mapping[str, Any] | None = None,
    dataset_attrs: Mapping[str, Mapping[str, Any]] | None = None,
    compression: Any = None,
    compression_opts: Any = None,
    wait: bool = True,
    group: Group | None = None,
    max_buffer: int | None = None,
) -> "PendingSave | None":
    """Write ShardedTensors, and arrays that are equal on all ranks, to one HDF5 file. Collective.

    The file is replaced atomically, and is durable when the call returns. `attrs` are the file's attributes,
    and `dataset_attrs[name]` a tensor's; rank 0's are stored. `compression` is as in h5py. A path that ends
    in .npy takes one tensor. `group` is by default that of the tensors.

    A rank holds `max_buffer` bytes beside its shards. With `wait=False` it holds a copy of them as well,
    which a thread writes while you go on: the file appears at `.wait()` on the result.
    """
    values = list(tensors.values()) if isinstance(tensors, Mapping) else [tensors]
    group = as_group(group or next((t.group for t in values if isinstance(t, ShardedTensor)), None))
    with propagate_errors(group.context, "save") as agreement:
        path = _writable(path)
        named = _named(path, tensors)
        sharded = {name: _as_sharded(name, named[name], group, agreement) for name in sorted(named)}
        attrs, dataset_attrs = _mapping(attrs, "attrs"), _mapping(dataset_attrs, "dataset_attrs")
        if unknown := [name for name in dataset_attrs if name not in named]:
            raise ArgumentError(f"dataset_attrs names {unknown}, but the tensors are {list(named)}.")
        entries = [
            Entry(name, t.shape, t.dtype, t.layout.resolved() if t is named[name] else None, own)
            for name, t in sharded.items()
            for own in [_mapping(dataset_attrs.get(name), f"dataset_attrs[{name!r}]")]
        ]
        packing = compression_of(compression, compression_opts)
        _check_npy(path, entries, bool(attrs or packing))
        max_buffer = check_max_buffer(max_buffer, max((entry.dtype.itemsize for entry in entries), default=1))
        agreement.update(path=os.path.normpath(path), compression=packing and str(packing.settings))
        agreement.update(wait=bool(wait), max_buffer=max_buffer)
        writer = Writer(group, path, entries, packing)
    try:
        with guard_collective(group.context, "save"):
            writer.start(attrs, reserves=wait)  # a snapshot has few batches, and no time to spare
            if not wait:
                return PendingSave(writer, sharded, max_buffer)
            for name, tensor in sharded.items():
                _write(writer, name, tensor, (0,) * tensor.ndim, max_buffer)
            writer.commit()
    except BaseException:
        writer.discard()
        raise
    writer.discard()
    return None


def _write(writer: Writer, name: str, tensor: ShardedTensor, at: Shape, max_buffer: int) -> None:
    # Compressing holds a batch about four times over.
    nbytes = min(BATCH_BYTES, max_buffer // (8 if writer.compresses(name) else 4))
    for_exchange = max(max_buffer // 2, tensor.dtype.itemsize)
    for batch in writer.in_file_order(name, resolved(tensor), at, nbytes, for_exchange, reuse=True):
        with writer.together():
            chunks = writer.store(name, batch)
        writer.place(name, chunks)


class PendingSave:
    """A save whose data has been copied, so that the tensors may change."""

    def __init__(self, writer: Writer, tensors: dict[str, ShardedTensor], max_buffer: int) -> None:
        rounds = [
            (name, batch)
            for name, tensor in tensors.items()
            for batch in writer.in_file_order(
                name, resolved(tensor), (0,) * tensor.ndim, max_buffer // 2, max_buffer, reuse=False
            )
        ]
        self._writer, self._storing = writer, _Storing(writer, rounds)
        self._error: BaseException | None = None
        self._storing.start()
        self._abandon = weakref.finalize(self, _abandon, writer, self._storing)

    def wait(self) -> None:
        """Put the file in place, or raise any rank's failure on all. Collective. Safe to repeat."""
        if self._abandon.detach():
            try:
                self._finish()
            except BaseException as error:
                self._error = error
            finally:
                self._writer.discard()
        if self._error:
            raise self._error

    def _finish(self) -> None:
        writer, storing = self._writer, self._storing
        storing.join()
        with propagate_errors(writer.context, "wait") as agreement:
            agreement.update(path=os.path.normpath(writer.path))
            if storing.error:
                raise storing.error
        while storing.chunks:
            writer.place(*storing.chunks.pop(0))
        writer.commit()


class _Storing(threading.Thread):
    def __init__(self, writer: Writer, rounds: list[tuple[str, Batch | None]]) -> None:
        super().__init__(name="hpcparallel save")
        self._writer, self._rounds = writer, rounds[::-1]
        self.chunks: list[tuple[str, list[Chunk]]] = []
        self.error: Exception | None = None

    def run(self) -> None:
        writer = self._writer
        try:
            with explaining("write", writer.path):
                while self._rounds:
                    name, batch = self._rounds.pop()
                    chunks = writer.store(name, batch)
                    if writer.compresses(name):
                        self.chunks.append((name, chunks))
                writer.file.flush()
        except Exception as error:
            self.error = error
            self._rounds.clear()


def _abandon(writer: Writer, storing: _Storing) -> None:
    if not writer.is_ours:
        return
    if storing is not threading.current_thread():
        storing.join()
    writer.discard()
    if writer.context.rank == 0:
        warnings.warn(f"{writer.path} was not written, as nothing called .wait() on its save.", stacklevel=1)


class TensorFile:
    """A file of one tensor that is written in pieces. It appears at the end of its `with` block."""

    def __init__(self, writer: Writer, entry: Entry, group: Group) -> None:
        self.shape, self.dtype = entry.shape, entry.dtype
        self._writer, self._name, self._group = writer, entry.name, group
        self._discard = weakref.finalize(self, writer.discard)
        self._is_in_place = False

    def write(self, tensor: Any, at: ShapeLike = 0, *, max_buffer: int | None = None) -> None:
        """Write a ShardedTensor, or an array equal on all ranks, with its first element at `at`. Collective.

        Dimensions that `at` leaves off start at 0. Later writes replace earlier ones.
        """
        with propagate_errors(self._writer.context, "write") as agreement:
            if not self._discard.alive:
                raise ArgumentError(f"{self._writer.path} is closed.")
            tensor = _as_sharded(self._name, tensor, self._group, agreement)
            offset = self._offset(tensor.shape, at)
            if tensor.dtype != self.dtype:
                raise UnsupportedError(
                    f"The file holds {self.dtype}, not {tensor.dtype}. Convert with astype."
                )
            max_buffer = check_max_buffer(max_buffer, self.dtype.itemsize)
            agreement.update(path=os.path.normpath(self._writer.path), at=offset, max_buffer=max_buffer)
        try:
            with guard_collective(self._writer.context, "write"):
                _write(self._writer, self._name, tensor, offset, max_buffer)
        except BaseException:
            self._discard()  # half a write must never be committed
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
        """Put the file in place. Collective. Safe to repeat."""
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
        """If this rank alone failed, they are about to write or close, and would wait for it."""
        try:
            with propagate_errors(self._writer.context, "write", SECONDS_TO_SHARE_A_FAILURE):
                raise error
        except Exception as shared:
            vars(error).update(vars(shared))  # this rank keeps its own error, now marked as shared


def create(
    path: PathLike,
    name: str,
    shape: ShapeLike,
    dtype: DTypeLike,
    *,
    attrs: Mapping[str, Any] | None = None,
    group: Group | None = None,
) -> TensorFile:
    """Start an HDF5 or .npy file whose one tensor may be larger than all memory. Collective.

    Use it in a `with` block, and `write` the pieces. What is never written is zero. After an error the old
    file stays. `attrs` are the tensor's attributes.
    """
    return create_several(path, [(name, shape, dtype, attrs)], as_group(group))[0]


def create_several(
    path: PathLike, tensors: Sequence[tuple[str, ShapeLike, DTypeLike, Any]], group: Group
) -> list[TensorFile]:
    """`create` for each name, shape, dtype and attributes, in one file. Close only the first. Collective."""
    with propagate_errors(group.context, "create") as agreement:
        path, entries = _writable(path), []
        for name, shape, dtype, attrs in tensors:
            (name,) = _named(path, {name: None})
            entries.append(
                Entry(name, as_shape(shape), dtypes.movable(dtype), None, _mapping(attrs, "attrs"))
            )
        _check_npy(path, entries, False)
        agreement.update(path=os.path.normpath(path))
        agreement.update(tensors=tuple((entry.name, entry.shape, entry.dtype) for entry in entries))
        writer = Writer(group, path, entries, None)
        files = [TensorFile(writer, entry, group) for entry in entries]
    try:
        writer.start({}, reserves=False)
    except BaseException:
        writer.discard()
        raise
    return files


def _writable(path: PathLike) -> str:
    if suffix_of(text := as_path(path)) == ".safetensors":
        raise UnsupportedError(f"save and create write HDF5 and .npy, not {text}. Use hp.reshard to convert.")
    return text


def _named(path: str, tensors: Any) -> Mapping[str, Any]:
    if suffix_of(path) == ".npy":
        return (
            {str(name): t for name, t in tensors.items()} if isinstance(tensors, Mapping) else {"": tensors}
        )
    if not isinstance(tensors, Mapping):
        raise UnsupportedError(f'Name the tensors to save, as in {{"u": t}}, not a {type(tensors).__name__}.')
    for name in tensors:
        if not isinstance(name, str) or not name.strip("/.") or "\0" in name:
            raise ArgumentError(f'{name!r} can\'t name a dataset. Use a string such as "u" or "fields/u".')
    return tensors


def _as_sharded(name: str, value: Any, group: Group, agreement: dict[str, Any]) -> ShardedTensor:
    """Also notes in `agreement` what the ranks must agree on."""
    if isinstance(value, ShardedTensor):
        if value.group is not group:
            raise ArgumentError(f"{name!r} belongs to another group than the one that writes the file.")
        agreement[repr(name)] = f"{value.shape} {value.dtype} in {value.layout}"
        return value
    try:
        array = blocks.on_host(as_plain_block(value))
    except (Error, ValueError) as error:
        raise UnsupportedError(f"Can't save {name!r}: {error}") from error
    agreement[repr(name)] = f"an array of {array.shape} {array.dtype} whose values hash to {digest_of(array)}"
    return ShardedTensor(array, array.shape, Layout(line_of(range(group.size))), group)


def _mapping(given: Any, what: str) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise UnsupportedError(f"{what} must be a dict, not a {type(given).__name__}.")
    return given or {}


def _check_npy(path: str, entries: list[Entry], has_options: bool) -> None:
    if suffix_of(path) != ".npy":
        return
    if len(entries) != 1 or has_options or entries[0].attrs:
        raise ArgumentError(
            f"{path} can hold one tensor, with no attributes or compression. Use an HDF5 file."
        )
    npy.header(entries[0].shape, entries[0].dtype)
