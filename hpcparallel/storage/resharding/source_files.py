"""Lists the tensors in a checkpoint's files, and reads boxes of their shards."""

import array
import bisect
import contextlib
import os
from collections.abc import Callable
from typing import Any

import xxhash

from ...dtypes import Array, DType
from ...errors import ArgumentError, CorruptionError, StorageError, also_a
from ...layout import Shape
from ...layout.boxes import shape_of
from ...layout.placement import Box
from ..filesystem.extents import array_in, extent_at
from ..filesystem.paths import FileVersion, suffix_of, translate_os_errors, version_of
from ..formats import format_of, open_tensor
from ..formats.hugging_face import caution_about, has_converted_files, model_files, require_listed
from ..formats.pytorch import DistributedFormat, PyTorchFormat
from ..formats.reader import TensorReader
from ..messages import changed, listing
from .path_patterns import PathPattern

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
    """A checkpoint's files. The constructor reads every header, and no data. Close it after reading.

    `paths` has every file that holds tensors or describes their chunks, and `indexes` every index of files.
    With `select`, it has only the tensors under that key. Their names lose it, as do the metadata's.
    """

    def __init__(self, places: PathPattern, select: str | None = None) -> None:
        if not isinstance(select, str | None):
            raise ArgumentError(f'select is a key, such as "model", not {select!r}.')
        self.places, self._prefix = places, select.removesuffix(".") + "." if select else ""
        self._other_keys: set[str] = set()
        self.paths: list[str] = []
        self.indexes: list[str] = []
        self.tensors: dict[str, ShardTable] = {}
        self.metadata: dict[str, Any] = {}
        self.index_metadata: dict[str, Any] = {}
        self.varying_metadata: set[str] = set()
        self.cautions: list[str] = []
        self._files: list[str] = []
        self._versions: list[FileVersion] = []
        self._openers: dict[tuple[int, str], Callable[[], TensorReader]] = {}
        self._digest = xxhash.xxh3_64()
        self._fds: dict[int, int] = {}
        self._opened: dict[int, TensorReader] = {}
        self._opened_name = ""
        self._require_all()
        for position, place in enumerate(places.paths):
            for path, names in self._files_at(place).items():
                self._scan(position, path, names)
        if self._other_keys and not self.tensors:
            raise ArgumentError(
                f"No tensor of {places.pattern} has a name that starts with {self._prefix!r}. "
                f"They start with:{listing(sorted(self._other_keys))}"
            )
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

    def _files_at(self, place: str) -> dict[str, set[str]]:
        """Return the files of one position, each with the tensors that an index expects in it.

        A folder whose files describe their own chunks counts as one file.
        """
        file_format = format_of(place)
        gives_way = isinstance(file_format, DistributedFormat) and has_converted_files(place)
        if isinstance(file_format, PyTorchFormat) and not gives_way:
            return {place: set()}
        model = model_files(place)
        self.cautions += filter(None, [caution_about(place)])
        self.index_metadata = model.index_metadata | self.index_metadata
        self.indexes += filter(None, [model.index_path])
        return model.files

    def _scan(self, position: int, path: str, expected: set[str]) -> None:
        version, file_format = version_of(path), format_of(path)
        if suffix_of(path) == ".ckpt" and not isinstance(file_format, PyTorchFormat):
            raise ArgumentError(f"{path} is not a checkpoint of PyTorch's. Convert it to safetensors first.")
        index, file, absent = file_format.read_index(path), len(self._files), set(expected)
        if index.is_partial and len(self.places.paths) == 1:
            raise ArgumentError(index.caution)
        versions = index.versions or {path: version}
        self._files.append(path)
        self.paths += versions
        self._versions += versions.values()
        if index.caution and not index.is_partial:
            self.cautions.append(index.caution)
        self._digest.update(index.digest.encode())
        self._keep(index.attrs)
        for whole_name, shape, dtype, attrs, offset, opener in index.tensors:
            absent.discard(whole_name)
            if not whole_name.startswith(self._prefix):
                self._other_keys.add(".".join(whole_name.split(".")[: self._prefix.count(".")]))
                continue
            name = whole_name.removeprefix(self._prefix)
            shards = self.tensors.get(name) or self.tensors.setdefault(name, ShardTable(dtype))
            if shards.find(position) is not None:
                raise CorruptionError(f"{name!r} is in both {self.path_of(name, position)} and {path}.")
            if dtype != shards.dtype:
                raise CorruptionError(
                    f"The shards of {name!r} disagree in dtype: it is {shards.dtype} in "
                    f"{self._files[shards.files[0]]}, but {dtype} in {path}."
                )
            shards.add(position, file, _NO_OFFSET if offset is None else offset, shape)
            shards.attrs = {**attrs, **shards.attrs}
            if opener:
                self._openers[file, name] = opener
        require_listed(path, absent)

    def _keep(self, metadata: Any) -> None:
        # A selected value replaces one outside that has the same key.
        inner = {key: value for key, value in metadata.items() if key.startswith(self._prefix)}
        outer = {key: value for key, value in metadata.items() if key not in inner}
        for key, value in (outer | {key.removeprefix(self._prefix): inner[key] for key in inner}).items():
            if repr(self.metadata.setdefault(key, value)) != repr(value):
                self.varying_metadata.add(key)

    def path_of(self, name: str, position: int) -> str:
        at = self.tensors[name].find(position)
        return self.places.paths[position] if at is None else self._files[self.tensors[name].files[at]]

    def read(self, name: str, position: int, box: Box, scratch: Array) -> None:
        """Read a box of one shard into the start of the byte array `scratch`."""
        shards = self.tensors[name]
        at = bisect.bisect_left(shards.positions, position)
        file, out = shards.files[at], array_in(scratch, shape_of(box), shards.dtype)
        if shards.offsets[at] == _NO_OFFSET:
            self._open(file, name).read_checked(box, scratch)
            return
        with translate_os_errors("read", path := self._files[file]):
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
            opener = self._openers.get((file, name))
            self._opened[file] = opener() if opener else open_tensor(self._files[file], self._prefix + name)
        return self._opened[file]

    def require_unchanged(self) -> None:
        for path, version in zip(self.paths, self._versions, strict=True):
            if version_of(path) != version:
                raise changed(path)

    def _close_tensors(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()

    def close(self) -> None:
        self._close_tensors()
        while self._fds:
            with contextlib.suppress(OSError):
                os.close(self._fds.popitem()[1])
