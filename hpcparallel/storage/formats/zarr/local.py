"""zarr-python's store in a folder, with the durability and the check that it lacks. This needs the extra."""

import contextlib
import operator
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from zarr.storage import LocalStore

from ....errors import CorruptionError
from ...filesystem.atomic import sync_folder
from ...filesystem.extents import write_run
from .notes import FILE_NAME, read_notes

_CHUNK_KEY = re.compile(r"(.*/|)c((?:/\d+)*)")


class CheckedStore(LocalStore):
    """Raises for a file that hpcparallel wrote and that is gone. Zarr would give fill values, or no array."""

    async def get(self, key: str, *arguments: Any, **options: Any) -> Any:
        found = await super().get(key, *arguments, **options)
        if found is None and self._was_written(key):
            raise CorruptionError(
                f"The Zarr store {self.root} is damaged: its file {key} is missing.\n"
                "If another tool has edited it on purpose, load it with verify=False."
            )
        return found

    def _was_written(self, key: str) -> bool:
        if key.endswith("zarr.json"):
            return os.path.exists(self.root / key.removesuffix("zarr.json") / FILE_NAME)
        if not (parts := _CHUNK_KEY.fullmatch(key)) or not (
            notes := read_notes(os.path.join(self.root, parts[1]))
        ):
            return False
        coords = map(int, parts[2].split("/")[1:])
        return notes.written is not None and all(map(operator.lt, coords, notes.written))


class DurableStore(LocalStore):
    """Writes into a hidden folder, where a chunk needs no rename of its own. `flush` makes it all durable."""

    def __init__(self, root: Path | str, *, read_only: bool = False) -> None:
        super().__init__(root, read_only=read_only)
        self._unsynced: set[Path] = set()
        self._lock, self._has_failed = threading.Lock(), False

    @contextlib.contextmanager
    def stopping_on_failure(self) -> Iterator[None]:
        """Write nothing after a failure. Zarr's thread goes on with other chunks as they are removed."""
        try:
            yield
        except BaseException:
            with self._lock:
                self._has_failed = True
            raise

    async def set(self, key: str, value: Any) -> None:
        self.put(key, value.as_numpy_array())

    async def set_if_not_exists(self, key: str, value: Any) -> None:
        if not (self.root / key).exists():
            await self.set(key, value)

    def put(self, key: str, data: Any) -> None:
        with self._lock:
            if self._has_failed:
                return
            self._unsynced.add(path := self.root / key)
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "wb", buffering=0) as file:
                write_run(file.fileno(), 0, np.frombuffer(data, np.uint8))

    def flush(self) -> None:
        paths, self._unsynced = self._unsynced, set()
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                os.fsync(file.fileno())
        for folder in {each for path in paths for each in path.parents if each.is_relative_to(self.root)}:
            sync_folder(str(folder))
