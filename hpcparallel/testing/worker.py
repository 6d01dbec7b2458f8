"""A rank of a job that the controller started. It runs pytest, but takes its tests from the controller.

They talk in JSON over a Unix socket, not through MPI, so a rank can report while the others hang.
"""

import contextlib
import faulthandler
import json
import os
import sys
import time
import traceback
import warnings
from collections.abc import Generator
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import pytest

from ..comm.runtime.failures import is_echo
from ..comm.runtime.launch import start_mpi
from ..comm.runtime.mpi import MPI
from . import options
from .job import SHOW_STACK, SOCKET, START, aborting_ranks, last_output, stack_file
from .outcomes import report_text
from .processes import end_with_parent

_SECONDS_TO_BE_KILLED = 2.0

# The controller selects the tests, and writes the reports. The last few are options of other plugins.
_OVERRIDES: dict[str, Any] = {
    "lf": False,
    "failedfirst": False,
    "cacheclear": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "maxfail": 0,
    "usepdb": False,
    "trace": False,
    "debug": None,
    "pastebin": None,
    "xmlpath": None,
    "log_file": os.devnull,
    "with_mpi": True,
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "cov_append": True,  # or a job would erase the coverage of those before it
    "htmlpath": None,
    "report_log": None,
}


class Worker:
    """The hooks of a rank."""

    is_hpcparallel_worker = True

    def __init__(self, controller: Connection, start: dict[str, Any], rank: int, stack: int) -> None:
        self._controller, self._start, self._rank, self._stack = controller, start, rank, stack
        self._files = set(map(Path, start["files"]))
        self._items: dict[str, pytest.Item] = {}
        self._is_echo = False
        self._coverage: Any = None
        self._pid = os.getpid()
        self._captures: list[int] = []

    def send(self, kind: str, **fields: Any) -> None:
        if os.getpid() != self._pid:  # a test forked, and its child came back into pytest
            os._exit(1)
        self._controller.send_bytes(json.dumps({"kind": kind, **fields}, default=str).encode())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        vars(early_config.known_args_namespace).update(_OVERRIDES)  # pytest-cov reads its options here
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._config = config
        vars(config.option).update(_OVERRIDES, basetemp=f"{self._start['basetemp']}/rank{self._rank}")
        config.args[:] = self._start["paths"]
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        plugins = session.config.pluginmanager
        for name in filter(plugins.has_plugin, ["lfplugin", "nfplugin"]):  # they write the cache
            plugins.unregister(name=name)
        if plugins.has_plugin("terminalreporter"):
            session.config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115
        faulthandler.enable(self._stack)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return (collection_path not in self._files and collection_path.is_file()) or None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[item.nodeid] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.send("not collected", nodeid=report.nodeid, text=report_text(report), skipped=report.skipped)

    def pytest_collection_finish(self) -> None:
        """Keep pytest-cov from combining and reporting. A rank only saves its data, for the controller."""
        plugins = self._config.pluginmanager
        plugin: Any = plugins.has_plugin("_cov") and plugins.unregister(name="_cov")
        if plugin and plugin.cov_controller:
            self._coverage = plugin.cov_controller.cov

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        start_mpi()  # not before, since a test module may set mpi4py.rc
        if MPI.COMM_WORLD.size != self._start["size"]:
            raise pytest.UsageError(f"mpiexec started a job of {MPI.COMM_WORLD.size} ranks.")
        selected = [item.nodeid for item in session.items if options.is_marked(item)]
        self._captures = self._capture_files()
        captures = [f"/proc/{self._pid}/fd/{file}" for file in self._captures]
        self.send("ready", collected=list(self._items), selected=selected, captures=captures)
        while order := json.loads(self._controller.recv_bytes()):
            item = self._items[order["test"]]
            # With the session as the next item, pytest tears down all but the session's fixtures.
            following = None if order["is_last"] else self._items.get(order["next"], session)
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            sys.stdout.flush()
            self.send("done")
        if self._coverage:
            self._coverage.stop()
            self._coverage.save()
        return True

    def _capture_files(self) -> list[int]:
        """Return the files in which pytest captures output. They outlast a crash, if held open."""
        if self._config.getoption("capture", None) != "fd":
            return []
        capture: Any = self._config.pluginmanager.get_plugin("capturemanager")
        capture.resume_global_capture()
        files = [os.dup(descriptor) for descriptor in (1, 2)]
        capture.suspend_global_capture()
        return files

    @contextlib.contextmanager
    def _stopping_after_abort(self) -> Generator[None]:
        """Wait to be killed if MPI_Abort has returned, as MPICH's may.

        Otherwise the test could pass, and pytest would clear the output that names the rank. The wait
        has an end, since the words may be those of a job that the test started.
        """
        try:
            yield
        finally:
            if self._captures and self._rank in aborting_ranks(last_output(self._captures[1])):
                time.sleep(_SECONDS_TO_BE_KILLED)

    # These wrappers come last, so that they end before pytest takes the captured output.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        with self._stopping_after_abort():
            return (yield)

    pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        options.skip_if_too_few(item, self._start["size"])
        with self._stopping_after_abort():
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        self._is_echo = call.excinfo is not None and is_echo(call.excinfo.value)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if type(report) is not pytest.TestReport and not report.failed:  # of subtests, only failures count
            return
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self.send("report", report=data | {"$report_type": "TestReport", "is_echo": self._is_echo})

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            found = warning_message
            category = found.category.__module__, found.category.__qualname__
            self.send("warning", warning=[str(found.message), *category, found.filename, found.lineno])

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.send("left", text=str(excinfo.getrepr(style="short")))

    def pytest_internalerror(self, excrepr: object) -> None:
        self.send("left", text=str(excrepr))


def main(folder: Path) -> None:
    end_with_parent()
    start = json.loads((folder / START).read_text())
    names = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID"
    rank = int(next(os.environ[name] for name in names if name in os.environ))
    stack = os.open(stack_file(folder, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stack)
    faulthandler.register(SHOW_STACK, stack)
    sys.path[:], sys.argv[1:] = start["sys_path"], start["arguments"]
    with Client(str(folder / SOCKET)) as controller:
        worker = Worker(controller, start, rank, stack)
        worker.send("hello", rank=rank, pid=os.getpid())
        try:
            pytest.main(start["arguments"], [*start["plugins"], worker])
        except BaseException:
            with contextlib.suppress(OSError):
                worker.send("left", text=traceback.format_exc())
            raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
