"""A model's folder, as Hugging Face's libraries save it: one file of tensors, or several and their index."""

import functools
import glob
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ...comm import CommContext
from ...errors import ArgumentError, CorruptionError, StorageError, also_a
from ...tensor.lost_writes import warn_user
from ..filesystem.json_io import read_json
from ..filesystem.paths import FileVersion, leaves_its_folder, suffix_of, version_of
from ..messages import listing, unknown_name
from .base import FileFormat
from .pytorch.archives import SUFFIXES
from .pytorch.distributed import DATA_SUFFIX, METADATA
from .pytorch.sharded import rank_files
from .reader import TensorReader

_INDEX = ".index.json"
_USUAL_NAMES = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)]
# A folder may have its model in several formats. The first of these that matches is read.
_PREFERRED = (
    ["*.safetensors" + _INDEX],
    ["*.safetensors"],
    ["*.h5"],
    ["*.bin" + _INDEX],
    ["pytorch_model.bin"],
    [f"*{suffix}" for suffix in SUFFIXES],
)


class ModelFiles(NamedTuple):
    """A model's files, each with the tensors that its index, if it has one, puts there."""

    files: dict[str, set[str]]
    index_path: str | None
    index_metadata: dict[str, Any]


class HuggingFaceFormat(FileFormat):
    name = "Hugging Face folder"

    def __init__(self, format_of_file: Callable[[str], FileFormat]) -> None:
        self._format_of = format_of_file

    def recognizes(self, path: str) -> bool:
        if not os.path.isdir(path):
            return path.endswith((".safetensors" + _INDEX, ".bin" + _INDEX))
        return any(os.path.isfile(os.path.join(path, name)) for name in _USUAL_NAMES)

    def list_tensors(self, path: str) -> list[str]:
        names: set[str] = set()
        for file, expected in model_files(path).files.items():
            found = self._format_of(file).list_tensors(file)
            require_listed(file, expected.difference(found))
            names.update(expected or found)
        return sorted(names)

    def open(self, path: str, name: str, verify: bool, context: CommContext | None) -> TensorReader:
        model = model_files(path, may_reuse=True)
        if caution := caution_about(path):
            warn_user(caution)
        for file, names in model.files.items():
            if name in names or model.index_path is None:
                return self._format_of(file).open(file, name, verify, context)
        raise unknown_name(path, f"has no tensor {name!r}", sorted(set().union(*model.files.values())))


def model_files(place: str, may_reuse: bool = False) -> ModelFiles:
    """Return the files that a folder, an index or a file of tensors stands for. Don't change the result.

    With `may_reuse`, the last index is not read again unless its size or time has changed.
    """
    if is_folder := os.path.isdir(place):
        place = _checkpoint_in(place)
    if suffix_of(place) != ".json":
        return ModelFiles({place: set()}, None, {})
    if not may_reuse:
        _read_index.cache_clear()
    model = _read_index(place, version_of(place))
    if is_folder and (rival := place.removesuffix(_INDEX)) not in model.files and os.path.exists(rival):
        raise ArgumentError(f"{rival} and {place} are two checkpoints. Name the one that you mean.")
    return model


def has_converted_files(folder: str) -> bool:
    """Return whether a folder has safetensors or HDF5 files, which come before PyTorch's own."""
    return bool(_named(folder, "*.safetensors", "*.safetensors" + _INDEX, "*.h5"))


def caution_about(place: str) -> str:
    """Return a warning if a folder that is read as a model has a distributed checkpoint too."""
    if not (os.path.isfile(metadata := os.path.join(place, METADATA)) and _named(place, "*" + DATA_SUFFIX)):
        return ""
    return (
        f"{place} has two checkpoints, and {_checkpoint_in(place)} is read. For the other, name {metadata}."
    )


def require_listed(path: str, absent: set[str]) -> None:
    if absent:
        raise CorruptionError(f"{path} lacks tensors that its index puts there:{listing(sorted(absent))}")


@functools.lru_cache(maxsize=1)  # A model is loaded one tensor at a time, from the same index.
def _read_index(path: str, version: FileVersion) -> ModelFiles:
    index, files = read_json(path), dict[str, set[str]]()
    weights, metadata = index.get("weight_map"), index.get("metadata")
    if not isinstance(weights, dict) or not all(isinstance(file, str) for file in weights.values()):
        raise ArgumentError(f"{path} is not an index: it needs a weight_map from tensors to files.")
    for name, file in weights.items():
        if leaves_its_folder(file):
            raise ArgumentError(f"{path} puts {name!r} in {file!r}, which is outside its folder.")
        files.setdefault(os.path.join(os.path.dirname(path), file), set()).add(name)
    for file in files:
        if file.endswith(_INDEX) or os.path.isdir(file):
            raise ArgumentError(f"{path} puts tensors in {file}, which is not a file of tensors.")
    return ModelFiles(dict(sorted(files.items())), path, metadata if isinstance(metadata, dict) else {})


def _checkpoint_in(folder: str) -> str:
    """Return the folder's index, or else its only file of tensors."""
    found = next(filter(None, (_named(folder, *patterns) for patterns in _PREFERRED)), None)
    if not found:
        raise also_a(
            StorageError,
            FileNotFoundError,
            f"{folder} has no safetensors file or index, and no checkpoint of PyTorch's.\n"
            "Name the shards by a pattern or, for rank_N folders, give MindSpore's strategy file.",
        )
    if len(found) > 1:
        raise ArgumentError(
            f"{folder} has {len(found)} files that could be meant, and no one index:{listing(found)}\n"
            "Name one, or give a pattern such as tp{tp}.safetensors and its mesh."
        )
    if re.search(r"-\d+-of-(?!0*1\.)\d+\.(safetensors|bin)$", found[0]):
        raise StorageError(
            f"{found[0]} is one part of a checkpoint, whose other parts and index are missing."
        )
    # PyTorch writes the index once it has filled the files.
    if not found[0].endswith(_INDEX) and rank_files(shards := os.path.join(folder, "sharded")):
        raise CorruptionError(
            f"{folder} has no index, so PyTorch hasn't finished joining its shards.\nName {shards} instead."
        )
    return found[0]


def _named(folder: str, *patterns: str) -> list[str]:
    return sorted(path for each in patterns for path in glob.glob(os.path.join(glob.escape(folder), each)))
