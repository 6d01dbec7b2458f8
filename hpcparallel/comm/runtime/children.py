"""The processes that a rank forks. They inherit its MPI, which they must neither use nor finalize."""

import atexit
import contextlib
import ctypes
import functools
import os
import signal
import sys

from ...errors import LaunchError
from . import lifecycle, mpi, progress
from .context import open_contexts
from .launchers import TAKEN

is_forked = False


@functools.cache
def install() -> None:
    os.register_at_fork(after_in_child=_leave_the_job)


def _leave_the_job() -> None:
    global is_forked
    is_forked = True
    for context in open_contexts:
        if context.size > 1:
            context.refusal = _refusal
    progress.background.clear()
    progress.exit_detectors.clear()
    _survive_usr1()
    atexit.unregister(mpi.finalize_after_python)
    if mpi.finalizes and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)  # skips the MPI library's destructors, and keeps the status
    elif any(context.size > 1 for context in open_contexts):
        sys.exit = lifecycle.exit_noting_status
        atexit.register(_exit_before_mpi4py_finalizes)


def _refusal() -> LaunchError:
    return LaunchError(
        "This process was forked from a rank, and can't make calls on the rank's groups or tensors.\n"
        "Give workers NumPy arrays, such as t.local, and communicate in the rank itself."
    )


def _exit_before_mpi4py_finalizes() -> None:
    """Exit the child now. mpi4py finalizes MPI last of all, where nothing else can stop it."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1 if hasattr(sys, "last_value") else lifecycle.exit_status)


def _survive_usr1() -> None:
    """Keep SIGUSR1 from ending this process.

    A scheduler sends it to a rank's children too, and a multiprocessing Pool waits for ever for the task of a
    dead worker.
    """
    if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, lambda *_: None)  # other programs would inherit SIG_IGN


# A worker that was spawned gets here as it imports the rank's script.
if TAKEN in os.environ and any(word.startswith("from multiprocessing.") for word in sys.orig_argv):
    with contextlib.suppress(ValueError):  # only the main thread may set a handler
        _survive_usr1()
