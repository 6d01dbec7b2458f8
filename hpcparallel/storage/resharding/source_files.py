"""Lists the tensors in a checkpoint's files, and reads boxes of their shards."""

import array
import bisect
import contextlib
import glob
import os
import re
from typing import Any

import xxhash

from ...dtypes import Array, DType
from ...errors import ArgumentError, CorruptionError, StorageError, also_a
from ...layout import Shape
from ...layout.boxes import shape_of
from ...layout.placement import Box
from ..filesystem.extents import array_in, extent_at
from ..filesystem.json_io import read_json
from ..filesystem.paths import suffix_of, translate_os_errors
from ..formats import format_of, open_tensor
from ..formats.reader import TensorReader
from ..messages import changed, listing
from .path_patterns import INDEX_SUFFIX, SHARD_SUFFIX, PathPattern

_NO_OFFSET = -1  # The shard must be read through its format's reader.
_MOST_OPEN_TENSORS = 32  # HDF5 holds about half a MiB for each open file


class ShardTable:
    """One tensor's shards, by ascending position. They are kept in columns, as a model may have millions."""

    __slots__ = ("attrs", "dtype", "files", "offsets", "positions", "shapes")

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.positions, self.files, self.offsets = array.array("i"), array.array("i"), array.array("q")
        self.shapes: list[Shape] = []
        self.attrs: dict[str, Any] = {}

    def add(self, position: int, file: int, offset: int, shape: Shape) -> None:
        self.positions.append(position)
        self.files.append(file)
        self.offsets.append(offset)
        self.shapes.append(self.shapes[-1] if self.shapes and self.shapes[-1] == shape else shape)

    def find(self, position: int) -> int | None:
        at = bisect.bisect_left(self.positions, position)
        return at if at < len(self.positions) and self.positions[at] == position else None


class SourceFiles:
    """A checkpoint's files. The constructor reads every header, and no data. Close it after reading."""

    def __init__(self, places: PathPattern) -> None:
        self.places = places
        self.paths: list[str] = []
        self.indexes: list[str] = []
        self.tensors: dict[str, ShardTable] = {}
        self.metadata: dict[str, Any] = {}
        self.index_metadata: dict[str, Any] = {}
        self.varying_metadata: set[str] = set()
        self._versions: list[tuple[int, int]] = []
        self._digest = xxhash.xxh3_64()
        self._fds: dict[int, int] = {}
        self._opened: dict[int, TensorReader] = {}
        self._opened_name = ""
        self._require_all()
        for position, place in enumerate(places.paths):
            for path, names in self._files_at(place).items():
                self._scan(position, path, names)
        if not self.tensors:
            raise ArgumentError(f"{places.pattern} holds no tensors.")

    @property
    def digest(self) -> str:
        """A hash that is equal on ranks that see the same files."""
        return self._digest.hexdigest()

    def _require_all(self) -> None:
        places = self.places
        missing = [path for path in places.paths if not os.path.exists(path)]
        if missing and len(places.paths) > 1:
            raise also_a(
                StorageError,
                FileNotFoundError,
                f"{len(missing)} of the {len(places.paths)} shards are missing:{listing(missing)}\n"
                f"Check the pattern and {places.option}, and that every rank can see the folder.",
            )
        for path in places.past_the_mesh():
            raise ArgumentError(
                f"{places.option} has {places.mesh.axes}, but there is also {path}.\n"
                "Describe the whole checkpoint or, if that belongs to another one, move it away."
            )

    def _files_at(self, place: str) -> dict[str, set[str] | None]:
        """Return the files of one position, each with the tensors that an index expects in it."""
        if is_folder := os.path.isdir(place):
            place = _checkpoint_in(place)
        if suffix_of(place) != ".json":
            return {place: None}
        index, files = read_json(place), dict[str, Any]()
        weights = index.get("weight_map")
        if not isinstance(weights, dict) or not all(isinstance(file, str) for file in weights.values()):
            raise ArgumentError(f"{place} is not an index: it needs a weight_map from tensors to files.")
        for name, file in weights.items():
            if os.path.isabs(file) or os.pardir in file.split(os.sep) or "\0" in file:
                raise ArgumentError(f"{place} puts {name!r} in {file!r}, which is outside its folder.")
            files.setdefault(os.path.join(os.path.dirname(place), file), set()).add(name)
        if is_folder and (rival := place.removesuffix(".index.json")) not in files and os.path.exists(rival):
            raise ArgumentError(f"{rival} and {place} are two checkpoints. Name the one that you mean.")
        if isinstance(index.get("metadata"), dict):
            self.index_metadata = index["metadata"] | self.index_metadata
        self.indexes.append(place)
        return dict(sorted(files.items()))

    def _scan(self, position: int, path: str, expected: set[str] | None) -> None:
        self._versions.append(_version(path))
        self.paths.append(path)
        if suffix_of(path) in (".ckpt", ".bin", ".pt", ".pth"):
            raise ArgumentError(f"reshard reads safetensors and HDF5. Convert {path} to safetensors first.")
        index = format_of(path).read_index(path)
        self._digest.update(index.digest.encode())
        self._keep(index.attrs)
        for name, shape, dtype, attrs, offset in index.tensors:
            shards = self.tensors.get(name) or self.tensors.setdefault(name, ShardTable(dtype))
            if shards.find(position) is not None:
                raise CorruptionError(f"{name!r} is in both {self.path_of(name, position)} and {path}.")
            if dtype != shards.dtype:
                raise CorruptionError(
                    f"The shards of {name!r} disagree in dtype: it is {shards.dtype} in "
                    f"{self.paths[shards.files[0]]}, but {dtype} in {path}."
                )
            shards.add(position, len(self.paths) - 1, _NO_OFFSET if offset is None else offset, shape)
            shards.attrs = {**attrs, **shards.attrs}
            if expected:
                expected.discard(name)
        if expected:
            raise CorruptionError(
                f"{path} lacks tensors that its index puts there:{listing(sorted(expected))}"
            )

    def _keep(self, metadata: Any) -> None:
        for key, value in metadata.items():
            if repr(self.metadata.setdefault(key, value)) != repr(value):
                self.varying_metadata.add(key)

    def path_of(self, name: str, position: int) -> str:
        at = self.tensors[name].find(position)
        return self.places.paths[position] if at is None else self.paths[self.tensors[name].files[at]]

    def read(self, name: str, position: int, box: Box, scratch: Array) -> None:
        """Read a box of one shard into the start of the byte array `scratch`."""
        shards = self.tensors[name]
        at = bisect.bisect_left(shards.positions, position)
        file, out = shards.files[at], array_in(scratch, shape_of(box), shards.dtype)
        if shards.offsets[at] == _NO_OFFSET:
            self._open(file, name).read_checked(box, scratch)
            return
        with translate_os_errors("read", path := self.paths[file]):
            if file not in self._fds:
                self._fds[file] = os.open(path, os.O_RDONLY)
            extent_at(shards.offsets[at], shards.shapes[at], shards.dtype).read(
                self._fds[file], box, out, path
            )

    def _open(self, file: int, name: str) -> TensorReader:
        if name != self._opened_name:
            self._close_tensors()
            self._opened_name = name
        if file not in self._opened:
            if len(self._opened) == _MOST_OPEN_TENSORS:  # Reads go in a cycle, so close the newest.
                self._opened.popitem()[1].close()
            self._opened[file] = open_tensor(self.paths[file], name)
        return self._opened[file]

    def require_unchanged(self) -> None:
        for path, version in zip(self.paths, self._versions, strict=True):
            if _version(path) != version:
                raise changed(path)

    def _close_tensors(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()

    def close(self) -> None:
        self._close_tensors()
        while self._fds:
            with contextlib.suppress(OSError):
                os.close(self._fds.popitem()[1])


def _checkpoint_in(folder: str) -> str:
    """Return the folder's index, or else its only file of tensors."""

    def named(pattern: str) -> list[str]:
        return sorted(glob.glob(os.path.join(glob.escape(folder), pattern)))

    found = named("*" + INDEX_SUFFIX) or named("*" + SHARD_SUFFIX) or named("*.h5") or named("*.ckpt")
    if not found:
        raise also_a(
            StorageError,
            FileNotFoundError,
            f"{folder} has no safetensors file or index.\n"
            "Name the shards by a pattern or, for rank_N folders, give MindSpore's strategy file.",
        )
    if len(found) > 1:
        raise ArgumentError(
            f"{folder} has {len(found)} files that could be meant, and no one index:{listing(found)}\n"
            "Name one, or give a pattern such as tp{tp}.safetensors and its mesh."
        )
    if re.search(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", found[0]):
        raise StorageError(
            f"{found[0]} is one part of a checkpoint, whose other parts and index are missing."
        )
    return found[0]


def _version(path: str) -> tuple[int, int]:
    with translate_os_errors("read", path):
        status = os.stat(path)
    return status.st_size, status.st_mtime_ns
