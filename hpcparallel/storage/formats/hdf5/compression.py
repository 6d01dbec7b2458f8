"""Compresses a batch into HDF5 chunks, in memory, so that all ranks can do it at once."""

import secrets
from collections.abc import Iterator
from typing import Any

import h5py

from ....dtypes import Array
from ....errors import ArgumentError
from ....layout import Shape
from ....layout.boxes import shape_of
from ....layout.placement import Box
from ...batching.tiles import each_block
from ...checksums import block_shape
from ..writer import CompressedChunk, TensorEntry
from . import schema


class Compression:
    """h5py's `compression` and `compression_opts`. HDF5 itself compresses, so any filter works."""

    def __init__(self, compression: Any, options: Any) -> None:
        is_built_in = isinstance(compression, str) or compression in range(10)
        self.settings = {"compression": compression, "compression_opts": options, "shuffle": is_built_in}
        if isinstance(compression, h5py.filters.FilterRefBase):
            self.settings.update(compression)
        try:
            with _in_memory() as file:
                file.create_dataset("trial", (64, 64), "f4", **self.settings)
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"compression={compression!r} doesn't work: {error}.\n"
                'For HDF5, give "gzip", "lzf" or a filter of hdf5plugin. '
                "Zarr's codecs need the zarr extra, and a path that ends in .zarr."
            ) from error

    def applies_to(self, entry: TensorEntry) -> bool:
        return bool(entry.shape) and 0 not in entry.shape  # HDF5 can't cut these into chunks

    def chunks(self, entry: TensorEntry, box: Box, data: Array) -> Iterator[CompressedChunk]:
        return filtered_chunks(entry, block_shape(entry.shape, entry.dtype), box, data, **self.settings)


def filtered_chunks(
    entry: TensorEntry, block: Shape, box: Box, data: Array, **settings: Any
) -> Iterator[CompressedChunk]:
    """Yield a batch's chunks as a dataset that h5py creates with `settings` would store them."""
    file_type = schema.file_type(entry.dtype)
    with _in_memory() as file:
        batch = file.create_dataset(
            "batch", shape_of(box), h5py.Datatype(file_type), maxshape=entry.shape, chunks=block, **settings
        )
        batch.id.write(h5py.h5s.ALL, h5py.h5s.ALL, data, file_type)
        for coords, index in each_block(box, block, entry.shape):
            start = tuple(at * size for at, size in zip(coords, block, strict=True))
            yield CompressedChunk(start, *batch.id.read_direct_chunk(tuple(part.start for part in index)))


def compression_of(compression: Any, options: Any = None) -> Compression | None:
    if compression is not None and compression is not False:
        return Compression(compression, options)
    if options is not None:
        raise ArgumentError(f'compression_opts={options!r} needs a compression=, such as "gzip".')
    return None


def _in_memory() -> Any:
    return h5py.File(secrets.token_hex(), "w", driver="core", backing_store=False, rdcc_nbytes=0)
