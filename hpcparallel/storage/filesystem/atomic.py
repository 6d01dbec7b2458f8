"""Replaces a file so that its path holds the old one or the new one, whenever the job is killed."""

import contextlib
import errno
import glob
import os
import secrets
import stat

import xxhash

from . import locks, mounts

_SUFFIX = ".partial"
# Other file systems may reserve blocks by writing them, which is slow.
_QUICK_TO_RESERVE = ("ext4", "xfs")
_SMALLEST_RESERVED = 8 << 20

# Where the file system has no locks, this still keeps a process from removing its own hidden files.
_open_files: set[str] = set()
os.register_at_fork(after_in_child=_open_files.clear)  # A forked child must not discard them.


class AtomicFile:
    """A hidden file beside `path`, which takes its place at `commit`. One process owns it.

    It stays locked while it is open. So a later writer can tell a killed job's file from one in progress.
    """

    def __init__(self, path: str) -> None:
        self.target = os.path.realpath(path)  # A symbolic link keeps pointing at the file.
        old = _status(self.target)
        if path.endswith(os.sep) or (old and stat.S_ISDIR(old.st_mode)):
            raise IsADirectoryError(errno.EISDIR, "")
        if old and not stat.S_ISREG(old.st_mode):
            raise OSError("it is not a regular file")
        stem = hidden_stem(self.target)
        _clear(glob.escape(stem) + "*" + _SUFFIX)
        self.path = stem + secrets.token_hex(4) + _SUFFIX
        self._mode = old and stat.S_IMODE(old.st_mode)
        private = 0o666 if self._mode is None else self._mode | 0o600
        self.fd = locks.open_to_lock(self.path, os.O_CREAT | os.O_EXCL, private)
        _open_files.add(self.path)
        locks.try_lock(self.fd)

    def reserve(self) -> None:
        """Allocate all of the file's blocks now. Otherwise the ranks' batches would alternate on the disk."""
        size = os.fstat(self.fd).st_size
        if size >= _SMALLEST_RESERVED and mounts.mount_of(self.path)[0] in _QUICK_TO_RESERVE:
            os.posix_fallocate(self.fd, 0, size)

    def commit(self) -> None:
        if self._mode is not None:
            with contextlib.suppress(PermissionError):  # some file systems have no modes
                os.fchmod(self.fd, self._mode)
        os.fsync(self.fd)
        os.replace(self.path, self.target)
        self.discard()
        sync_folder(os.path.dirname(self.target))

    def discard(self) -> None:
        """Remove the hidden file. Safe to repeat, and to call after `commit`."""
        if self.path in _open_files:
            _open_files.remove(self.path)
            with contextlib.suppress(OSError):
                os.unlink(self.path)
            with contextlib.suppress(OSError):
                locks.close(self.fd)


def hidden_stem(target: str) -> str:
    """Return how the paths of the hidden files beside `target` start."""
    folder, name = os.path.split(target)
    # Only the start of the name is used, so that the hidden name is never too long.
    return os.path.join(folder, f".{name[:40]}.{xxhash.xxh32_hexdigest(os.fsencode(name))}.")


def remove_partial_files(folder: str) -> None:
    """Remove what killed jobs left in a folder."""
    _clear(os.path.join(glob.escape(os.path.realpath(folder)), ".*" + _SUFFIX))


def make_folders(folder: str) -> None:
    """Make a folder and any that are missing above it, each durably."""
    if folder and not os.path.isdir(folder):
        if os.path.isfile(folder):
            raise NotADirectoryError(f"{folder} is a file, not a folder")
        make_folders(parent := os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        sync_folder(parent or os.curdir)


def sync_folder(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems can't sync a folder
            raise
    finally:
        os.close(fd)


def _clear(pattern: str) -> None:
    for path in set(glob.glob(pattern)) - _open_files:
        with contextlib.suppress(OSError):
            if locks.is_free(path) is not False:
                os.unlink(path)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None
