"""pytest as one rank of a job that the user started. It ends the job once the ranks are out of step."""

import array
import contextlib
import faulthandler
import fcntl
import itertools
import math
import os
import stat
import termios
import time
from collections.abc import Generator
from typing import NoReturn

import pytest

from ..comm.runtime.failures import is_echo
from ..comm.runtime.launch import start_mpi
from ..comm.runtime.mpi import MPI, abort
from ..comm.runtime.progress import show_ranks
from . import options
from .outcomes import report_text

_SECONDS_TO_DRAIN = 5.0
_SECONDS_TO_FORWARD = 0.3
_SECONDS_FOR_THE_CAUSE = 2.0
_SECONDS_TO_FOLLOW = 30.0


class UnderMpiexec:
    """pytest catches a failed assertion, so its rank would go on while the others wait in a collective."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._is_echo = False
        self._comm: MPI.Intracomm | None = None
        self._limit: float | None = None  # of the running test, if it is marked
        # While a test runs, pytest captures the descriptors 1 and 2.
        self._stdout, self._stderr = os.dup(1), os.dup(2)

    def pytest_unconfigure(self) -> None:
        os.close(self._stdout)
        os.close(self._stderr)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self._size > 1:
            self._end_job(report)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Start MPI, now that the test modules have set `mpi4py.rc`, and compare what the ranks collected."""
        if self._size == 1:
            return
        start_mpi()
        self._comm = MPI.COMM_WORLD.Dup()  # a test may leave messages on the world's communicator
        marked = [item.nodeid for item in session.items if options.is_marked(item)]
        firsts = self._comm.bcast(marked)
        for own, first in itertools.zip_longest(marked, firsts, fillvalue="no more tests"):
            if own != first:
                cause = f"This rank would run {own} while rank 0 runs {first}.\n{options.COLLECT_ALIKE}"
                self._end_job(pytest.CollectReport(own, "failed", cause, []))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._limit = options.time_limit(item) if self._size > 1 and options.is_marked(item) else None
        if self._limit is None or self._limit == math.inf:
            return (yield)
        # This works even if the rank hangs in C code that holds the interpreter's lock.
        faulthandler.dump_traceback_later(self._limit, file=self._stderr, exit=True)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if options.is_marked(item):
            start_mpi()
            options.skip_if_too_few(item, MPI.COMM_WORLD.size)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        self._is_echo = call.excinfo is not None and is_echo(call.excinfo.value)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and self._size > 1:
            if self._is_echo:
                time.sleep(_SECONDS_FOR_THE_CAUSE)  # the rank where the error began should report it
            self._end_job(report)
        if self._limit is not None and report.when != "teardown":
            self._check_in_step(report, self._limit)

    def _check_in_step(self, report: pytest.TestReport, limit: float) -> None:
        """End the job if this rank left a test alone, by a skip or an expected failure. Collective.

        Its next collective would otherwise meet one of the test that the others are still in.
        """
        if type(report) is not pytest.TestReport:  # a subtest's
            return
        assert self._comm is not None
        # The ranks that finish a test's call are in step with one that failed in it as expected.
        is_skip = report.skipped and not (report.when == "call" and hasattr(report, "wasxfail"))
        own, skips = array.array("b", [is_skip]), array.array("b", bytes(self._comm.size))
        request, seconds = self._comm.Iallgather(own, skips), min(_SECONDS_TO_FOLLOW, limit / 2)
        deadline = time.monotonic() + seconds if report.skipped else math.inf
        while not request.Test():
            if time.monotonic() > deadline:
                self._end_job(
                    report, f"This rank left the test, and the others did not within {seconds:g} s."
                )
            time.sleep(0.001)
        if is_skip and not all(skips):
            ranks = show_ranks([rank for rank, has_skipped in enumerate(skips) if has_skipped])
            self._end_job(report, f"Only {ranks} skipped the test. Skip on all ranks or none.")
        if any(skips) and not is_skip:
            time.sleep(_SECONDS_TO_FOLLOW)  # a rank that skipped is ending the job

    def _end_job(self, report: pytest.TestReport | pytest.CollectReport, cause: str = "") -> NoReturn:
        start_mpi()
        where = f"on rank {MPI.COMM_WORLD.rank} of {MPI.COMM_WORLD.size}"
        sections = "".join(f"----- {title} -----\n{text}\n" for title, text in report.sections)
        title = f"FAILED {where}: {report.nodeid} ({report.when})"
        text = "".join(f"\n{part}" for part in (title, cause, report_text(report)) if part) + f"\n{sections}"
        with contextlib.suppress(OSError):
            os.dup2(self._stdout, 1)
            os.dup2(self._stderr, 2)
            with open(self._stdout, "w", errors="backslashreplace", closefd=False) as stdout:
                stdout.write(text)
            _wait_until_read(self._stdout)
        abort(f"hpcparallel: {report.nodeid} failed {where}; ending the job.")


def _wait_until_read(descriptor: int) -> None:
    """Give the launcher time to pass on what was written, since an abort drops what it hasn't."""
    deadline, unread = time.monotonic() + _SECONDS_TO_DRAIN, array.array("i", [1])
    while stat.S_ISFIFO(os.fstat(descriptor).st_mode) and unread[0] and time.monotonic() < deadline:
        time.sleep(0.01)
        fcntl.ioctl(descriptor, termios.FIONREAD, unread)
    time.sleep(_SECONDS_TO_FORWARD)
