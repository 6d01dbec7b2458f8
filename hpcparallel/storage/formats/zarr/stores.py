"""Recognizes a Zarr store, and opens it for reading."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

from ....errors import CorruptionError, UnsupportedError, import_extra
from ...filesystem.folders import finish_replacing
from ...filesystem.paths import suffix_of, translate_library_errors, translate_os_errors
from ...messages import changed

_DOCUMENTS = ("zarr.json", ".zgroup", ".zarray")


def import_zarr(purpose: str) -> Any:
    zarr = import_extra("zarr", "zarr", purpose)
    import_extra("zarr.abc.store", "zarr", purpose)  # Version 2 of the library lacks it.
    return zarr


def is_named_zarr(path: str) -> bool:
    return suffix_of(path.rstrip(os.sep)) == ".zarr"


def is_store(path: str) -> bool:
    return os.path.isdir(path) and any(os.path.isfile(os.path.join(path, name)) for name in _DOCUMENTS)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide zarr-python's warnings about stray files, and about what its specification lacks as yet."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"zarr\.")
        yield


class OpenStore:
    """A store that is open for reading. `root` is its group, or its only array."""

    def __init__(self, path: str, verify: bool) -> None:
        self.path, zarr = path, import_zarr(f"Reading the Zarr store {path}")
        from .local import CheckedStore

        with translate_os_errors("finish the interrupted save of", path):
            finish_replacing(path)
        with translate_library_errors(path, path), quietly():
            self.version = self._written_at()
            if self.version is None:
                raise CorruptionError(f"{path} is not a Zarr store: it has none of {', '.join(_DOCUMENTS)}.")
            self.store = (CheckedStore if verify else zarr.storage.LocalStore)(path, read_only=True)
            # Consolidated metadata is out of date once a tool that ignores it has written to the store.
            self.root = zarr.open(self.store, mode="r", use_consolidated=False)

    def _written_at(self) -> int | None:
        for name in _DOCUMENTS:
            with contextlib.suppress(FileNotFoundError):
                return os.stat(os.path.join(self.path, name)).st_mtime_ns
        return None

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Explain any failure in the block. Chunks are found by path, so a new store's would mix in."""
        try:
            with translate_library_errors(self.path, what):
                yield
        finally:
            if self._written_at() != self.version:
                raise changed(self.path)


def refuse_pickles(array: Any, what: str) -> None:
    """Raise if decoding a chunk of an array would run code from it."""
    for codec in (*array.filters, *array.compressors):
        if "pickle" in type(codec).__name__.lower():
            raise UnsupportedError(f"Can't read {what}: its chunks are pickles, which could run any code.")
