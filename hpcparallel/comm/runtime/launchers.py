"""The variables by which a launcher tells a process its rank, and whether they are meant for this process.

A process also inherits them from a rank that starts it, and from the shell of `srun --pty`. MPI would then
hang or crash, as it tried to take a place in the job that is already filled, or to meet ranks that never
come.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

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
# MPI reaches its launcher through these variables. They can be used only once.
_CONTACTS = re.compile(
    r"PMI_(FD|PORT|ID)|PMIX_(NAMESPACE|SERVER_URI\d*|ID)"
    r"|OMPI_MCA_(ess.*|pmix|orte_(launch|ess_.*|.*_uri|.*_session_dir))|ORTE_SCHIZO_DETECTION"  # Open MPI 4
)
_PLACE = re.compile(
    rf"{_CONTACTS.pattern}|{'|'.join(_SIZES)}|(PMIX?|OMPI_COMM_WORLD)_RANK|PMI_(JOBID|CONTROL_(FD|PORT))"
    r"|HYDI_CONTROL_FD|MPI_LOCALNRANKS|PRTE_LAUNCHED|OMPI_UNIVERSE_SIZE"
)


@functools.cache
def launched_by() -> tuple[str, int] | None:
    """Return the launcher of this process and how many ranks it started, or None for a plain process.

    This removes the variables that were meant for another process, so call it before MPI starts.
    """
    if os.environ.get(TAKEN) == _place() or _is_in_interactive_step():
        _remove(_PLACE)
    for variable, launcher in _SIZES.items():
        if os.environ.get(variable, "").isdigit():
            return launcher, int(os.environ[variable])
    return None


@contextlib.contextmanager
def taking_place() -> Iterator[None]:
    """Start MPI within this block. Afterwards, each program that this rank starts is a job of its own."""
    # Hide the Slurm step from a plain process, because Open MPI 4 assumes that any process in a step is one
    # of its tasks.
    step = None if launched_by() else os.environ.pop("SLURM_STEP_ID", None)
    try:
        yield
    finally:
        if step is not None:
            os.environ["SLURM_STEP_ID"] = step
    _remove(_CONTACTS)
    os.environ[TAKEN] = _place()


def without_place() -> dict[str, str]:
    """Return this process's environment without its launcher's variables, for a launcher that it starts."""
    return {name: value for name, value in os.environ.items() if not _PLACE.fullmatch(name)}


def is_task_of_srun() -> bool:
    return launched_by() is not None and "SLURM_STEP_ID" in os.environ and not _has_mpiexec()


def _place() -> str:
    """Return a text that identifies this launch.

    Any new launcher changes it: mpiexec adds contact variables, and srun has another step.
    """
    names = [*sorted(filter(_CONTACTS.fullmatch, os.environ)), *_SIZES, "SLURM_JOB_ID", "SLURM_STEP_ID"]
    return ",".join(os.environ.get(name, "") for name in names)


def _remove(pattern: re.Pattern[str]) -> None:
    """Remove the variables that match.

    That includes those that MPI has set in C, which programs inherit but os.environ doesn't show.
    """
    entries: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    names = [name.partition("=")[0] for name in map(os.fsdecode, itertools.takewhile(bool, entries))]
    for name in filter(pattern.fullmatch, [*os.environ, *names]):
        os.environ.pop(name, None)
        os.unsetenv(name)


def _has_mpiexec() -> bool:
    return not _SET_BY_MPIEXEC.isdisjoint(os.environ)


def _is_in_interactive_step() -> bool:
    """Return whether this process was started from the shell of `srun --pty`, and not as a task.

    The tasks of a step or job that such a shell starts inherit SLURM_PTY_PORT too.
    """
    get = os.environ.get
    if not get("SLURM_PTY_PORT") or get("SLURM_PROCID", "0") != "0" or _has_mpiexec():
        return False
    if "SLURM_TASK_PID" in os.environ and any(name.startswith("PMI") for name in os.environ):
        return _was_typed()  # if srun started this through a script, other ranks may be waiting
    return get("SLURM_TASK_PID") != str(os.getpid())


def _was_typed() -> bool:
    """Return whether an interactive shell started this process.

    Such a shell has a terminal, and gives each command a process group of its own.
    """
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)
