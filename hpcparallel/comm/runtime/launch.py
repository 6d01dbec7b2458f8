"""Starting MPI, and making sure that the launcher belongs to the library."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

from ...errors import LaunchError
from .mpi import MPI, library_version, load

LAUNCHED = "HPCPARALLEL_LAUNCHED_RANKS"

# The innermost launcher comes first: mpiexec may itself have been started by srun.
_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "mpiexec or srun (PMI)",
    LAUNCHED: "hpcparallel -n",
    "SLURM_STEP_NUM_TASKS": "srun",
}


def launched_by() -> tuple[str, int] | None:
    """The launcher of this process and how many ranks it started, or None for a plain process."""
    for variable, launcher in _SIZE_VARIABLES.items():
        if os.environ.get(variable, "").isdigit():
            return launcher, int(os.environ[variable])
    return None


def start_mpi() -> None:
    """Start MPI unless it has been, and refuse a job that fell apart into jobs of one rank."""
    launcher, size = launched_by() or ("", 1)
    if MPI.Is_finalized():
        raise LaunchError("MPI has been finalized, and can't be started twice in one process.")
    if not MPI.Is_initialized():
        if "OMPI_COMM_WORLD_SIZE" in os.environ and MPI.get_vendor()[0] == "MPICH":
            raise _mismatch(f"{launcher} started this process")
        MPI.Init_thread()
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGUSR1) is not None:
        # MPICH installs a handler that swallows it, so a job without a Pipeline would never stop.
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
    if size > 1 and MPI.COMM_WORLD.size == 1:
        raise _mismatch(f"{launcher} started {size} tasks, but each is alone in an MPI world of size 1")


def _mismatch(symptom: str) -> LaunchError:
    flavour = "pmix" if _is_open_mpi() else "pmi2"
    return LaunchError(
        f"The launcher doesn't match the MPI library, {library_version()}: {symptom}.\n"
        f"Under Slurm, use srun --mpi={flavour}. Elsewhere, use that library's own mpiexec, "
        "as `hpcparallel run -n N script.py` does."
    )


def _is_open_mpi() -> bool:
    return bool(load().get_vendor()[0] == "Open MPI")


def find_mpiexec() -> str:
    """The mpiexec of the library that mpi4py loads: a wheel's is beside Python, a site's on the PATH."""
    folders = os.pathsep.join(
        [sysconfig.get_path("scripts"), str(Path(sys.executable).parent), *os.get_exec_path()]
    )
    for name in ("mpiexec", "mpiexec.openmpi", "mpiexec.mpich"):
        for folder in folders.split(os.pathsep):
            if (found := shutil.which(name, path=folder)) and _belongs_to_open_mpi(found) == _is_open_mpi():
                return found
    raise LaunchError(
        f"There is no mpiexec for {library_version()} on the PATH.\n"
        "Load that library's module, or start the command with srun and leave out -n."
    )


def _belongs_to_open_mpi(mpiexec: str) -> bool:
    version = subprocess.run([mpiexec, "--version"], capture_output=True, text=True, check=False).stdout
    return "Open MPI" in version or "OpenRTE" in version


def usable_cores() -> set[int]:
    """Those that this process is bound to."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def launch_environment() -> dict[str, str]:
    """This process's environment, with Open MPI as permissive as MPICH unless the user says otherwise."""
    permissions = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    return (permissions if _is_open_mpi() else {}) | dict(os.environ)
