"""Replaces a folder so that its path gives the old one or the new one, whenever the job is killed.

A rename can't replace a folder, so it takes two: the old one steps aside, and the new one takes its place.
The hidden paths of one replacement share a stem. The new folder is whole once the old one has stepped aside.
"""

import contextlib
import glob
import os
import secrets
import shutil
import stat

from . import locks
from .atomic import hidden_stem, sync_folder

_LOCK, _NEW, _OLD = ".lock", ".partial", ".old"

# Where the file system has no locks, this still keeps a process from removing its own hidden folders.
_open_stems: set[str] = set()
os.register_at_fork(after_in_child=_open_stems.clear)  # A forked child must not discard them.


class AtomicFolder:
    """A hidden folder beside `path`, which takes its place at `commit`. One process owns it."""

    def __init__(self, path: str) -> None:
        self.target = os.path.realpath(path)  # A symbolic link keeps pointing at the folder.
        finish_replacing(path)
        for stem in _stems(self.target):
            _clear_if_dead(stem)
        self._stem = hidden_stem(self.target) + secrets.token_hex(4)
        self._fd = locks.open_to_lock(self._stem + _LOCK, os.O_CREAT | os.O_EXCL)
        _open_stems.add(self._stem)
        self.path = self._stem + _NEW
        try:
            locks.try_lock(self._fd)
            # The hidden names have only the start of the folder's.
            os.write(self._fd, os.fsencode(os.path.basename(self.target)))
            os.fsync(self._fd)
            os.mkdir(self.path)
            with contextlib.suppress(FileNotFoundError, PermissionError):  # Some file systems have no modes.
                os.chmod(self.path, stat.S_IMODE(os.stat(self.target).st_mode) | stat.S_IRWXU)
        except BaseException:
            self.discard()
            raise

    def commit(self) -> None:
        """Put the folder in place. All that is in it must be durable."""
        sync_folder(parent := os.path.dirname(self.target))
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.target, self._stem + _OLD)
        try:
            os.rename(self.path, self.target)
        except FileNotFoundError:
            if not os.path.isdir(self.target):  # Otherwise a reader has finished the job.
                raise
        sync_folder(parent)
        self.discard()

    def discard(self) -> None:
        """Remove what is hidden. Safe to repeat, and to call after `commit`."""
        if self._stem in _open_stems:
            _open_stems.remove(self._stem)
            with contextlib.suppress(OSError):
                if _is_between_renames(self._stem, self.target):
                    os.rename(self._stem + _OLD, self.target)
                _remove(self._stem)
            with contextlib.suppress(OSError):
                locks.close(self._fd)


def is_being_replaced(path: str) -> bool:
    """Return whether `path` is missing only because its replacement stopped between the two renames."""
    target = os.path.realpath(path)
    return not os.path.lexists(target) and any(_is_between_renames(stem, target) for stem in _stems(target))


def finish_replacing(path: str) -> None:
    """If a replacement stopped between its two renames, make the second. Any number of processes may try."""
    if os.path.lexists(target := os.path.realpath(path)):
        return
    for stem in _stems(target):
        if _is_between_renames(stem, target):
            with contextlib.suppress(FileNotFoundError):
                os.rename(stem + _NEW, target)
                sync_folder(os.path.dirname(target))
                _clear_if_dead(stem)


def finish_all_replacing(parent: str) -> None:
    """Do as `finish_replacing` for every folder in `parent`."""
    for old in glob.glob(os.path.join(glob.escape(parent), ".*" + _OLD)):
        with contextlib.suppress(FileNotFoundError), open(old.removesuffix(_OLD) + _LOCK, "rb") as lock:
            finish_replacing(os.path.join(parent, os.path.basename(os.fsdecode(lock.read(255)))))


def _stems(target: str) -> set[str]:
    found = map(os.path.splitext, glob.glob(glob.escape(hidden_stem(target)) + "*"))
    return {stem for stem, suffix in found if suffix in (_LOCK, _NEW, _OLD)}


def _is_between_renames(stem: str, target: str) -> bool:
    return os.path.isdir(stem + _OLD) and os.path.isdir(stem + _NEW) and not os.path.lexists(target)


def _clear_if_dead(stem: str) -> None:
    if stem in _open_stems:
        return
    with contextlib.suppress(OSError):
        # A folder has no lock if a slow rank made it again, after its owner had given up.
        if not os.path.exists(stem + _LOCK) or locks.is_free(stem + _LOCK) is not False:
            _remove(stem)


def _remove(stem: str) -> None:
    # The old folder goes first. Beside it, what is left of the new one would pass for whole.
    for suffix in (_OLD, _NEW):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(stem + suffix)
    os.unlink(stem + _LOCK)
