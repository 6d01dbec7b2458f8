"""The option -n, which starts a command's ranks with the mpiexec of our MPI library."""

import argparse
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence

from ..comm.runtime.launch import find_mpiexec, launch_environment, usable_cores
from ..comm.runtime.launchers import LAUNCHED, launched_by
from ..comm.runtime.mpi import library_version
from ..errors import LaunchError

# Open MPI kills its ranks half a second after TERM, which is too soon for a checkpoint.
_FORWARDED = {
    signal.SIGTERM: signal.SIGUSR1,
    signal.SIGUSR1: signal.SIGUSR1,
    signal.SIGINT: signal.SIGINT,
}
_PR_SET_PDEATHSIG = 1

# mpiexec would take an argument ":" for the start of another program, so it gets them all as one.
_UNWRAP = "import json, os, sys; command = json.loads(sys.argv[1]); os.execv(command[0], command)"


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        dest="ranks",
        type=_rank_count,
        metavar="N",
        help="start N ranks (default: join the job of mpirun or srun, or else run as one rank)",
    )


def _rank_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"the number of ranks is a whole number from 1 up, not {text!r}")
    return int(text)


def is_needed(ranks: int | None) -> bool:
    """Return True if this process must start the ranks, and False if it is one of them."""
    launcher, size = launched_by() or ("", 1)
    if ranks not in (None, size) and size > 1:
        raise LaunchError(f"-n asks for {ranks} ranks, but {launcher} has started {size}. Leave out -n.")
    return ranks not in (None, size)


def launch(ranks: int, command: Sequence[str]) -> int:
    """Run `command` on that many ranks, pass signals on to it, and return its exit status."""
    mpiexec = find_mpiexec()
    # Finding mpiexec loads MPI, which lets UCX replace the SIGHUP handler. Restore the original one.
    signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGHUP) or signal.SIG_DFL)
    job = subprocess.Popen(
        [mpiexec, "-n", str(ranks), sys.executable, "-ISc", _UNWRAP, json.dumps(command)],
        env=_defaults(ranks) | launch_environment(ranks) | {LAUNCHED: str(ranks)},
        # Open MPI gets its own process group, so that a TERM to ours, as from `timeout`, misses it. That
        # isn't possible with a terminal as input, which only our group may read.
        process_group=0 if "Open MPI" in library_version() and not os.isatty(0) else None,
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    )
    for received in _FORWARDED:
        signal.signal(received, lambda number, _: job.send_signal(_FORWARDED[signal.Signals(number)]))
    status = job.wait()
    return status if status >= 0 else 128 - status


def _defaults(ranks: int) -> dict[str, str]:
    settings = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(max(1, len(usable_cores()) // ranks))}
    if ranks > len(usable_cores()) and "SLURM_JOB_ID" not in os.environ:  # waiting ranks would spin
        settings |= {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
    if sys.stdout.isatty() and sys.stderr.isatty():  # the ranks see only mpiexec's pipes
        settings |= {"TTY_COMPATIBLE": "1", "COLUMNS": str(shutil.get_terminal_size().columns)}
        # Otherwise Open MPI holds a progress bar back until its line ends.
        settings["PRTE_MCA_output"] = "raw"
    return settings


def _end_with_parent() -> None:
    """Have the kernel kill the launcher when this process dies.

    Otherwise the job would keep running, and keep the lock on its work directory.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
