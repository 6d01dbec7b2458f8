"""Writers whose header rank has xarray lay out the file, with placeholders for the tensors."""

import math
import operator
import os
import shutil
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import h5py

from ..comm import CommContext
from ..errors import ArgumentError
from ..layout import Shape
from ..storage.filesystem.extents import Extent
from ..storage.formats.hdf5.chunks import ChunkIndex, write_chunks
from ..storage.formats.hdf5.compression import filtered_chunks
from ..storage.formats.netcdf import import_netcdf4
from ..storage.formats.writer import Batch, CompressedChunk, FileContents, TensorEntry, TensorWriter
from ..storage.formats.zarr.writer import ZarrWriter, chunk_shape
from .encoding import Skeleton, translate_xarray_errors
from .files import import_xarray

if TYPE_CHECKING:
    from ..storage.formats.zarr.local import DurableStore

_COMPRESSIONS = ("compression", "zlib", "szip", "zstd", "bzip2", "blosc")
# The library would apply these as it writes the values, which it never sees.
_LEFT_TO_THE_LIBRARY = ("endian", "least_significant_digit", "significant_digits", "quantize_mode")
# netCDF gives each record its own chunk by default, however short.
_SMALLEST_INHERITED = 16 << 10
_CODECS = ("compressor", "compressors", "filters", "serializer")


def _chunks(encoding: dict[str, Any], key: str, entry: TensorEntry) -> Shape:
    """Return the chunks that the user asks for. Those of the file that a variable came from may not suit."""
    if (given := encoding.get(key)) is None:
        return chunk_shape(entry)
    chunks = (given,) * len(entry.shape) if isinstance(given, int) else tuple(given)
    if "original_shape" in encoding:
        is_tiny = math.prod(chunks) * entry.dtype.itemsize < _SMALLEST_INHERITED
        if is_tiny or tuple(encoding["original_shape"]) != entry.shape:
            return chunk_shape(entry)
    if len(chunks) != len(entry.shape) or min(chunks) < 1:
        raise ArgumentError(f"The {key} {given} of {entry.name!r} don't fit its shape {entry.shape}.")
    return tuple(map(min, chunks, entry.shape))


class NetcdfWriter(TensorWriter):
    """Writes netCDF-4. The tensors are always in chunks, which need no room until they are written."""

    def __init__(
        self, context: CommContext, path: str, skeleton: Skeleton, entries: Sequence[TensorEntry]
    ) -> None:
        super().__init__(context, path, FileContents(entries, {}))
        import_netcdf4(f"Writing {path} as netCDF")
        self._skeleton, self._entries = skeleton, {entry.name: entry for entry in entries}
        self._index: ChunkIndex | None = None
        for entry in entries:
            encoding = skeleton.dataset.variables[entry.name].encoding
            if not (kind := encoding.get("compression") or "zlib").startswith(_COMPRESSIONS[1:]):
                raise ArgumentError(f"netCDF has no compression {kind!r}. Use {{'zlib': True}}.")
            if entry.name not in skeleton.given or "fletcher32" not in encoding:
                encoding["fletcher32"] = True
            # h5py has zlib on every rank, and so has every reader.
            zlib = any([encoding.pop(key, None) for key in _COMPRESSIONS])  # noqa: C419
            encoding.update(
                chunksizes=_chunks(encoding, "chunksizes", entry),
                original_shape=entry.shape,
                contiguous=False,
            )
            encoding.update(zlib=zlib, complevel=min(encoding.get("complevel", 4), 9))
            for key in _LEFT_TO_THE_LIBRARY:
                encoding.pop(key, None)

    def _lay_out(self, fd: int) -> dict[str, Any]:
        # The library can't open the hidden file, which is locked. So the skeleton is copied there.
        with tempfile.TemporaryDirectory(prefix="hpcparallel-") as folder:
            draft, dataset = os.path.join(folder, "skeleton.nc"), self._skeleton.dataset
            unlimited = dataset.encoding.get("unlimited_dims") or ()
            unlimited = {unlimited} if isinstance(unlimited, str) else set(unlimited)
            create = import_xarray("save_dataset").backends.NetCDF4DataStore.open
            with translate_xarray_errors(self.path), create(draft, "w") as store:
                self._skeleton.write(store, unlimited_dims=unlimited & set(dataset.dims))
            with open(draft, "rb") as source, open(fd, "wb", closefd=False) as target:
                shutil.copyfileobj(source, target)
        self._index, stored = ChunkIndex(fd, "r+"), {}
        self._closing.callback(self._index.close)
        for name, entry in self._entries.items():
            dataset = self._index.adopt(name)
            dataset.resize(entry.shape)  # An unlimited dimension has no length until it is written.
            settings = dataset.id.get_create_plist()
            stored[name] = (
                dataset.chunks,
                [settings.get_filter(at)[:3] for at in range(settings.get_nfilters())],
            )
        return stored

    def attach(self, created: Any, page_bytes: int) -> None:
        super().attach(created, page_bytes)
        self._stored = created[1]

    def _extent(self, name: str) -> Extent:
        raise AssertionError("a tensor in chunks has no extent")

    def block_of(self, entry: TensorEntry) -> Shape:
        return tuple(self._stored[entry.name][0])

    def compresses(self, name: str) -> bool:
        return True

    def store(self, name: str, batch: Batch | None) -> list[CompressedChunk]:
        if batch is None:
            return []
        entry, settings = self._entries[name], h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        for code, flags, values in self._stored[name][1]:
            settings.set_filter(code, flags, tuple(values))
        return list(filtered_chunks(entry, self.block_of(entry), *batch, dcpl=settings))

    def end_round(self, name: str, chunks: list[CompressedChunk]) -> None:
        write_chunks(self, self._index, self._entries[name], chunks)
        super().end_round(name, chunks)

    def write_header(self, fd: int) -> None:
        assert self._index
        self._index.complete()


class ZarrDatasetWriter(ZarrWriter):
    """Writes Zarr with xarray's conventions. The tensors get zstd and CRC-32C, unless they name codecs."""

    def __init__(
        self, context: CommContext, path: str, skeleton: Skeleton, entries: Sequence[TensorEntry]
    ) -> None:
        super().__init__(context, path, FileContents(entries, {}))
        self._skeleton, codecs = skeleton, self._zarr.codecs
        for name, variable in skeleton.dataset.variables.items():
            encoding = variable.encoding
            for key in _CODECS:
                # The codecs of a store of version 2 don't work in version 3.
                given = encoding.get(key)
                if any(
                    hasattr(codec, "codec_id")
                    for codec in (given if isinstance(given, tuple | list) else [given])
                ):
                    del encoding[key]
            if entry := self._entries.get(name):
                encoding["chunks"] = chunks = _chunks(encoding, "chunks", entry)
                shards = encoding.get("shards") or ()
                if len(shards) != len(chunks) or any(map(operator.mod, shards, chunks)):
                    encoding.pop("shards", None)
                encoding.setdefault("compressors", (codecs.ZstdCodec(), codecs.Crc32cCodec()))
            else:
                encoding.pop("shards", None)

    def _lay_out(self, store: "DurableStore") -> None:
        with translate_xarray_errors(self.path):
            opened = import_xarray("save_dataset").backends.ZarrStore.open_group(
                store, mode="a", zarr_format=3
            )
            self._skeleton.write(opened)
            # Without this, xarray warns whenever it opens the store.
            self._zarr.consolidate_metadata(store)
