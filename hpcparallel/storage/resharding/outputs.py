"""Which files are to be written, and what each will hold. Nothing here writes."""

import glob
import json
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...dtypes import DType
from ...errors import ArgumentError, UnsupportedError
from ...layout import Shape
from .. import safetensors
from ..paths import suffix_of
from .configs import CONFIG
from .documents import read_bytes
from .places import HDF5_SUFFIXES, INDEX_SUFFIX, Places
from .planning import Tensor, local_shape
from .sources import Sources

_OTHER_FORMATS = (".npy", ".npz", ".ckpt", ".bin", ".pt", ".pth", ".json", ".gguf", ".safetensor")
_PART = re.compile(r"(-\d+-of-\d+)?\.safetensors")


class Output(NamedTuple):
    """A file of shards, all for one position."""

    path: str
    position: int
    tensors: Sequence[Tensor]

    @property
    def is_hdf5(self) -> bool:
        return suffix_of(self.path) in HDF5_SUFFIXES

    def shards(self) -> list[tuple[str, Shape, DType]]:
        return [
            (
                t.name,
                shape_at(t, self.position),
                t.dtype if self.is_hdf5 else safetensors.storable(t.name, t.dtype),
            )
            for t in self.tensors
        ]

    @property
    def nbytes(self) -> int:
        """Of the data alone."""
        return sum(safetensors.bits_in(shape, dtype) // 8 for _, shape, dtype in self.shards())


class Outputs:
    """`files` hold tensors, `documents` are small files by path, and `obsolete` ones are to be removed."""

    def __init__(
        self, places: Places, tensors: Sequence[Tensor], sources: Sources, max_file_size: int
    ) -> None:
        self.files: list[Output] = []
        self.documents: dict[str, bytes] = {}
        self.obsolete: list[str] = []
        self._sources = sources
        held: list[list[Tensor]] = [[] for _ in places.paths]
        for tensor in tensors:
            for placement in tensor.targets:
                for position in placement.mesh.ranks:
                    held[position].append(tensor)
        for position, (path, own) in enumerate(zip(places.paths, held, strict=True)):
            if suffix_of(path) in (safetensors.SUFFIX, *HDF5_SUFFIXES):
                self.files.append(Output(path, position, own))
            else:
                self._add_folder(path, position, own, max_file_size)
        for file in self.files:
            self._check(file)
        self.root = os.path.dirname(self.files[0].path) if places.root is None else places.root

    def _add_folder(self, path: str, position: int, tensors: list[Tensor], max_file_size: int) -> None:
        if path.endswith(INDEX_SUFFIX):
            folder, index = os.path.dirname(path), path
        elif os.path.isfile(path) or (suffix_of(path) in _OTHER_FORMATS and not os.path.isdir(path)):
            raise ArgumentError(f"A target is a .safetensors file, an .h5 file or a folder, not {path}.")
        else:
            folder, index = path, os.path.join(path, "model" + INDEX_SUFFIX)
        stem = os.path.basename(index).removesuffix(INDEX_SUFFIX)
        parts: list[list[Tensor]] = [[]]
        room = max_file_size
        for tensor in tensors:
            nbytes = Output(path, position, [tensor]).nbytes
            if nbytes > room and parts[-1]:
                parts.append([])
                room = max_file_size
            parts[-1].append(tensor)
            room -= nbytes
        numbers = [f"-{at + 1:05}-of-{len(parts):05}" for at in range(len(parts))] if parts[1:] else [""]
        files = [
            Output(os.path.join(folder, stem + number + safetensors.SUFFIX), position, part)
            for number, part in zip(numbers, parts, strict=True)
        ]
        weights = {tensor.name: os.path.basename(file.path) for file in files for tensor in file.tensors}
        metadata = self._sources.index_metadata | {"total_size": sum(file.nbytes for file in files)}
        self.documents[index] = json.dumps({"metadata": metadata, "weight_map": weights}, indent=2).encode()
        self.files += files
        # transformers would prefer an old model.safetensors to the new index.
        for old in sorted(glob.glob(os.path.join(glob.escape(folder), glob.escape(stem) + "*"))):
            is_part = _PART.fullmatch(os.path.basename(old).removeprefix(stem))
            if is_part and old not in (file.path for file in files):
                self.obsolete.append(old)

    def _check(self, file: Output) -> None:
        if not file.is_hdf5:
            safetensors.lay_out(file.shards(), self.metadata_of(file))
        elif odd := [t.name for t in file.tensors if posixpath.normpath("/" + t.name)[1:] != (t.name or "/")]:
            raise UnsupportedError(f"HDF5 would change the name {odd[0]!r}. Write safetensors.")

    def metadata_of(self, file: Output) -> dict[str, str]:
        """For a safetensors file, which takes only text, and none for a tensor of its own."""
        everything = self._sources.metadata | {
            f"{tensor.name}:{key}": value
            for tensor in file.tensors
            for key, value in self._sources.tensors[tensor.name].attrs.items()
        }
        return {key: _as_text(value) for key, value in everything.items()}

    def add_config(self, source: str) -> bool:
        """Copy config.json, for whoever reads the targets. False if a different one is there, which stays."""
        path, data = os.path.join(self.root, CONFIG), read_bytes(source)
        if os.path.lexists(path):
            return os.path.isfile(path) and read_bytes(path) == data
        self.documents = {path: data} | self.documents
        return True

    def require_apart_from(self, inputs: Iterable[str]) -> None:
        """Links and other spellings of a path count as the file itself."""
        sources = {_identity(path): path for path in inputs}
        seen: dict[object, str] = {}
        for path in [*(file.path for file in self.files), *self.documents, *self.obsolete]:
            if source := sources.get(_identity(path)):
                raise ArgumentError(
                    f"The target {path} is also a source{'' if source == path else f', as {source}'}.\n"
                    "Sources are never changed: write to another name or folder."
                )
            if (real := os.path.realpath(path)) in seen:
                raise ArgumentError(
                    f"Two targets are the same file, {seen[real]} and {path}.\n"
                    "Put a separator between the pattern's axes, or remove the link."
                )
            seen[real] = path


def shape_at(tensor: Tensor, position: int) -> Shape:
    return next(
        local_shape(own, position) for own in tensor.targets if own.mesh.position(position) is not None
    )


def _identity(path: str) -> object:
    real = os.path.realpath(path)  # which also sees through a folder that is yet to be made, and ".."
    try:
        status = os.stat(real)
    except OSError:
        return real
    return status.st_dev, status.st_ino


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str) else json.dumps(np.asarray(value).tolist(), default=_last_resort)


def _last_resort(value: object) -> str:
    return _as_text(value) if isinstance(value, bytes) else str(value)
