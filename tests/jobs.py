"""Starting MPI jobs from tests, always with a time limit."""

import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from hpcparallel.comm.runtime.launch import find_mpiexec, launch_environment
from hpcparallel.testing.processes import descendants, send_signal

ROOT = Path(__file__).parent.parent

PRELUDE = "import os, sys, time\nimport numpy as np\nimport hpcparallel as hp\n"


def only_exhaustive(*values):
    """A case of `parametrize` that runs only with --exhaustive."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def start(command, env=None, cwd=None):
    # Waiting ranks spin, and tests start more of them than there are cores.
    settings = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
    return subprocess.Popen(
        list(map(str, command)),
        env=launch_environment() | settings | {name: str(value) for name, value in (env or {}).items()},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def kill(process):
    send_signal([*descendants(process.pid), process.pid], signal.SIGKILL)


def finish(process, timeout=60):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        kill(process)
        stdout, stderr = process.communicate()
        raise AssertionError(f"The job hung for {timeout} s.\n{stdout}\n{stderr}") from None
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def python_on(ranks, *arguments, env=None, cwd=None, timeout=60):
    return finish(start([find_mpiexec(), "-n", ranks, sys.executable, *arguments], env, cwd), timeout)


def script_on(ranks, source, *arguments, **options):
    """Run Python text that may use os, sys, time, np and hp."""
    return python_on(ranks, "-c", PRELUDE + textwrap.dedent(source), *arguments, **options)


def start_cli(*arguments, env=None, cwd=None):
    return start([sys.executable, "-m", "hpcparallel", *arguments], env, cwd)


def cli(*arguments, env=None, cwd=None, timeout=120):
    return finish(start_cli(*arguments, env=env, cwd=cwd), timeout)


def succeeded(job):
    assert job.returncode == 0, job.stdout + job.stderr
    return job


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the job never got there"
        time.sleep(0.002)
