"""Starts MPI, and makes sure that the launcher belongs to the MPI library."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

from ...errors import LaunchError
from . import threads
from .launchers import launched_by, taking_place, without_place
from .mpi import MPI, library_version, load

_SRUN = {
    "Open MPI": "srun --mpi=pmix",
    "Intel": "srun --mpi=pmi2, with I_MPI_PMI_LIBRARY set to the path of Slurm's libpmi2.so",
    "CRAY": "srun --mpi=cray_shasta",
}
_OTHER_SCHEDULERS = {"PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"}


def start_mpi() -> None:
    """Start MPI unless it has been, and refuse a job that fell apart into jobs of one rank."""
    launcher, size = launched_by() or ("", 1)
    if MPI.Is_finalized():
        raise LaunchError("MPI has been finalized, and can't be started twice in one process.")
    with taking_place():
        if not MPI.Is_initialized():
            if "OMPI_COMM_WORLD_SIZE" in os.environ and MPI.get_vendor()[0] == "MPICH":
                raise _mismatch(f"{launcher} started this process")
            MPI.Init_thread(threads.wanted_level())
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGUSR1) is not None:
        # Restore the SIGUSR1 handler. MPICH installs one that ignores it, so a job without a Pipeline would
        # never stop.
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
    if size > 1 and MPI.COMM_WORLD.size == 1:
        raise _mismatch(f"{launcher} started {size} tasks, but each is alone in an MPI world of size 1")


def _mismatch(symptom: str) -> LaunchError:
    about = MPI.Get_library_version().partition("\n")[0]  # mpi4py takes Cray's library for plain MPICH
    srun = next((advice for vendor, advice in _SRUN.items() if vendor in about), "srun --mpi=pmi2")
    return LaunchError(
        f"The launcher doesn't match the MPI library, {library_version()}: {symptom}.\n"
        f"Under Slurm, use {srun}. For a batch script, export that value of --mpi as SLURM_MPI_TYPE.\n"
        "Elsewhere, use that library's own mpiexec, as `hpcparallel run -n N script.py` does."
    )


def _is_open_mpi() -> bool:
    return bool(load().get_vendor()[0] == "Open MPI")


def find_mpiexec() -> str:
    """Find the mpiexec of the library that mpi4py loads.

    A wheel's is beside Python, and a site's is on the PATH.
    """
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
    """Return the cores that this process is bound to."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def launch_environment(ranks: int | None = None) -> dict[str, str]:
    """Return the environment for an mpiexec of `ranks` ranks, or of any number if that is None.

    The user's own settings take precedence.
    """
    # Slurm would make mpiexec wait for the cores that this process's own step holds.
    settings = {"SLURM_OVERLAP": "1"} if "SLURM_STEP_ID" in os.environ else {}
    if _is_open_mpi():
        settings |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        settings |= _open_mpi_placement(ranks)
    return settings | without_place()


def _open_mpi_placement(ranks: int | None) -> dict[str, str]:
    """Return the settings that place the ranks in Open MPI 4 and 5.

    Allowing more ranks than slots also turns off their binding to cores.
    """
    cores = _physical_cores()
    if ranks is None or ranks > _slots(cores):
        return {
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        }
    if cores < 2 * ranks or os.environ.get("OMP_NUM_THREADS") == "1":
        return {}
    # Turn binding off, or all the threads of a rank would be bound to one core.
    return {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}


def _slots(cores: int) -> int:
    """Return how many ranks Open MPI is sure to start and bind: one for each core, within the allocation."""
    if tasks := re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_TASKS_PER_NODE", "")):
        return sum(min(int(count), cores) * int(nodes or 1) for count, nodes in tasks)
    return cores if _OTHER_SCHEDULERS.isdisjoint(os.environ) else 1


def _physical_cores() -> int:
    with contextlib.suppress(OSError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(siblings.format(core)).read_text() for core in usable_cores()})
    return len(usable_cores())
