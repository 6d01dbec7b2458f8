"""Ends a job so that one rank's exit never leaves the others waiting. Only `hp.world()` installs this."""

from __future__ import annotations

import array
import atexit
import os
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from ...errors import RankLeftError, Stopped
from . import progress
from .agreement import leave
from .context import abandoned, describe_loss, open_contexts
from .failures import is_echo
from .launchers import is_task_of_srun
from .liveness import ExitDetector
from .mpi import MPI, abort, before_abort
from .settings import longest_wait

# How long a rank that exits with a failure waits for the others to end by themselves.
_SECONDS_OF_GRACE = 3.0

exit_status = 0
"""The status with which this process is ending, as far as that can be known."""


def install() -> None:
    """Install the handlers for exceptions and exits, once. Collective over the job."""
    if progress.exit_detectors or MPI.COMM_WORLD.size == 1:
        return
    progress.exit_detectors.append(ExitDetector(MPI.COMM_WORLD.Dup()))
    previous, process = sys.excepthook, os.getpid()

    def report_and_abort(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if MPI.Is_finalized() or os.getpid() != process:
            previous(kind, error, trace)
            return
        if is_echo(error) or (before_abort and isinstance(error, RankLeftError)):
            time.sleep(1)  # by then the rank with the original error will be ending the job
        if previous is not sys.__excepthook__:
            previous(kind, error, trace)
        story = "".join(traceback.format_exception(kind, error, trace))
        abort(f"{story}hpcparallel: uncaught {kind.__name__} on rank {MPI.COMM_WORLD.rank}; ending the job.")

    sys.excepthook = report_and_abort
    sys.exit = exit_noting_status
    atexit.register(_leave)
    # If the user calls Finalize, MPI first deletes COMM_SELF's attributes, which runs this callback.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _leave()), True)


class _Exit(SystemExit):
    """A SystemExit that records its status when the interpreter reads it.

    Python doesn't tell exit handlers the status.
    """

    def __getattribute__(self, name: str) -> Any:
        global exit_status
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            exit_status = value if isinstance(value, int) else int(value is not None)
        return value


def exit_noting_status(status: Any = None, /) -> NoReturn:
    raise _Exit() if status is None else _Exit(status)


def _leave() -> None:
    """Wait until all ranks have ended, and tell any rank that waits for this one that it has left."""
    if not progress.exit_detectors or MPI.Is_finalized():
        return
    detector, rank = progress.exit_detectors.pop(), MPI.COMM_WORLD.rank
    failed = exit_status not in (0, Stopped.STATUS)
    status = exit_status % 256 if failed else 1
    start = time.monotonic()
    everyone = detector.comm.Ibarrier()
    if abandoned:
        _end_out_of_step(everyone, status)
    votes = {context: leave(context) for context in open_contexts if context.checks}

    farewell = f"hpcparallel: rank {rank} exited with status {exit_status}; ending the job."

    def all_have_left() -> bool:
        if failed and time.monotonic() - start > _SECONDS_OF_GRACE:
            abort(farewell, status)
        detector.answer()
        for context, (request, result) in list(votes.items()):
            if request.Test() and votes.pop(context) and result[0]:
                if failed:
                    abort(farewell, status)
                votes[context] = leave(context)
        return everyone.Test() and not votes

    _wait_without_limit(all_have_left)
    _wait_without_limit(detector.is_settled)
    totals = array.array("q", (sum(context.undelivered for context in open_contexts), bool(exit_status)))
    last = detector.comm.Iallreduce(MPI.IN_PLACE, totals)
    _wait_without_limit(lambda: detector.is_settled() and last.Test())
    lost, failing_ranks = totals
    if lost > 0 and not failing_ranks and rank == 0:
        abort(f"hpcparallel: {describe_loss(lost)}")
    for context in open_contexts:
        for tidy in context.at_close:
            tidy()


def _end_out_of_step(everyone: MPI.Request, status: int) -> NoReturn:
    """Abort the job, because MPI can't be finalized while a call is half done."""
    start, seconds = time.monotonic(), _SECONDS_OF_GRACE
    if exit_status == Stopped.STATUS:
        # Slurm reports an abort as a kill, so there a job is requeued only if each rank ends by itself.
        status, seconds = Stopped.STATUS, longest_wait() if is_task_of_srun() else 0
    _wait_without_limit(lambda: everyone.Test() or time.monotonic() - start > seconds)
    abort(
        f"hpcparallel: rank {MPI.COMM_WORLD.rank} ended in the middle of a collective call; ending the job.",
        status,
        through_mpi=not (status == Stopped.STATUS and is_task_of_srun() and everyone.Test()),
    )


def _wait_without_limit(test: Callable[[], bool]) -> None:
    """Wait until `test` passes. There is no time limit, because other ranks may have days of work left."""
    while not test():
        progress.advance_background()
        progress.rest()
