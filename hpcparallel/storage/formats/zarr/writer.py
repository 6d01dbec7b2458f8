"""Writes a Zarr store of version 3. Each chunk is a file that one rank writes, with a CRC-32C."""

import itertools
import os
import posixpath
from typing import TYPE_CHECKING, Any

import numpy as np

from ....comm import CommContext, broadcast_json
from ....errors import ArgumentError, StorageError
from ....layout import Shape
from ....layout.boxes import shape_of
from ....layout.placement import Box
from ....tensor.lost_writes import warn_user
from ...batching.tiles import blocks_touching, tile_shape, whole_box
from ...filesystem.folders import AtomicFolder
from ...filesystem.paths import plain_name
from ..hdf5.compression import compression_of
from ..writer import Batch, BatchWriter, CompressedChunk, FileContents, TensorEntry
from . import notes
from .stores import import_zarr, is_store, quietly

if TYPE_CHECKING:
    from .local import DurableStore

# Larger chunks mean fewer files. A compressed batch of the default size holds one of these.
CHUNK_BYTES = 4 << 20


def chunk_shape(entry: TensorEntry) -> Shape:
    return tile_shape(entry.shape, CHUNK_BYTES // entry.dtype.itemsize)


class ZarrWriter(BatchWriter):
    _store: "DurableStore"

    def __init__(self, context: CommContext, path: str, contents: FileContents) -> None:
        super().__init__(context, path, contents)
        self._zarr = import_zarr(f"Writing {path} as Zarr")
        self._entries, self._attrs = {entry.name: entry for entry in contents.tensors}, contents.attrs
        if odd := [name for name in self._entries if "\\" in name]:
            raise ArgumentError(f"Zarr can't store {odd[0]!r}: it takes a backslash for a slash. Rename it.")
        self._compressors = _compressors(self._zarr.codecs, contents.compression, contents.compression_opts)
        self.settings = str(self._compressors)
        self._atomic: AtomicFolder | None = None
        self._arrays: dict[str, Any] = {}
        self._whole: set[str] = set()

    def start(self, reserve: bool) -> None:
        from .local import DurableStore

        with self.collectively():
            if self.context.rank == 0:
                _require_replaceable(self.path)
                self._atomic = AtomicFolder(self.path)
                self._closing.callback(self._atomic.discard)
                with quietly(), (first := DurableStore(self._atomic.path)).stopping_on_failure():
                    self._lay_out(first)
                first.flush()
        self._store = DurableStore(broadcast_json(self.context, self._atomic and self._atomic.path))
        with self.collectively(), quietly():
            for name in self._entries:
                found = self._zarr.open_array(self._store, path=plain_name(name), mode="r+", zarr_format=3)
                # With every chunk there, a missing one is known to be damage.
                self._arrays[name] = found.with_config({"write_empty_chunks": True})

    def _lay_out(self, store: "DurableStore") -> None:
        """On rank 0, create the groups and the arrays."""
        root = self._zarr.create_group(
            store, zarr_format=3, attributes=notes.to_attributes(self._attrs, "the store")
        )
        for name, entry in self._entries.items():
            attributes = notes.to_attributes(entry.attrs, repr(name), entry.dtype)
            try:
                root.create_array(
                    key := plain_name(name),
                    shape=entry.shape,
                    dtype=(dtype := notes.stored_dtype(entry.dtype)),
                    chunks=chunk_shape(entry),
                    compressors=[*self._compressors, self._zarr.codecs.Crc32cCodec()],
                    fill_value=np.zeros((), dtype)[()] if dtype.kind in "mM" else None,
                    attributes=attributes,
                    # xarray opens only arrays whose dimensions have names.
                    dimension_names=[f"{posixpath.basename(key)}_{dim}" for dim in range(len(entry.shape))],
                )
            except (TypeError, ValueError, NotADirectoryError, FileExistsError) as error:
                raise ArgumentError(
                    f"Zarr can't store {name!r}, of shape {entry.shape} and dtype {entry.dtype}: {error}"
                ) from error

    def block_of(self, entry: TensorEntry) -> Shape:
        array = self._arrays[entry.name]
        return tuple(array.shards or array.chunks)

    def compresses(self, name: str) -> bool:
        return len(self._arrays[name].compressors) > 1

    def expect(self, name: str, window: Box) -> None:
        if window == whole_box(self._entries[name].shape):
            self._whole.add(name)

    def store(self, name: str, batch: Batch | None) -> list[CompressedChunk]:
        if batch is not None:
            (box, data), array = batch, self._arrays[name]
            is_swapped = data.dtype.newbyteorder() == array.dtype
            with self._store.stopping_on_failure():
                array[tuple(itertools.starmap(slice, box))] = data if is_swapped else data.view(array.dtype)
        return []

    def flush(self) -> None:
        self._store.flush()

    def commit(self) -> None:
        with self.collectively():
            for name, entry in self._entries.items() if self._atomic else ():
                grid = shape_of(blocks_touching(whole_box(entry.shape), self.block_of(entry)))
                noted = notes.ArrayNotes(entry.dtype, entry.layout, grid if name in self._whole else None)
                self._store.put(f"{plain_name(name)}/{notes.FILE_NAME}", noted.to_bytes())
            self.flush()
        with self.collectively():
            if self._atomic:
                self._atomic.commit()


def _require_replaceable(path: str) -> None:
    if os.path.exists(path) and not is_store(path) and (not os.path.isdir(path) or os.listdir(path)):
        raise StorageError(f"{path} is there, and is not a Zarr store.\nRemove it, or choose another path.")


def _compressors(codecs: Any, compression: Any, level: Any) -> list[Any]:
    """Return Zarr's codecs for `compression` and `compression_opts`."""
    if hasattr(compression, "to_dict") and level is None:
        return [compression]
    if isinstance(compression, str) and compression in ("zstd", "blosc"):
        try:
            if compression == "zstd":
                return [codecs.ZstdCodec(level=level or 0)]
            return [codecs.BloscCodec(clevel=5 if level is None else level)]
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"compression_opts={level!r} is not a level of {compression}: {error}"
            ) from error
    if compression_of(compression, level) is None:
        return []
    if compression == "gzip" or compression is True:
        return [codecs.GzipCodec(level=4 if level is None else int(level))]
    if isinstance(compression, int) and compression in range(10):
        return [codecs.GzipCodec(level=compression)]
    warn_user(f"Zarr has no compression={compression!r}, so zstd is used.")
    return [codecs.ZstdCodec()]
