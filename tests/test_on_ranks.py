"""Runs the tests that are marked mpi, as real MPI jobs.

HPCPARALLEL_TEST_RANKS="2 4" picks the rank counts, and HPCPARALLEL_TEST_PATHS="tests/comm" the tests.
"""

import os

import pytest
from jobs import RANK_COUNTS, ROOT, python_on


@pytest.mark.parametrize("ranks", os.environ.get("HPCPARALLEL_TEST_RANKS", "").split() or RANK_COUNTS)
def test_on_ranks(ranks, tmp_path, request):
    slow = request.config.getoption("--slow")
    job = python_on(
        ranks,
        *("-m", "mpi4py", "-m", "pytest", "--only-mpi", "-q", "-p", "no:cacheprovider"),
        *("-o", f"faulthandler_timeout={900 if slow else 180}", "-o", "faulthandler_exit_on_timeout=true"),
        *["--slow"] * slow,
        *os.environ.get("HPCPARALLEL_TEST_PATHS", "").split(),
        env={"HPCPARALLEL_TEST_FAILURES": tmp_path, "OMP_NUM_THREADS": 1},
        cwd=ROOT,
        timeout=3600,
    )
    failures = "".join(path.read_text() for path in sorted(tmp_path.glob("rank*.txt")))
    if job.returncode or failures:
        pytest.fail(failures or job.stdout[-5000:] + job.stderr[-10000:], pytrace=False)
    assert " passed" in job.stdout
