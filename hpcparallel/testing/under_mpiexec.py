"""pytest as one rank of a job that the user started. The first failure ends the job."""

import array
import contextlib
import faulthandler
import fcntl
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
from . import options

_SECONDS_TO_DRAIN = 5.0
_SECONDS_TO_FORWARD = 0.3
_SECONDS_FOR_THE_CAUSE = 2.0


class UnderMpiexec:
    """pytest catches a failed assertion, so its rank would go on while the others wait in a collective."""

    def __init__(self, config: pytest.Config, size: int) -> None:
        self._config, self._size = config, size
        self._is_echo = False
        # While a test runs, pytest captures the descriptors 1 and 2.
        self._stdout, self._stderr = os.dup(1), os.dup(2)

    def pytest_unconfigure(self) -> None:
        os.close(self._stdout)
        os.close(self._stderr)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self._size > 1:
            self._end_job(report)

    def pytest_collection_finish(self) -> None:
        """Start MPI on all ranks, now that the test modules have had their say in `mpi4py.rc`."""
        if self._size > 1:
            start_mpi()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        limit = options.time_limit(item) if self._size > 1 and options.is_marked(item) else math.inf
        if limit == math.inf:
            return (yield)
        # This works even if the rank hangs in C code that holds the interpreter's lock.
        faulthandler.dump_traceback_later(limit, file=self._stderr, exit=True)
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

    def _end_job(self, report: pytest.TestReport | pytest.CollectReport) -> NoReturn:
        start_mpi()
        where = f"on rank {MPI.COMM_WORLD.rank} of {MPI.COMM_WORLD.size}"
        sections = "".join(f"----- {title} -----\n{text}\n" for title, text in report.sections)
        text = f"\nFAILED {where}: {report.nodeid} ({report.when})\n{report.longreprtext}\n{sections}"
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
