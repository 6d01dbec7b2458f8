"""What MPI's thread level allows."""

import threading

from ...errors import ArgumentError
from .mpi import MPI, load

_LEVELS = ("single", "funneled", "serialized", "multiple")

waiting: set[int] = set()
"""The threads that are in a long wait, and so in MPI."""


def wanted_level() -> int:
    """Return the thread level that mpi4py's settings ask for.

    As it loads, mpi4py copies its MPI4PY_RC_ variables into `rc`, and warns of unknown values.
    """
    import mpi4py

    load()
    name = "single" if mpi4py.rc.threads in (False, "no") else mpi4py.rc.thread_level
    return _level(name if name in _LEVELS else "multiple")


def thread_level() -> str:
    return next(f"THREAD_{name.upper()}" for name in _LEVELS if _level(name) == MPI.Query_thread())


def are_free() -> bool:
    """Return whether any thread may call MPI at any time."""
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def check_this_one() -> None:
    """Raise unless this thread may call MPI now. Below THREAD_MULTIPLE, MPI would crash or damage data."""
    if MPI.Query_thread() != MPI.THREAD_SERIALIZED:
        rule, is_kept = "only the thread that started it may communicate", MPI.Is_thread_main()
    else:
        rule, is_kept = "only one thread at a time may communicate", waiting <= {threading.get_ident()}
    if not is_kept:
        raise ArgumentError(
            f"MPI runs at {thread_level()}, so {rule}.\n"
            "Communicate from the main thread alone, or set MPI4PY_RC_THREAD_LEVEL=multiple."
        )


def _level(name: str) -> int:
    return int(getattr(MPI, f"THREAD_{name.upper()}"))
