"""One timed run of one program in one library, in processes of its own.

Every library first runs the program on small inputs, which imports its modules, starts its threads and
compiles its kernels. The timed run is then the first on the real inputs.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import memory_mib

from hpcparallel.comm.runtime.launch import find_mpiexec, launch_environment

from . import PROGRAMS
from .libraries import DASK, HEAT, OURS, in_numpy, processes_and_threads, started

SMALL, LARGE, EXPECTED = "small", "large", "expected.npz"
_TIMED_OUT = 124


class Trial(NamedTuple):
    seconds: float
    warm_up: float
    peak_mib: float
    """Of the largest process that is timed. Dask's workers are not among those."""
    error: float


def write_inputs(program, folder):
    for size in (SMALL, LARGE):
        (folder / size).mkdir()
        PROGRAMS[program].write_inputs(folder / size, size == SMALL)


def run(program, library, settings, folder, limit=900):
    """Return the figures of a trial. The first in a folder leaves its results for the others to match."""
    processes, threads = processes_and_threads(settings["cores"])
    launcher = [find_mpiexec(), "-n", str(processes)] if library in (HEAT, OURS) else []
    task = json.dumps([program, library, settings, str(folder.resolve())])
    # Dask's threads each call BLAS, which its manual then says to keep to one.
    count = "1" if library == DASK else str(threads)
    counts = {f"{name}_NUM_THREADS": count for name in ("OMP", "OPENBLAS", "MKL")}
    job = subprocess.run(
        ["timeout", str(limit), *launcher, sys.executable, "-m", __name__, task],
        cwd=Path(__file__).parent.parent,
        env=launch_environment() | counts,
        stdout=subprocess.PIPE,
    )
    if job.returncode == _TIMED_OUT:
        raise TimeoutError(f"{program} on {library} was stopped after {limit} s.")
    job.check_returncode()
    return Trial(*json.loads(job.stdout.splitlines()[-1]))


def error_of(found, expected):
    """Return the largest difference over the largest magnitude, or infinity if they differ in kind."""
    is_missing = np.isnan(expected)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if not np.array_equal(np.isnan(found), is_missing):
        return np.inf
    return float(np.nanmax(abs(found - expected)) / np.nanmax(abs(expected)))


def _largest_error(results, path):
    if not path.exists():
        np.savez(path, **results)
        return 0.0
    with np.load(path) as expected:
        return float(np.max([error_of(results[name], expected[name]) for name in expected]))


def _timed(action, comm, touched=0):
    # A virtual machine may hand idle pages back to its host, after which they take 30 times as long to
    # touch. That would count against the libraries that allocate most.
    np.ones(touched // (comm.size if comm else 1), np.uint8)
    if comm:
        comm.Barrier()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = time.perf_counter()
    results = action()
    figures = time.perf_counter() - start, memory_mib("VmHWM")
    return results, *np.max(comm.allgather(figures) if comm else [figures], axis=0)


def _main(program, library, settings, folder):
    module, folder = PROGRAMS[program], Path(folder)
    load = getattr(module, f"with_{library.lower()}")
    with started(library, settings.pop("cores")) as comm:
        warm_up = _timed(load(folder / SMALL, **settings), comm)[1]
        results, seconds, peak = _timed(load(folder / LARGE, **settings), comm, module.MEMORY_GIB << 30)
        results = {name: in_numpy(each) for name, each in results.items()}
    if not comm or comm.rank == 0:
        print(json.dumps(Trial(seconds, warm_up, peak, _largest_error(results, folder / EXPECTED))))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
