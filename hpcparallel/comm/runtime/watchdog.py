"""A time limit for the few MPI calls that block, in which no signal handler or test of ours can run."""

import contextlib
import threading
import time
from collections.abc import Iterator

from .mpi import abort

_SECONDS_BETWEEN_LOOKS = 0.1

_deadlines: dict[int, tuple[float, str]] = {}  # The key is the id of the thread that waits.
_lock = threading.Lock()
_is_watching = False


@contextlib.contextmanager
def ending_job_after(seconds: float, message: str) -> Iterator[None]:
    """End the job if the block takes longer than `seconds`.

    Starting a thread is slow, so calls that come close together share one.
    """
    global _is_watching
    try:
        with _lock:
            _deadlines[threading.get_ident()] = time.monotonic() + seconds, message
            if not _is_watching:
                threading.Thread(target=_watch, name="hpcparallel watchdog", daemon=True).start()
                _is_watching = True
        yield
    finally:
        with _lock:
            _deadlines.pop(threading.get_ident(), None)


def _watch() -> None:
    global _is_watching
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        with _lock:
            if not _deadlines:
                _is_watching = False
                return
            deadline, message = min(_deadlines.values())
        if time.monotonic() > deadline:
            # Abort through MPI at any thread level, because MPICH's launcher sometimes overlooks a rank that
            # only exits.
            abort(message)
