"""Checks users' paths, and explains the file system's errors."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from ...errors import ArgumentError, CorruptionError, Error, StorageError, UnsupportedError, also_a
from .locks import NO_LOCKS

PathLike: TypeAlias = str | os.PathLike[str]

_REMEDIES = {
    errno.ENOENT: "Check the path, and that every rank can see that folder.",
    errno.ENOSPC: "Free some space, or write to another file system.",
    errno.EDQUOT: "Free some of your quota, or write to another file system.",
    errno.EACCES: "Check its permissions, and those of its folder.",
    errno.EROFS: "Choose a folder that can be written.",
    errno.EAGAIN: "Another program has it open for writing: close it there.",
    **dict.fromkeys(NO_LOCKS, "If the file system has no locks, set HDF5_USE_FILE_LOCKING=FALSE."),
}


class FileVersion(NamedTuple):
    """A file's size, and when it was last written, in nanoseconds."""

    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileVersion":
        return cls(status.st_size, status.st_mtime_ns)


def version_of(path: str) -> FileVersion:
    with translate_os_errors("read", path):
        return FileVersion.of(os.stat(path))


def as_path(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UnsupportedError(f"A path is a string or a Path, not a {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise ArgumentError(f"{text!r} is not a path.")
    return os.path.expanduser(text)


def plain_name(name: str) -> str:
    """Return a tensor's path within its file, without "." and without leading or repeated slashes."""
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def leaves_its_folder(relative: str) -> bool:
    """Return whether a path that a file gives for its neighbour leads anywhere else."""
    return os.path.isabs(relative) or os.pardir in relative.split(os.sep) or "\0" in relative


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


@contextlib.contextmanager
def translate_os_errors(action: str, path: PathLike) -> Iterator[None]:
    """Turn an OSError into one of ours, which names the path and a remedy."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        remedy = _REMEDIES.get(error.errno or 0, "")
        ours = also_a(StorageError, type(error), f"Can't {action} {path}: {reason}.\n{remedy}".strip())
        ours.errno = error.errno  # type: ignore[attr-defined]
        raise ours from error


@contextlib.contextmanager
def translate_library_errors(path: str, what: str) -> Iterator[None]:
    """Turn a format library's errors into ours. Damage comes as any type, but with no system errno."""
    with translate_os_errors("read", path):
        try:
            yield
        except (Error, MemoryError, Warning):
            raise
        except Exception as error:
            if isinstance(error, OSError) and (error.errno or 0) > 0:  # netCDF's own codes are negative.
                raise
            raise CorruptionError(f"Can't read {what}, which seems damaged: {error}") from error
