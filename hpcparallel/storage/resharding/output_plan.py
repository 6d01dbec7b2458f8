"""Decides which files to write, and what each will hold. Nothing here writes."""

import filecmp
import glob
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...errors import ArgumentError
from ...layout import Shape
from ..filesystem.extents import bits_in
from ..filesystem.json_io import read_bytes
from ..filesystem.paths import suffix_of
from .model_config import CONFIG
from .path_patterns import INDEX_SUFFIX, SHARD_SUFFIX, PathPattern, names_a_file
from .source_files import SourceFiles
from .tensor_plan import TensorPlan, local_shape

_OTHER_FORMATS = (".npy", ".npz", ".ckpt", ".bin", ".pt", ".pth", ".json", ".gguf", ".safetensor")
_PART = re.compile(r"(-\d+-of-\d+)?\.safetensors")


class OutputFile(NamedTuple):
    """A file of shards, all for one position."""

    path: str
    position: int
    tensors: Sequence[TensorPlan]

    @property
    def nbytes(self) -> int:
        """The size of the data, without the header."""
        return sum(bits_in(shape_at(t, self.position), t.dtype) // 8 for t in self.tensors)


class OutputPlan:
    """The `files` of tensors, the small `documents` by path, and the `obsolete` files to remove.

    `copies` has the source of each file that is copied as it is.
    """

    def __init__(
        self, places: PathPattern, tensors: Sequence[TensorPlan], sources: SourceFiles, max_file_size: int
    ) -> None:
        self.files: list[OutputFile] = []
        self.documents: dict[str, bytes] = {}
        self.copies: dict[str, str] = {}
        self.obsolete: list[str] = []
        self._sources = sources
        held: list[list[TensorPlan]] = [[] for _ in places.paths]
        for tensor in tensors:
            for placement in tensor.targets:
                for position in placement.mesh.ranks:
                    held[position].append(tensor)
        for position, (path, own) in enumerate(zip(places.paths, held, strict=True)):
            if names_a_file(path):
                self.files.append(OutputFile(path, position, own))
            else:
                self._add_folder(path, position, own, max_file_size)
        self.root = os.path.dirname(self.files[0].path) if places.root is None else places.root

    def _add_folder(self, path: str, position: int, tensors: list[TensorPlan], max_file_size: int) -> None:
        if path.endswith(INDEX_SUFFIX):
            folder, index = os.path.dirname(path), path
        elif os.path.isfile(path) or (suffix_of(path) in _OTHER_FORMATS and not os.path.isdir(path)):
            raise ArgumentError(f"A target is a .safetensors file, an .h5 file or a folder, not {path}.")
        else:
            folder, index = path, os.path.join(path, "model" + INDEX_SUFFIX)
        stem = os.path.basename(index).removesuffix(INDEX_SUFFIX)
        parts: list[list[TensorPlan]] = [[]]
        room = max_file_size
        for tensor in tensors:
            nbytes = OutputFile(path, position, [tensor]).nbytes
            if nbytes > room and parts[-1]:
                parts.append([])
                room = max_file_size
            parts[-1].append(tensor)
            room -= nbytes
        numbers = [f"-{at + 1:05}-of-{len(parts):05}" for at in range(len(parts))] if parts[1:] else [""]
        files = [
            OutputFile(os.path.join(folder, stem + number + SHARD_SUFFIX), position, part)
            for number, part in zip(numbers, parts, strict=True)
        ]
        weights = {t.target_name: os.path.basename(file.path) for file in files for t in file.tensors}
        metadata = self._sources.index_metadata | {"total_size": sum(file.nbytes for file in files)}
        self.documents[index] = json.dumps({"metadata": metadata, "weight_map": weights}, indent=2).encode()
        self.files += files
        # transformers would prefer an old model.safetensors to the new index.
        for old in sorted(glob.glob(os.path.join(glob.escape(folder), glob.escape(stem) + "*"))):
            is_part = _PART.fullmatch(os.path.basename(old).removeprefix(stem))
            if is_part and old not in (file.path for file in files):
                self.obsolete.append(old)

    def add_config(self, source: str) -> bool:
        """Add a copy of config.json. Return False if a different one is there, which is left as it is."""
        path, data = os.path.join(self.root, CONFIG), read_bytes(source)
        if os.path.lexists(path):
            return os.path.isfile(path) and read_bytes(path) == data
        self.documents = {path: data} | self.documents
        return True

    def add_companions(self, sources: Mapping[str, str], present: Mapping[str, str]) -> str | None:
        """Add copies of files that belong together, given by name, or return why none is added.

        `present` are the files of that kind beside the targets. Unless each is the same, none is added.
        """
        if others := sorted(present.keys() - sources.keys()):
            return f"{present[others[0]]} is of another model"
        copies = {os.path.join(self.root, name): source for name, source in sources.items()}
        for path, source in copies.items():
            if not os.access(source, os.R_OK):
                return f"{source} can't be read"
            if os.path.lexists(path) and not _is_same(path, source):
                return f"{path} is not the same as {source}"
        self.copies |= {path: source for path, source in copies.items() if not os.path.lexists(path)}
        return None

    def require_apart_from(self, inputs: Iterable[str]) -> None:
        """Raise if a target is also an input or another target, even through a link or another spelling."""
        sources = {_identity(path): path for path in inputs}
        seen: dict[object, str] = {}
        for path in [*(file.path for file in self.files), *self.documents, *self.copies, *self.obsolete]:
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


def shape_at(tensor: TensorPlan, position: int) -> Shape:
    return next(
        local_shape(own, position) for own in tensor.targets if own.mesh.position(position) is not None
    )


def _is_same(path: str, source: str) -> bool:
    try:
        return os.path.samefile(path, source) or filecmp.cmp(path, source, shallow=False)
    except OSError:
        return False


def _identity(path: str) -> object:
    real = os.path.realpath(path)  # This resolves ".." even in a folder that does not exist yet.
    try:
        status = os.stat(real)
    except OSError:
        return real
    return status.st_dev, status.st_ino
