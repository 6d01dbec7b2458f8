"""Finding mpiexec, and making sure that the processes of a job end."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..comm.runtime.launch import find_mpiexec, launch_environment, usable_cores
from ..errors import LaunchError

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_CLEAN_UP = 5.0


class Launcher(NamedTuple):
    """How to start a job of some size."""

    mpiexec: str
    environment: dict[str, str]


def find_launchers(rank_counts: Iterable[int]) -> dict[int, Launcher]:
    """Return a launcher for each rank count, or raise a LaunchError.

    A child does the work. It has to load the MPI library, which would change how mpi4py starts here.
    """
    code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _print_launchers as p; p()"
    command = [sys.executable, "-c", code, *map(str, rank_counts)]
    child = subprocess.run(command, env=os.environ, capture_output=True, text=True, check=False)
    if child.returncode:
        raise LaunchError(child.stderr.strip())
    found = json.loads(child.stdout.splitlines()[-1])
    return {int(size): Launcher(*launcher) for size, launcher in found.items()}


def _print_launchers() -> None:
    try:
        mpiexec = find_mpiexec()
    except LaunchError as error:
        sys.exit(str(error).replace(", or start the command with srun and leave out -n", ""))
    sizes = map(int, sys.argv[1:])
    print(json.dumps({size: [mpiexec, _defaults(size) | launch_environment(size)] for size in sizes}))


def _defaults(size: int) -> dict[str, str]:
    """Return the settings that let ranks share cores, with each other and with other tests."""
    return {
        "OMP_NUM_THREADS": str(max(1, len(usable_cores()) // size)),
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }


def end_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, even if that is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def descendants(pid: int) -> list[int]:
    """Return a process's children, theirs and so on. Launchers give ranks process groups of their own."""
    found = []
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, listing.read_text().split()):
                found += [child, *descendants(child)]
    return found


def is_ending(pid: int) -> bool:
    """Return whether a process is known to have begun to exit.

    Linux drops its command line before it closes any of its files.
    """
    try:
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return sys.platform == "linux"


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def end_job(mpiexec: subprocess.Popen[bytes], ranks: Iterable[int]) -> None:
    """Kill the ranks and what they started. mpiexec gets a moment to remove its shared memory."""
    if mpiexec.poll() is not None:
        return
    try:
        living = set(descendants(mpiexec.pid)).intersection(ranks)
        send_signal([pid for rank in living for pid in (*descendants(rank), rank)], signal.SIGKILL)
        mpiexec.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            mpiexec.wait(_SECONDS_TO_CLEAN_UP)
    finally:
        if mpiexec.poll() is None:
            send_signal([*descendants(mpiexec.pid), mpiexec.pid], signal.SIGKILL)
            mpiexec.wait()
