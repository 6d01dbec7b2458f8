"""The pytest that the user starts. It runs unmarked tests itself, and hands the others to MPI jobs."""

import contextlib
import sys
import time
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ..comm.runtime.progress import show_ranks
from ..errors import LaunchError
from . import options
from .job import Job, JobError
from .outcomes import Outcome
from .processes import Launcher, find_launchers
from .selection import COLLECTED_AS, RankSelection, RemoteTest

# A short limit for each test shouldn't fail a job that is slow to import its modules.
_LEAST_SECONDS_TO_START = 60.0
_SECONDS_TO_END_EARLY = 5.0


class Controller:
    """The hooks of that process. There is one job for each rank count, and a new one after a failure."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._selection = config, RankSelection(config)
        self._sys_path = list(sys.path)
        self._launchers: dict[int, Launcher] = {}
        self._jobs: dict[int, Job] = {}
        self._failed_starts: dict[int, str] = {}
        self._known: set[str] = set()
        self._reported_strays: set[tuple[str, int]] = set()
        self._last: dict[int | None, pytest.Item] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        self._selection.take_sizes_from_arguments()
        return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._known.add(item.nodeid)
        item.stash[COLLECTED_AS] = item.nodeid

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        self._selection.expand(items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._last = {_size_of(item): item for item in session.items}
        for item in filter(_size_of, session.items):
            options.time_limit(item)
        if (sizes := list(filter(None, self._last))) and not self._config.option.collectonly:
            try:
                self._launchers = find_launchers(sizes)
            except LaunchError as error:
                raise pytest.UsageError(f"The tests marked mpi can't be started. {error}") from None
        try:
            return (yield)
        except (session.Failed, session.Interrupted):  # as with -x: let the ranks tear their fixtures down
            for size in list(self._jobs):
                with contextlib.suppress(JobError):
                    self._finish(size, _SECONDS_TO_END_EARLY)
            raise
        finally:
            while self._jobs:
                self._jobs.popitem()[1].kill()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        """Tear down the fixtures that pytest keeps for the next test, if that runs elsewhere."""
        try:
            return (yield)
        finally:
            if isinstance(nextitem, RemoteTest):
                kept: Any = None if item is self._last.get(None) else item.session
                item.session._setupstate.teardown_exact(kept)

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Leave the timer of pytest-timeout to the ranks. Here it would end the whole session."""
        return isinstance(item, RemoteTest) or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not isinstance(item, RemoteTest):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        outcome = Outcome(item, item.size)
        is_last = nextitem is None or item is self._last.get(item.size)
        try:
            job = self._job_for(item, outcome)
        except JobError as error:
            outcome.add_error("setup", str(error))
        else:
            self._run(job, item, nextitem, is_last, outcome)
        for size in [size for size in self._jobs if nextitem is None or (is_last and size == item.size)]:
            try:
                self._finish(size, self._seconds_to_start())
            except JobError as error:
                outcome.add_error("teardown", str(error))
        outcome.log()
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run(self, job: Job, test: RemoteTest, following: Any, is_last: bool, outcome: Outcome) -> None:
        if _lacking(job, test):
            _explain_absence(job, test, outcome)
            return
        is_here = _size_of(following) == job.size and not _lacking(job, following)
        job.send({"test": test.id_on_ranks, "next": is_here and following.id_on_ranks, "is_last": is_last})
        outcome.gather(job, options.time_limit(test))
        if not outcome.is_finished:
            self._jobs.pop(job.size).kill()
        elif not outcome.is_in_step:
            with contextlib.suppress(JobError):
                self._finish(job.size, _SECONDS_TO_END_EARLY)

    def _seconds_to_start(self) -> float:
        return max(_LEAST_SECONDS_TO_START, options.default_time_limit(self._config))

    def _finish(self, size: int, seconds: float) -> None:
        try:
            self._jobs[size].finish(seconds)
        finally:
            self._jobs.pop(size).kill()

    def _job_for(self, test: RemoteTest, outcome: Outcome) -> Job:
        """Return the job of the test's size, and start it if need be. One that can't start isn't retried."""
        size, began = test.size, time.monotonic()
        if size in self._failed_starts:
            raise JobError(self._failed_starts[size])
        if size in self._jobs:
            return self._jobs[size]
        shows_output = self._config.getoption("capture", "no") in ("no", "tee-sys")
        start = self._start_of(test)
        self._jobs[size] = job = Job(
            self._launchers[size], start, self._config.invocation_params.dir, shows_output
        )
        try:
            job.wait_until_ready(self._seconds_to_start())
        except JobError as error:
            problems = "".join(f"\n{text}" for _, text, _ in _collection_problems(job, ""))
            self._failed_starts[size] = f"The job of {size} ranks did not start. {error}{problems}"
            self._jobs.pop(size).kill()
            raise JobError(self._failed_starts[size]) from None
        outcome.add_time("setup", time.monotonic() - began)
        self._report_strays(job, test)
        return job

    def _start_of(self, test: RemoteTest) -> dict[str, Any]:
        """Return what a worker needs to collect the tests as this process did."""
        config: Any = self._config
        plugins = config.invocation_params.plugins or ()
        return {
            "size": test.size,
            "arguments": list(map(str, config.invocation_params.args)),
            "plugins": [plugin for plugin in plugins if isinstance(plugin, str)],
            "paths": config.args,
            "files": list({str(item.path) for item in test.session.items if _size_of(item) == test.size}),
            "sys_path": self._sys_path,
            "basetemp": str(config._tmp_path_factory.mktemp(f"ranks{test.size}-")),
        }

    def _report_strays(self, job: Job, test: RemoteTest) -> None:
        """Fail the tests that only the ranks collected, which would otherwise vanish without a word."""
        strays: dict[str, list[int]] = {}
        for number, rank in job.ranks.items():
            for nodeid in rank.selected:
                if nodeid not in self._known and (nodeid, job.size) not in self._reported_strays:
                    strays.setdefault(nodeid, []).append(number)
        for nodeid, ranks in strays.items():
            self._reported_strays.add((nodeid, job.size))
            text = (
                f"This test was collected on {show_ranks(ranks)} of {job.size}, but not outside the job.\n"
                f"{options.COLLECT_ALIKE}"
            )
            test.ihook.pytest_collectreport(report=pytest.CollectReport(nodeid, "failed", text, []))


def _size_of(item: pytest.Item | None) -> int | None:
    return item.size if isinstance(item, RemoteTest) else None


def _lacking(job: Job, test: RemoteTest) -> list[int]:
    return [number for number, rank in job.ranks.items() if test.id_on_ranks not in rank.collected]


def _collection_problems(job: Job, nodeid: str) -> Iterator[tuple[int, str, bool]]:
    """Yield the errors and skips that kept a test from being collected, or all of them for the id ""."""
    for number, rank in sorted(job.ranks.items()):
        for problem in rank.not_collected:
            if not nodeid or nodeid.startswith((f"{problem['nodeid']}::", f"{problem['nodeid']}/")):
                yield number, problem["text"], problem["skipped"]


def _explain_absence(job: Job, test: RemoteTest, outcome: Outcome) -> None:
    problems = list(_collection_problems(job, test.id_on_ranks))
    if sum(is_skip for _, _, is_skip in problems) == job.size:
        outcome.skip(problems[0][1])
        return
    text = f"The ranks collected different tests: {show_ranks(_lacking(job, test))} did not collect this one."
    cause = f"On rank {problems[0][0]}:\n{problems[0][1]}" if problems else options.COLLECT_ALIKE
    outcome.add_error("call", f"{text}\n{cause}")
