"""Running one test in a job, and making one outcome of the ranks' reports."""

import math
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import pytest

from ..comm.runtime.progress import show_ranks
from .job import Job, JobError

Phase = Literal["setup", "call", "teardown"]
_PHASES: tuple[Phase, ...] = ("setup", "call", "teardown")

# Once a rank has left a test, the others may wait for it for ever. This is how long they get to catch up.
_SECONDS_AFTER_A_FAILURE = 2.0
_SECONDS_AFTER_A_SKIP = 5.0


class Outcome:
    """The reports of one test from all the ranks of a job."""

    def __init__(self, item: pytest.Item, size: int) -> None:
        self._item, self._size = item, size
        self._reports: dict[Phase, dict[int, pytest.TestReport]] = {phase: {} for phase in _PHASES}
        self._errors: dict[Phase, str] = {}
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        self._last_output: list[tuple[str, str]] = []
        self._warnings: dict[tuple[Any, ...], None] = {}
        self._done: set[int] = set()

    @property
    def is_finished(self) -> bool:
        """Whether all ranks got to the end of the test."""
        return len(self._done) == self._size

    @property
    def is_in_step(self) -> bool:
        """Whether the job can take another test. After a failure, messages may be left over."""
        kinds = [{_kind(report) for report in reports.values()} for reports in self._reports.values()]
        return self.is_finished and all(len(found) <= 1 and "failed" not in found for found in kinds)

    def add_error(self, phase: Phase, text: str) -> None:
        self._errors.setdefault(phase, text)

    def add_time(self, phase: Phase, seconds: float) -> None:
        self._seconds[phase] += seconds

    def skip(self, reason: str) -> None:
        path, line, _ = self._item.location
        report = self._new_report("setup", "skipped", (path, (line or 0) + 1, reason))
        self._reports["setup"] = dict.fromkeys(range(self._size), report)

    def gather(self, job: Job, limit: float) -> None:
        """Take in reports until all ranks have finished the test, or it is clear that they won't."""
        start = time.monotonic()
        try:
            while not self.is_finished:
                if received := job.receive(min(start + limit, self._patience())):
                    self._add(*received)
                    continue
                if self._patience() == math.inf:
                    late = set(range(self._size)) - self._done
                    raise JobError(
                        f"Timeout: {show_ranks(late)} did not finish within the time limit of {limit:g} s.\n"
                        f"If the test is only slow, raise --mpi-timeout.\n{job.stacks(late)}"
                    )
                break
        except JobError as error:
            self.add_error(phase := self._open_phase(error.ranks), str(error))
            if not self._reports[phase]:
                self.add_time(phase, time.monotonic() - start)
        for rank in sorted(set(range(self._size)) - self._done):
            for stream, text in job.unreported_output(rank).items():
                self._last_output.append(
                    (f"Captured {stream} {self._open_phase([rank])} (rank {rank})", text)
                )

    def _add(self, rank: int, message: dict[str, Any]) -> None:
        config = self._item.config
        if message["kind"] == "done":
            self._done.add(rank)
        elif message["kind"] == "warning":
            self._warnings[tuple(message["warning"])] = None
        elif message["kind"] == "report":
            report = config.hook.pytest_report_from_serializable(config=config, data=message["report"])
            report.arrived = time.monotonic()
            if isinstance(report.longrepr, list):
                report.longrepr = tuple(report.longrepr)
            self._reports[report.when].setdefault(rank, report)  # a subtest's failure comes first

    def _open_phase(self, ranks: Sequence[int]) -> Phase:
        """Return the first phase that one of `ranks` hasn't finished. No ranks means all."""
        ranks, setups = ranks or range(self._size), self._reports["setup"]
        if any(rank not in setups for rank in ranks):
            return "setup"
        is_calling = any(setups[rank].passed and rank not in self._reports["call"] for rank in ranks)
        return "call" if is_calling else "teardown"

    def _patience(self) -> float:
        """Return when to give up on the ranks that haven't followed one that failed or skipped."""
        deadline = math.inf
        for reports in self._reports.values():
            kinds = {_kind(report) for report in reports.values()}
            if len(reports) == self._size and len(kinds) == 1 and reports is not self._reports["teardown"]:
                continue
            for report in reports.values():
                if _kind(report) not in ("passed", "xpassed"):
                    seconds = (
                        _SECONDS_AFTER_A_SKIP if _kind(report) == "skipped" else _SECONDS_AFTER_A_FAILURE
                    )
                    deadline = min(deadline, report.arrived + seconds)
        return deadline

    def log(self) -> None:
        """Pass a report of each phase to pytest."""
        hook = self._item.ihook
        setup = self._merge("setup")
        hook.pytest_runtest_logreport(report=setup)
        if setup.passed and (self._reports["call"] or "call" in self._errors):
            hook.pytest_runtest_logreport(report=self._merge("call"))
        hook.pytest_runtest_logreport(report=self._merge("teardown"))
        for text, module, name, filename, line in self._warnings:
            category = getattr(sys.modules.get(module), name, None)
            if not (isinstance(category, type) and issubclass(category, Warning)):
                category = type(name, (Warning,), {})
            warning = warnings.WarningMessage(text, category, filename, line)
            hook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": warning,
                    "when": "runtest",
                    "nodeid": self._item.nodeid,
                    "location": None,
                }
            )

    def _merge(self, phase: Phase) -> pytest.TestReport:
        reports = self._reports[phase]
        by_kind: dict[str, dict[int, pytest.TestReport]] = {}
        for rank, report in reports.items():
            by_kind.setdefault(_kind(report), {})[rank] = report
        error = self._errors.get(phase)
        if "failed" in by_kind:
            merged = self._like(phase, self._blame(by_kind["failed"], error))
        elif error:
            merged = self._new_report(phase, "failed", error)
        elif 0 < len(skipped := by_kind.get("skipped", {})) < self._size:
            reason = report_text(next(iter(skipped.values())))
            others = show_ranks(set(range(self._size)) - set(skipped))
            text = f"Only {show_ranks(skipped)} skipped the test, not {others}. Skip on all ranks or none."
            merged = self._new_report(phase, "failed", f"{text}\n{reason}")
        elif reports:
            kind = next(kind for kind in ("xfailed", "xpassed", "skipped", "passed") if kind in by_kind)
            merged = self._like(phase, by_kind[kind][min(by_kind[kind])])
        else:
            merged = self._new_report(phase, "passed", None)
        merged.duration = self._seconds[phase] + max((each.duration for each in reports.values()), default=0)
        merged.sections = self._sections(phase)
        return merged

    def _blame(self, failed: dict[int, pytest.TestReport], error: str | None) -> pytest.TestReport:
        """Return the report of the first rank to fail, with its number and the other ranks' failures."""
        # An echo is an error that hpcparallel passed on from another rank.
        alike: dict[tuple[bool, str], list[int]] = {}
        for rank in sorted(failed, key=lambda rank: failed[rank].is_echo):
            alike.setdefault((failed[rank].is_echo, _crash(failed[rank])), []).append(rank)
        first, *others = alike.values()
        notes = [f"On {show_ranks(ranks)}: {_crash(failed[ranks[0]])}" for ranks in others]
        if waiting := set(range(self._size)) - self._done - set(failed):
            notes.append(f"The job was ended before {show_ranks(waiting)} had finished the test.")
        notes += [error] if error else []
        report, title = failed[first[0]], f"failed on {show_ranks(first)} of {self._size}"
        longrepr: Any = report.longrepr
        if getattr(longrepr, "reprcrash", None):
            longrepr.reprcrash.message = f"[{show_ranks(first)}] {longrepr.reprcrash.message}"
            longrepr.addsection(title, "\n".join([f"The traceback is that of rank {first[0]}.", *notes]))
        else:
            report.longrepr = "\n".join([f"[{show_ranks(first)}] {report.longreprtext}", *notes])
        return report

    def _sections(self, phase: Phase) -> list[tuple[str, str]]:
        """Return the output of all ranks. A rank's report also has the output of its earlier phases."""
        latest: dict[int, pytest.TestReport] = {}
        for earlier in _PHASES[: _PHASES.index(phase) + 1]:
            latest |= self._reports[earlier]
        sections = [
            (f"{title} (rank {rank})", text)
            for rank in sorted(latest)
            for title, text in latest[rank].sections
        ]
        return sections + self._last_output

    def _like(self, phase: Phase, report: pytest.TestReport) -> pytest.TestReport:
        extra = {"wasxfail": report.wasxfail} if hasattr(report, "wasxfail") else {}
        merged = self._new_report(phase, report.outcome, report.longrepr, **extra)
        merged.start, merged.stop = report.start, report.stop
        merged.user_properties = [(name, value) for name, value in report.user_properties]
        return merged

    def _new_report(self, phase: Phase, outcome: Any, longrepr: Any, **extra: Any) -> pytest.TestReport:
        item, now = self._item, time.time()
        keywords: Any = dict.fromkeys(item.keywords, 1)
        return pytest.TestReport(
            item.nodeid, item.location, keywords, outcome, longrepr, phase, start=now, stop=now, **extra
        )


def report_text(report: pytest.TestReport | pytest.CollectReport) -> str:
    """Return the reason for a skip, or the traceback of a failure."""
    return report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext


def _kind(report: pytest.TestReport) -> str:
    """Return the outcome. A strict xfail that passes fails the test, but not if another rank failed in it."""
    if hasattr(report, "wasxfail") or str(report.longrepr).startswith("[XPASS(strict)]"):
        return "xfailed" if report.skipped else "xpassed"
    return report.outcome


def _crash(report: pytest.TestReport) -> str:
    return str(getattr(report.longrepr, "reprcrash", None) or report.longreprtext)
