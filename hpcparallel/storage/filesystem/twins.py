"""Edits a file atomically, with work that doesn't grow with its size."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator

from . import locks
from .atomic import AtomicFile, sync_folder


class TwinnedFile:
    """A file with a spare copy in a `scratch` folder, on the same file system. It has one writer at a time.

    An edit goes to the spare, which then takes the file's place. The same edit turns the old file into the
    next spare. Whenever that fails, or a kill interrupts it, the next edit starts from a new copy.
    """

    def __init__(self, path: str, scratch: str) -> None:
        self.path = path
        stem = os.path.join(scratch, os.path.basename(path))
        self._spare, self._next, self._last = (f"{stem}.{role}" for role in ("spare", "next", "last"))

    def rewrite(self, write: Callable[[str], None]) -> None:
        """Replace the file with the one that `write` makes at the path that it is given."""
        _remove(self._spare)
        with contextlib.ExitStack() as stack:
            stack.callback((draft := AtomicFile(self.path)).discard)
            write(draft.path)
            draft.commit()

    def edit(self, change: Callable[[str], None]) -> None:
        """Replace the file with one that `change` has edited. That may be called on two copies."""
        _remove(self._next, self._last)
        if self._has_spare():
            os.replace(self._spare, self._next)
        else:
            _remove(self._spare)
            shutil.copyfile(self.path, self._next)
            with contextlib.suppress(PermissionError):  # some file systems have no modes
                shutil.copymode(self.path, self._next)
        with durably(self._next):
            change(self._next)
        with contextlib.suppress(OSError):  # some have no hard links
            os.link(self.path, self._last, follow_symlinks=False)
        os.replace(self._next, self.path)
        sync_folder(os.path.dirname(self.path))
        with contextlib.suppress(OSError):
            self._recycle(change)
        _remove(self._last)

    def _has_spare(self) -> bool:
        """Return whether the spare still equals the file, which a user may have edited or restored."""
        try:
            spare, own = os.stat(self._spare), os.stat(self.path)
        except FileNotFoundError:
            return False
        is_alike = (spare.st_size, spare.st_mtime_ns, spare.st_mode) == (
            own.st_size,
            own.st_mtime_ns,
            own.st_mode,
        )
        return is_alike and spare.st_nlink == 1

    def _recycle(self, change: Callable[[str], None]) -> None:
        # Leave the old file as it is for a backup that links to it, or for a reader that has it locked.
        if os.path.islink(self._last) or os.stat(self._last).st_nlink > 1:
            return
        with durably(self._last) as fd:
            if locks.try_lock(fd) is False:
                return
            change(self._last)
        own = os.stat(self.path)
        os.utime(self._last, ns=(own.st_atime_ns, own.st_mtime_ns))
        os.replace(self._last, self._spare)


@contextlib.contextmanager
def durably(path: str) -> Iterator[int]:
    """Yield a descriptor of a file, and put the block's changes to that file on the disk."""
    fd = locks.open_to_lock(path)
    try:
        yield fd
        os.fsync(fd)
    finally:
        locks.close(fd)


def _remove(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
