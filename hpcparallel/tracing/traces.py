"""Starts and ends a trace."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

from ..comm import Group, as_group, broadcast_json, propagate_errors
from ..comm.runtime import mpi
from ..comm.runtime.agreement import barrier
from ..comm.runtime.failures import is_shared
from ..errors import ArgumentError, StorageError
from ..layout.shapes import whole_number
from ..report.pictures import check_picture_path
from ..storage.filesystem import locks
from ..storage.filesystem.paths import PathLike, as_path, translate_os_errors
from . import calls
from .clock import shared_origin
from .merging import finish
from .parts import TraceSettings, holds_only_parts
from .recorder import Recorder
from .timeline import write_placeholder

# Perfetto opens a trace of this many events, which is about 500 MB, in a browser.
_EVENTS_IN_ALL = 2_000_000
_FEWEST_EVENTS = 1000


def trace(
    path: PathLike,
    *,
    plot: PathLike | None = None,
    group: Group | None = None,
    max_events: int | None = None,
    quiet: bool = False,
) -> AbstractContextManager[None]:
    """Trace the calls within a `with` block, and write a timeline that Perfetto opens.

    Collective. At the end, a summary goes to standard error. If the block or the job fails, what was traced
    is kept.

    Parameters
    ----------
    path : str or os.PathLike
        The file for the timeline, in Chrome's trace format. All ranks must see its folder.
    plot : str or os.PathLike, optional
        A file for a picture of the timeline and the traffic: .png, .svg or .pdf. It needs the `plot` extra.
    group : Group, optional
        The ranks that are traced, in the calls of any group. The default is `hp.world()`.
    max_events : int, optional
        The most events of a rank in the timeline, which keeps its first and its last. The summary counts all.
        The default is a share of 2 million, and at least 1,000.
    quiet : bool, default False
        Whether to leave out the summary.

    Returns
    -------
    context manager

    Examples
    --------
    >>> with hp.trace("trace.json"):
    ...     t = hp.ones((4, 4), hp.Layout(world.mesh("x"), "x"))
    ...     total = (t + t.T).sum()
    """
    return _tracing(as_group(group), path, plot, max_events, quiet)


@contextlib.contextmanager
def _tracing(
    group: Group, path: PathLike, plot: PathLike | None, max_events: int | None, quiet: bool
) -> Iterator[None]:
    running, is_together = RunningTrace(group, path, plot, max_events, quiet), True
    try:
        yield
    except BaseException as error:
        is_together = is_shared(error, group.context)
        raise
    finally:
        running.end(is_together and not group.context.refusal)


class RunningTrace:
    """A trace that has begun. Making one is collective."""

    def __init__(
        self, group: Group, path: PathLike, plot: PathLike | None, max_events: int | None, quiet: bool
    ) -> None:
        self._context, self._process, self._owner = group.context, os.getpid(), contextlib.ExitStack()
        with contextlib.ExitStack() as undoing:
            undoing.callback(self._owner.close)
            with propagate_errors(group.context, "trace") as agreement:
                path, plot = as_path(path), None if plot is None else as_path(plot)
                if max_events is None:
                    max_events = max(_FEWEST_EVENTS, _EVENTS_IN_ALL // group.size)
                agreement.update(path=path, plot=plot, max_events=whole_number(max_events, "max_events", 2))
            folder = broadcast_json(group.context, os.getcwd())  # the script may leave it
            places = os.path.join(folder, path), plot and os.path.join(folder, plot)
            self.settings = TraceSettings(
                *places, bool(quiet), group.size, agreement["max_events"], time.time_ns()
            )
            with propagate_errors(group.context, "trace"), translate_os_errors("write", path):
                if group.rank == 0:
                    self._claim()
            origin = shared_origin(group)
            with propagate_errors(group.context, "trace"), translate_os_errors("write", self.settings.folder):
                self._recorder = Recorder(self.settings, group.context, origin)
                undoing.callback(self._recorder.close)
            undoing.pop_all()
        mpi.before_abort.append(self._save_alone)
        calls.add(self._recorder)

    def _claim(self) -> None:
        """Check the paths, and make an empty folder for the parts that no other trace is using."""
        settings, folder = self.settings, self.settings.folder
        if settings.plot:
            check_picture_path(settings.plot)
            if os.path.realpath(settings.plot) == os.path.realpath(settings.path):
                raise ArgumentError(f"The trace and its plot are both {settings.path}. Give each a file.")
        if folder.exists():
            if not holds_only_parts(folder):
                raise StorageError(
                    f"{folder} is not from a trace, which needs that name.\nChoose another file."
                )
            if (owner := folder / "owner").exists() and locks.is_free(str(owner)) is False:
                raise StorageError(
                    f"Another trace is being written to {settings.path}.\nChoose another file."
                )
        write_placeholder(settings.path)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        self._owner.callback(locks.close, fd := locks.open_to_lock(str(folder / "owner"), os.O_CREAT))
        locks.try_lock(fd)
        settings.write()

    def stop(self) -> None:
        """End this rank's part. Not collective. Safe to repeat."""
        calls.remove(self._recorder)
        if self._process == os.getpid():
            self._recorder.close()
            self._owner.close()

    def end(self, is_together: bool) -> None:
        """Stop, and write the trace. Collective if the ranks are together. Otherwise any may write it."""
        self.stop()
        if self._process == os.getpid():
            self.write(is_together)

    def write(self, is_together: bool) -> None:
        try:
            if is_together:
                barrier(self._context, "the end of trace")
                self.finish_on_first_rank()
                mpi.before_abort.remove(self._save_alone)
                barrier(self._context, "the end of trace")
        finally:
            if self._save_alone in mpi.before_abort:
                self._save_alone()

    def finish_on_first_rank(self) -> None:
        """Write the trace, once all ranks have stopped."""
        if self._context.rank == 0 and self._process == os.getpid():
            finish(self.settings, is_over=True)

    def _save_alone(self) -> None:
        mpi.before_abort.remove(self._save_alone)
        self.stop()
        finish(self.settings)
