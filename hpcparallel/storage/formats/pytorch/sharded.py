"""Reads the safetensors files that HuggingFaceStorageWriter saves for each rank, with `save_distributed`."""

import contextlib
import itertools
import os
from collections import defaultdict
from typing import Any

import xxhash

from ....errors import CorruptionError, UnsupportedError
from ....layout.shapes import c_strides
from ...filesystem.extents import is_packed
from ...filesystem.paths import translate_library_errors, version_of
from ...filesystem.strided import StridedExtent
from ...messages import listing
from ..safetensors import RANK_FILE, read_header
from .chunks import ChunkedTensor, SavedChunk, TorchCheckpoint, box_at
from .tensors import SavedTensor, counts_of, shape_from

_MOST_LOOKED_FOR = 1 << 20


def rank_files(folder: str) -> list[str]:
    """Return the paths of the folder's files that are named as those of ranks."""
    with contextlib.suppress(OSError):
        return sorted(os.path.join(folder, name) for name in os.listdir(folder) if RANK_FILE.fullmatch(name))
    return []


def read_sharded(folder: str) -> TorchCheckpoint:
    paths = rank_files(folder)
    versions = {path: version_of(path) for path in paths}
    caution = _caution(folder, paths)
    chunks: dict[str, list[tuple[SavedChunk, SavedTensor]]] = defaultdict(list)
    attrs: dict[str, Any] = {}
    digest = xxhash.xxh3_64()
    for path in paths:
        header = read_header(path)
        attrs = {**header.metadata, **attrs}
        digest.update(header.digest.encode())
        for name, (shape, dtype, offset) in header.slots.items():
            if is_packed(dtype):
                raise UnsupportedError(f"{path} has a chunk of {name!r} in {dtype}.\nSave it as torch.uint8.")
            if name not in header.chunk_offsets:
                raise CorruptionError(f"{path} doesn't say where its chunk of {name!r} lies in the tensor.")
            with translate_library_errors(path, path):
                box = box_at(counts_of(header.chunk_offsets[name]), shape)
            saved = SavedTensor(shape, dtype, StridedExtent(offset, c_strides(shape, dtype.itemsize)))
            chunks[name].append((SavedChunk(box, path, saved), saved))
    with translate_library_errors(folder, folder):
        tensors = {name: _joined(name, own) for name, own in chunks.items()}
    return TorchCheckpoint(tensors, attrs, versions, digest.hexdigest(), caution)


def _joined(name: str, found: list[tuple[SavedChunk, SavedTensor]]) -> ChunkedTensor:
    kinds = {f"{len(saved.shape)} dimensions of {saved.dtype}": chunk.path for chunk, saved in found}
    if len(kinds) > 1:
        lines = listing([f"{kind} in {path}" for kind, path in kinds.items()])
        raise CorruptionError(f"The chunks of {name!r} disagree:{lines}\nCheck that they are of one save.")
    chunks = [chunk for chunk, _ in found]
    # The whole shape is not stored. Empty chunks count too, as they lie at the tensor's end.
    shape = [max(stop for _, stop in ends) for ends in zip(*(chunk.box for chunk in chunks), strict=True)]
    return ChunkedTensor(name, shape_from(shape), found[0][1].dtype, chunks)


def _caution(folder: str, paths: list[str]) -> str:
    """Return what the user must check, since nothing records which files were written."""
    names = (RANK_FILE.fullmatch(os.path.basename(path)) for path in paths)
    numbers = {tuple(map(int, name.groups())) for name in names if name}
    if len(counts := {count for _, _, count in numbers}) != 1:
        raise CorruptionError(f"{folder} has the files of {len(counts)} saves.\nMove the others away.")
    (count,), ranks = counts, max(rank for rank, _, _ in numbers)
    expected = ((rank, part, count) for rank in range(1, ranks + 1) for part in range(1, count + 1))
    absent = [
        "shard-{:05}-model-{:05}-of-{:05}.safetensors".format(*file)
        for file in itertools.islice(expected, _MOST_LOOKED_FOR)
        if file not in numbers
    ]
    caution = (
        f"{folder} is read as the shards of ranks 1 to {ranks}. Its files record neither the last rank "
        "nor the whole shapes, so check that no more ranks saved it."
    )
    if absent:
        caution += f" These files are missing, unless their ranks had nothing to put there:{listing(absent)}"
    return caution
