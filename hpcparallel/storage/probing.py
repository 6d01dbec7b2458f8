"""Tests a user's file system from all ranks, in the ways that checkpoints use it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..comm import Group, broadcast_json, propagate_errors
from ..errors import Error, StorageError
from ..layout import Layout
from ..layout.mesh import line_of
from ..tensor import ShardedTensor, fromfunction
from .creating import create
from .filesystem import locks, mounts
from .filesystem.paths import translate_os_errors
from .loading import load
from .saving import save

# Each rank has a few checksum blocks, and no border between two falls on that of a page.
_ROWS_A_RANK, _COLUMNS = 701, 1021
_IN_MEMORY = ("tmpfs", "ramfs")


class ProbeResult(NamedTuple):
    """One trial's result. A `failure` makes checkpoints unsafe. A `warning` needs the user's care."""

    trial: str
    failure: str = ""
    warning: str = ""


def probe(folder: str, group: Group) -> Iterator[ProbeResult]:
    """Run the trials in a new folder inside `folder`, and then remove it. Collective."""
    context, own = group.context, None
    try:
        with propagate_errors(context, "doctor"), translate_os_errors("write in", folder):
            if group.rank == 0:
                own = tempfile.mkdtemp(prefix=".hpcparallel-doctor-", dir=os.path.abspath(folder))
        trials = _Trials(broadcast_json(context, own), group)
        for name, trial in trials.in_order():
            try:
                yield ProbeResult(name, warning=trial() or "")
            except Error as error:
                yield ProbeResult(name, failure=str(error).partition("\n")[0])
                return
    finally:
        if own:
            shutil.rmtree(own, ignore_errors=True)


class _Trials:
    def __init__(self, folder: str, group: Group) -> None:
        self._folder, self._group, self._context = folder, group, group.context
        self._shape, self._path = (_ROWS_A_RANK * group.size, _COLUMNS), os.path.join(folder, "trial.h5")
        # Ranks that are half the job apart are on different nodes, if any are.
        ranks, half = range(group.size), group.size // 2
        self._writers = Layout(line_of(ranks), "x")
        self._readers = Layout(line_of([*ranks[half:], *ranks[:half]]), "x")

    def in_order(self) -> list[tuple[str, Callable[[], str | None]]]:
        return [
            ("seen by all ranks", self._see),
            ("written together, read by others", lambda: self._save(1)),
            ("replaced by a rename", lambda: self._save(2)),
            ("compressed", lambda: self._save(3, compression="lzf")),
            ("written over by other ranks", self._write_over),
            ("locks", self._lock),
        ]

    def _see(self) -> str | None:
        with propagate_errors(self._context, "doctor"):
            if not os.path.isdir(self._folder):
                raise StorageError("A folder that rank 0 has just made is not there.")
        kind = broadcast_json(self._context, self._group.rank == 0 and mounts.mount_of(self._folder)[0])
        return f"is a {kind}, so its files end with the node's memory" if kind in _IN_MEMORY else None

    def _values(self, layout: Layout, version: int) -> ShardedTensor:
        def value(row: Any, column: Any) -> Any:
            return ((row * _COLUMNS + column) * 5 + version).astype(np.uint32)

        return fromfunction(value, self._shape, layout, np.uint32, group=self._group)

    def _save(self, version: int, compression: str | None = None) -> None:
        save(self._path, {"u": self._values(self._writers, version)}, compression=compression)
        self._expect(version)

    def _write_over(self) -> None:
        with create(self._path, "u", self._shape, np.uint32, group=self._group) as file:
            file.write(self._values(self._writers, 0))
            for half in (np.s_[:, : _COLUMNS // 2], np.s_[:, _COLUMNS // 2 :]):
                file.write(self._values(self._readers, 4)[half], at=(0, half[1].start or 0))
        self._expect(4)

    def _expect(self, version: int) -> None:
        for layout in (self._readers, self._writers):
            found, expected = load(self._path, "u", layout, group=self._group), self._values(layout, version)
            with propagate_errors(self._context, "doctor"):
                if not np.array_equal(found.local, expected.local):
                    raise StorageError("Other values were read than were just saved.")

    def _lock(self) -> str | None:
        path, is_ours = os.path.join(self._folder, "lock"), None
        with contextlib.ExitStack() as stack:
            with propagate_errors(self._context, "doctor"), translate_os_errors("lock", path):
                if self._group.rank == 0:
                    stack.callback(locks.close, fd := locks.open_to_lock(path, os.O_CREAT))
                    is_ours = locks.try_lock(fd)
            return locks.lock_warning(path, is_ours, self._context)
