"""`save`: writes a whole file, at once or in the background."""

import os
import threading
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from ..comm import Group, guard_collective, propagate_errors
from ..errors import ArgumentError
from ..layout.planner.costs import check_max_buffer
from ..tensor.sharded import ShardedTensor, resolved
from .filesystem.paths import PathLike, as_path, translate_os_errors
from .formats import format_to_write
from .formats.writer import Batch, BatchWriter, CompressedChunk, FileContents, TensorEntry
from .writing import as_mapping, as_sharded, group_to_write, move_to_batches, named_tensors, write_tensor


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
    """Write tensors to one file.

    Collective. The file is replaced atomically, and is durable when the call returns.

    Parameters
    ----------
    path : str or os.PathLike
        A path that ends in .zarr gets a Zarr store, and one in .npy takes one tensor. .safetensors is
        refused. Other files are HDF5.
    tensors : dict or ShardedTensor
        ShardedTensors, and arrays that are equal on all ranks, by name. A .npy file needs no name.
    attrs : dict, optional
        The file's attributes. Those of rank 0 are stored.
    dataset_attrs : dict of dict, optional
        The attributes of each tensor, by its name. Those of rank 0 are stored.
    compression, compression_opts : optional
        As in h5py: "gzip", "lzf" or a filter of hdf5plugin, and its options. Zarr takes "zstd", "blosc",
        "gzip" or a codec, and a level.
    wait : bool
        If false, each rank copies its shards, and a thread writes them while you go on.
    group : Group, optional
        The ranks that take part. The default is the tensors' group.
    max_buffer : int, optional
        How many bytes a rank may hold beside its shards. The default is 32 MiB.

    Returns
    -------
    PendingSave or None
        With `wait=False`, a handle. The file appears when you call its `.wait()`.

    Examples
    --------
    >>> t = hp.distribute(np.arange(4), hp.Layout(world.mesh("x"), "x"))
    >>> hp.save("state.h5", {"u": t}, attrs={"step": 7})
    >>> print(hp.info("state.h5", "u").file_attrs["step"])
    7
    """
    group = group_to_write(group, tensors)
    with propagate_errors(group.context, "save") as agreement:
        path = as_path(path)
        file_format = format_to_write(path)
        named = named_tensors(file_format, tensors)
        sharded = {name: as_sharded(name, named[name], group, agreement) for name in sorted(named)}
        attrs, dataset_attrs = as_mapping(attrs, "attrs"), as_mapping(dataset_attrs, "dataset_attrs")
        if unknown := [name for name in dataset_attrs if name not in named]:
            raise ArgumentError(f"dataset_attrs names {unknown}, but the tensors are {list(named)}.")
        entries = [
            TensorEntry(name, t.shape, t.dtype, t.layout.resolved() if t is named[name] else None, own)
            for name, t in sharded.items()
            for own in [as_mapping(dataset_attrs.get(name), f"dataset_attrs[{name!r}]")]
        ]
        writer = file_format.writer(
            group.context, path, FileContents(entries, attrs, compression, compression_opts)
        )
        max_buffer = check_max_buffer(max_buffer, max((entry.dtype.itemsize for entry in entries), default=1))
        agreement.update(path=os.path.normpath(path), compression=writer.settings)
        agreement.update(wait=bool(wait), max_buffer=max_buffer)
    try:
        with guard_collective(group.context, "save"):
            # A background save has few batches to keep in order, and must return soon.
            writer.start(reserve=wait)
            pairs = list(zip(entries, sharded.values(), strict=True))
            if not wait:
                return PendingSave(writer, pairs, max_buffer)
            for entry, tensor in pairs:
                write_tensor(writer, entry, tensor, (0,) * tensor.ndim, max_buffer)
            writer.commit()
    except BaseException:
        writer.discard()
        raise
    writer.discard()
    return None


class PendingSave:
    """A save that goes on in the background. It has copied the data, so the tensors may change."""

    def __init__(
        self, writer: BatchWriter, tensors: list[tuple[TensorEntry, ShardedTensor]], max_buffer: int
    ) -> None:
        rounds = [
            (entry.name, batch)
            for entry, tensor in tensors
            for batch in move_to_batches(
                writer, entry, resolved(tensor), (0,) * tensor.ndim, max_buffer // 2, max_buffer, reuse=False
            )
        ]
        self._writer, self._storing = writer, _SaveThread(writer, rounds)
        self._error: BaseException | None = None
        self._storing.start()
        self._abandon = weakref.finalize(self, _abandon, writer, self._storing)

    def wait(self) -> None:
        """Wait for the writing, and put the file in place.

        Collective. A failure on any rank is raised on all. Safe to repeat.
        """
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
            writer.end_round(*storing.chunks.pop(0))
        writer.commit()


class _SaveThread(threading.Thread):
    def __init__(self, writer: BatchWriter, rounds: list[tuple[str, Batch | None]]) -> None:
        super().__init__(name="hpcparallel save")
        self._writer, self._rounds = writer, rounds[::-1]
        self.chunks: list[tuple[str, list[CompressedChunk]]] = []
        self.error: Exception | None = None

    def run(self) -> None:
        writer = self._writer
        try:
            with translate_os_errors("write", writer.path):
                while self._rounds:
                    name, batch = self._rounds.pop()
                    chunks = writer.store(name, batch)
                    if writer.compresses(name):
                        self.chunks.append((name, chunks))
                writer.flush()
        except Exception as error:
            self.error = error
            self._rounds.clear()


def _abandon(writer: BatchWriter, storing: _SaveThread) -> None:
    if not writer.is_ours:
        return
    if storing is not threading.current_thread():
        storing.join()
    writer.discard()
    if writer.context.rank == 0:
        warnings.warn(f"{writer.path} was not written, as nothing called .wait() on its save.", stacklevel=1)
