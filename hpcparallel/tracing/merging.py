"""Turns the ranks' parts into the trace. It needs no MPI, so a failing rank or a later process can do it."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from typing import TextIO

from ..comm.runtime.settings import longest_wait
from ..errors import Error
from ..storage.filesystem import locks
from .parts import TraceSettings, folder_of, has_ended, holds_only_parts, warn
from .picture import draw_trace
from .summary import TraceSummary
from .timeline import write_timeline


def merge(settings: TraceSettings, report: TextIO | None, until: int = 1) -> None:
    """Write the timeline and the picture from the parts as they stand. The summary goes to `report`.

    The trace ends with its last event, but no sooner than `until`.
    """
    summary = TraceSummary(settings, until)
    write_timeline(settings, summary.end)
    if report:
        summary.show(report)
    if settings.plot:
        draw_trace(summary, settings.plot)


def finish(settings: TraceSettings, is_over: bool = False) -> None:
    """Merge the parts, unless another process has and there may still be more to come.

    Once the trace `is_over`, or all ranks have ended their parts, this also removes them. It never raises, as
    a trace is not worth a job.
    """
    try:
        with _merging_alone(settings) as is_first:
            is_over = is_over or all(has_ended(settings, rank) for rank in range(settings.ranks))
            if is_first or is_over:
                merge(settings, sys.stderr if is_first and not settings.quiet else None)
            if is_over:
                (settings.folder / "job.json").unlink()
        if is_over:
            shutil.rmtree(settings.folder, ignore_errors=True)
    except (OSError, Error) as error:
        if (settings.folder / "job.json").exists():  # or else another rank has done it all
            warn(
                f"{settings.path} may be incomplete: {error} To try again: hpcparallel trace {settings.path}"
            )


def finish_after_job(path: str) -> None:
    """Merge what the ranks of a job that was ended have left, if anything."""
    folder = folder_of(path)
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
        stack.callback(locks.close, owner := locks.open_to_lock(str(folder / "owner")))
        if locks.lock_soon(owner) is False:  # a launcher may return before its ranks have died
            return  # it is another job's
        stack.close()
        if (folder / "job.json").exists():
            finish(TraceSettings.read(path), is_over=True)
        elif holds_only_parts(folder):
            shutil.rmtree(folder)


@contextlib.contextmanager
def _merging_alone(settings: TraceSettings) -> Iterator[bool]:
    """Wait for any other process that is merging, and yield whether none has done so before."""
    fd = locks.open_to_lock(str(settings.folder / "job.json"))
    try:
        locks.lock_soon(fd, longest_wait())
        os.stat(settings.folder / "job.json")  # the holder may have finished the trace
        is_first = not (marker := settings.folder / "merged").exists()
        with contextlib.suppress(OSError):
            marker.touch()
        yield is_first
    finally:
        locks.close(fd)
