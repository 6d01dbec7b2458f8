"""The variables by which a launcher tells a process its place, and whether they are meant for this one.

A process also inherits them from a rank that starts it, and from the shell of `srun --pty`. MPI would then
hang or crash, as it tried to take a place that is filled, or to meet ranks that never come.
"""

import functools
import os
import re

LAUNCHED = "HPCPARALLEL_LAUNCHED_RANKS"
TAKEN = "HPCPARALLEL_TAKEN_PLACE"

# The innermost launcher comes first: mpiexec may itself have been started by srun.
_SIZES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "mpiexec or srun (PMI)",
    LAUNCHED: "hpcparallel -n",
    "SLURM_STEP_NUM_TASKS": "srun",
}
_SET_BY_MPIEXEC = {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", LAUNCHED}
# By these MPI reaches its launcher. They serve once.
_CONTACTS = re.compile(r"PMI_(FD|PORT|ID)|PMIX_(NAMESPACE|SERVER_URI\d*)")
_PLACE = re.compile(
    rf"{_CONTACTS.pattern}|{'|'.join(_SIZES)}|PMIX?_RANK|PMI_(JOBID|CONTROL_(FD|PORT))|HYDI_CONTROL_FD"
    r"|OMPI_(COMM_WORLD_RANK|MCA_(ess|orte)(_.*)?|MCA_pmix)|PRTE_LAUNCHED|MPI_LOCALNRANKS"
)


@functools.cache
def launched_by() -> tuple[str, int] | None:
    """The launcher of this process and how many ranks it started, or None for a plain process.

    This removes the variables that were meant for another process, so call it before MPI starts.
    """
    if os.environ.get(TAKEN) == _place() or _is_in_interactive_step():
        _remove(_PLACE)
    for variable, launcher in _SIZES.items():
        if os.environ.get(variable, "").isdigit():
            return launcher, int(os.environ[variable])
    return None


def take_place() -> None:
    """Once MPI has started, make each program that this rank starts a job of its own."""
    _remove(_CONTACTS)
    os.environ[TAKEN] = _place()


def without_place() -> dict[str, str]:
    """This process's environment, for a launcher that it starts."""
    return {name: value for name, value in os.environ.items() if not _PLACE.fullmatch(name)}


def is_task_of_srun() -> bool:
    return launched_by() is not None and "SLURM_STEP_ID" in os.environ and not _has_mpiexec()


def _place() -> str:
    """Any new launcher changes this: mpiexec adds contacts, and srun has another step."""
    names = [*sorted(filter(_PLACE.fullmatch, os.environ)), "SLURM_JOB_ID", "SLURM_STEP_ID"]
    return ",".join(os.environ.get(name, "") for name in names)


def _remove(pattern: re.Pattern[str]) -> None:
    for name in list(filter(pattern.fullmatch, os.environ)):
        del os.environ[name]


def _has_mpiexec() -> bool:
    return not _SET_BY_MPIEXEC.isdisjoint(os.environ)


def _is_in_interactive_step() -> bool:
    """The tasks of a step or job that such a shell starts inherit SLURM_PTY_PORT too."""
    get = os.environ.get
    if not get("SLURM_PTY_PORT") or get("SLURM_PROCID", "0") != "0" or _has_mpiexec():
        return False
    if "SLURM_TASK_PID" in os.environ and any(map(_CONTACTS.fullmatch, os.environ)):
        return _was_typed()  # other ranks may be waiting, if a script stands between srun and this one
    return get("SLURM_TASK_PID") != str(os.getpid())


def _was_typed() -> bool:
    """An interactive shell has a terminal, and gives each command a process group of its own."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)
