"""mpi4py's `MPI` module, loaded on first use so that importing hpcparallel starts no MPI."""

import functools
import sys
import time
from typing import TYPE_CHECKING, Any, NoReturn

from ...errors import LaunchError

__all__ = ["MPI", "abort", "library_version", "load", "thread_level"]

_SECONDS_TO_FORWARD_OUTPUT = 0.2


@functools.cache
def load() -> Any:
    """Load the MPI library without starting it."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        # The wrong launcher can crash MPI_Init, so we look at the library first and start it ourselves.
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    try:
        import mpi4py.MPI
    except (ImportError, RuntimeError) as error:
        raise LaunchError(
            f"mpi4py can't load an MPI library ({str(error).splitlines()[0]}).\n"
            "Load your site's MPI module or, in the hpcparallel checkout, pip install '.[mpich]'"
        ) from error
    return mpi4py.MPI


def library_version() -> str:
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def thread_level() -> str:
    levels = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
    return next(f"THREAD_{name}" for name in levels if getattr(MPI, f"THREAD_{name}") == MPI.Query_thread())


def abort(message: str, status: int = 1) -> NoReturn:
    """End the whole job."""
    try:
        sys.stdout.flush()
        sys.stderr.write(message + "\n")
        sys.stderr.flush()
        time.sleep(_SECONDS_TO_FORWARD_OUTPUT)
    finally:
        MPI.COMM_WORLD.Abort(status)


if TYPE_CHECKING:
    from mpi4py import MPI
else:

    class _OnFirstUse:
        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):  # tools that inspect modules must not load a library
                raise AttributeError(name)
            self.__dict__[name] = value = getattr(load(), name)
            return value

    MPI = _OnFirstUse()
