"""Locks on files that keep out other jobs, on whichever node, and that die with their process."""

import errno
import fcntl
import os
import struct
from collections.abc import Callable

from ..comm import CommContext, broadcast_json, propagate_errors
from . import mounts

# Cray DVS passes on the kernel's own ENOTSUPP, 524, which has no name outside it.
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)

# A lock of an open file, unlike one of a process, survives the closing of another descriptor.
# Pythons that were built for an old glibc lack the name.
_F_OFD_SETLK = 37
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_LOCAL_OPTIONS = {"localflock", "nolock", "local_lock=all"}
_IS_LOCAL = "keeps its locks within a node, so a second job could enter a work directory there"

_descriptors: set[int] = set()


def open_to_lock(path: str, flags: int = 0, mode: int = 0o666) -> int:
    """A descriptor that a forked child doesn't share, so that an orphan can't keep its lock. See `close`."""
    _descriptors.add(fd := os.open(path, os.O_RDWR | flags, mode))
    return fd


def close(fd: int) -> None:
    _descriptors.discard(fd)
    os.close(fd)


def try_lock(fd: int) -> bool | None:
    """Whether the file was free and is now ours, or None where that can't be relied on.

    It takes both kinds of lock: on GPFS flock holds only within a node, but older releases take no other.
    """

    def lock_records() -> object:
        return fcntl.fcntl(fd, _F_OFD_SETLK, _WHOLE_FILE)

    if (has_flock := _attempt(lambda: fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB))) is False:
        return False
    has_records = _attempt(lock_records)
    if has_records is False and has_flock:
        # Where the two kinds are one, our own flock is in the way.
        fcntl.flock(fd, fcntl.LOCK_UN)
        has_records = _attempt(lock_records)
    return has_records and has_flock


def is_free(path: str) -> bool | None:
    """What `try_lock` finds, without keeping the lock."""
    fd = open_to_lock(path)
    try:
        return try_lock(fd)
    finally:
        close(fd)


def doubt_about(path: str, is_ours: bool | None, context: CommContext) -> str | None:
    """Why rank 0's lock on a file may not keep out another job, given what `try_lock` found. Collective."""
    doubt = tester = None
    with propagate_errors(context, "a lock"):
        if context.rank == 0:
            near = set(context.node.ranks)
            tester = next((rank for rank in reversed(range(context.size)) if rank not in near), None)
            if is_ours is None:
                doubt = "has no locks, so a second job could enter a work directory there"
            elif options := _LOCAL_OPTIONS.intersection(mounts.mount_of(path)[1]):
                doubt = f"is mounted with {min(options)}, and {_IS_LOCAL}"
    if doubt := broadcast_json(context, doubt):
        return str(doubt)
    if (tester := broadcast_json(context, tester)) is None:
        return None
    with propagate_errors(context, "a lock"):
        is_ignored = context.rank == tester and is_free(path) is not False
    return _IS_LOCAL if broadcast_json(context, is_ignored, tester) else None


def _attempt(lock: Callable[[], object]) -> bool | None:
    try:
        lock()
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno in (*NO_LOCKS, errno.EINVAL):  # the last is for a kind of lock that is unknown
            return None
        raise
    return True


def _disown() -> None:
    """The numbers stay in use, as the child's copies of their owners will close them."""
    while _descriptors:
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, _descriptors.pop(), inheritable=False)
        os.close(nowhere)


os.register_at_fork(after_in_child=_disown)
