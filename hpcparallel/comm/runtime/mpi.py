"""mpi4py's `MPI` module, loaded on first use so that importing hpcparallel starts no MPI."""

import atexit
import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from ...errors import LaunchError

__all__ = ["MPI", "abort", "exception_with_message", "library_version", "load"]

_SECONDS_TO_FORWARD_OUTPUT = 0.2

finalizes = False
"""Whether we must finalize MPI, and not mpi4py or the user."""

before_abort: list[Callable[[], None]] = []
"""What a rank does before it ends the job."""


@functools.cache
def load() -> Any:
    """Load the MPI library without starting it."""
    global finalizes
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        finalizes |= mpi4py.rc.finalize not in (False, "no") and "MPI4PY_RC_FINALIZE" not in os.environ
        # The wrong launcher can crash MPI_Init, so we look at the library first and start it ourselves.
        # mpi4py would finalize it in a forked child too.
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
    try:
        import mpi4py.MPI
    except (ImportError, RuntimeError) as error:
        raise LaunchError(
            f"mpi4py can't load an MPI library ({str(error).splitlines()[0]}).\n"
            "Load your site's MPI module (on a Cray, cray-mpich-abi) or, in the hpcparallel checkout, "
            "pip install '.[mpich]'"
        ) from error
    return mpi4py.MPI


@atexit.register
def finalize_after_python() -> None:
    """Have MPI finalized only after Python ends.

    Until then, other libraries' exit handlers and destructors may need it.
    """
    module = sys.modules.get("mpi4py.MPI")
    if finalizes and module and module.Is_initialized() and not module.Is_finalized():
        process = ctypes.CDLL(None)  # tried first, as a profiler may have preloaded its own MPI_Finalize
        library = process if hasattr(process, "MPI_Finalize") else ctypes.CDLL(module.__file__)
        process["__cxa_atexit"](library.MPI_Finalize, None, None)


def library_version() -> str:
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


@functools.cache
def exception_with_message() -> type[Exception]:
    """Return a subclass of MPI.Exception that can hold a message.

    The base class takes its argument for an error code.
    """
    return type("Exception", (MPI.Exception,), {"__int__": lambda _: MPI.ERR_OTHER})


def abort(message: str, status: int = 1, *, through_mpi: bool = True) -> NoReturn:
    """End the whole job. Without `through_mpi`, this rank only exits, and the launcher ends the rest."""
    try:
        sys.stdout.flush()
        sys.stderr.write(message + "\n")
        sys.stderr.flush()
        for save in list(before_abort):
            save()
        time.sleep(_SECONDS_TO_FORWARD_OUTPUT)
    finally:
        if through_mpi:
            MPI.COMM_WORLD.Abort(status)
        os._exit(status)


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
