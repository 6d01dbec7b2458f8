"""File locks that keep out other jobs on any node, and that end with their process."""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Callable

from ...comm import CommContext, broadcast_json, propagate_errors
from . import mounts

# Cray DVS returns the kernel's internal ENOTSUPP, 524, which errno has no name for.
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)

# An open file description (OFD) lock survives when the process closes another descriptor of the file.
# A Python that was built for an old glibc lacks this constant.
_F_OFD_SETLK = 37
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_LOCAL_OPTIONS = {"localflock", "nolock", "local_lock=all"}
_IS_LOCAL = "keeps its locks within a node, so a second job could enter a work directory there"
# The ranks of a job that was just killed may take a moment to die.
_SECONDS_TO_WAIT = 2.0

_descriptors: set[int] = set()


def open_to_lock(path: str, flags: int = 0, mode: int = 0o666) -> int:
    """Open a file to lock it, and later to `close` it.

    A forked child does not share the descriptor, so an orphan can't keep the lock.
    """
    _descriptors.add(fd := os.open(path, os.O_RDWR | flags, mode))
    return fd


def close(fd: int) -> None:
    _descriptors.discard(fd)
    os.close(fd)


def try_lock(fd: int) -> bool | None:
    """Return whether the lock was free and is now ours, or None if locks can't be relied on here.

    This takes both kinds of lock. On GPFS, flock holds only within a node, but older releases use only flock.
    """

    def lock_records() -> object:
        return fcntl.fcntl(fd, _F_OFD_SETLK, _WHOLE_FILE)

    if (has_flock := _attempt(lambda: fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB))) is False:
        return False
    has_records = _attempt(lock_records)
    if has_records is False and has_flock:
        # Some file systems treat both kinds as one lock. Then our own flock blocks us.
        fcntl.flock(fd, fcntl.LOCK_UN)
        has_records = _attempt(lock_records)
    return has_records and has_flock


def lock_soon(fd: int, seconds: float | None = None) -> bool | None:
    """Do the same as `try_lock`, but give the holder a moment, or `seconds`, to end."""
    deadline = time.monotonic() + (_SECONDS_TO_WAIT if seconds is None else seconds)
    while (is_ours := try_lock(fd)) is False and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_ours


def is_free(path: str) -> bool | None:
    """Return what `try_lock` finds, without keeping the lock."""
    fd = open_to_lock(path)
    try:
        return try_lock(fd)
    finally:
        close(fd)


def lock_warning(path: str, is_ours: bool | None, context: CommContext) -> str | None:
    """Return why rank 0's lock may not keep out another job, or None if it will. Collective.

    `is_ours` is what `try_lock` returned on rank 0.
    """
    warning = tester = None
    with propagate_errors(context, "a lock"):
        if context.rank == 0:
            near = set(context.node.ranks)
            tester = next((rank for rank in reversed(range(context.size)) if rank not in near), None)
            if is_ours is None:
                warning = "has no locks, so a second job could enter a work directory there"
            elif options := _LOCAL_OPTIONS.intersection(mounts.mount_of(path)[1]):
                warning = f"is mounted with {min(options)}, and {_IS_LOCAL}"
    if warning := broadcast_json(context, warning):
        return str(warning)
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
        if error.errno in (*NO_LOCKS, errno.EINVAL):  # EINVAL means an unknown kind of lock.
            return None
        raise
    return True


def _disown() -> None:
    """Point the locked descriptors at /dev/null, in a forked child.

    Their numbers must stay in use, because the objects that own them will close them in the child too.
    """
    while _descriptors:
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, _descriptors.pop(), inheritable=False)
        os.close(nowhere)


os.register_at_fork(after_in_child=_disown)
