"""How a job ends, so that one rank's end never leaves the others waiting. Guests install none of this."""

from __future__ import annotations

import atexit
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from ..errors import Stopped
from . import waiting
from .link import open_links
from .messages import discard_arrivals
from .mpi import MPI
from .roll_call import RollCall

# How long a rank that exits with a failure waits for the others to end by themselves.
_SECONDS_OF_GRACE = 3.0
_SECONDS_TO_FORWARD_OUTPUT = 0.2

_exit_status = 0


def install() -> None:
    """Collective over the job, once."""
    if waiting.roll_calls or MPI.COMM_WORLD.size == 1:
        return
    waiting.roll_calls.append(RollCall(MPI.COMM_WORLD.Dup()))
    previous = sys.excepthook

    def report_and_abort(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if MPI.Is_finalized():
            previous(kind, error, trace)
            return
        if is_echo(error):
            time.sleep(1)  # the rank that has the whole story will have ended the job by then
        if previous is not sys.__excepthook__:
            previous(kind, error, trace)
        story = "".join(traceback.format_exception(kind, error, trace))
        abort(f"{story}hpcparallel: uncaught {kind.__name__} on rank {MPI.COMM_WORLD.rank}; ending the job.")

    sys.excepthook = report_and_abort
    sys.exit = _exit
    atexit.register(_leave)
    # MPI deletes COMM_SELF's attributes first thing in a Finalize that the user calls.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _leave()), True)


def is_echo(error: BaseException) -> bool:
    """Whether another rank raised the same error, and is the one to report it."""
    return bool(getattr(error, "_is_echo", False))


def abort(message: str, status: int = 1) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.write(message + "\n")
        sys.stderr.flush()
        time.sleep(_SECONDS_TO_FORWARD_OUTPUT)
    finally:
        MPI.COMM_WORLD.Abort(status)


class _Exit(SystemExit):
    """Python tells exit handlers nothing of the status, so this notes it when the interpreter asks."""

    @property
    def code(self) -> Any:  # type: ignore[override]
        global _exit_status
        code = self.args[0]
        if sys._getframe().f_back is None:
            _exit_status = code if isinstance(code, int) else int(code is not None)
        return code


def _exit(status: Any = None, /) -> NoReturn:
    raise _Exit(status)


def _leave() -> None:
    """Stay until all ranks have ended, telling any that waits for this one that it has left."""
    if not waiting.roll_calls or MPI.Is_finalized():
        return
    roll_call, rank = waiting.roll_calls.pop(), MPI.COMM_WORLD.rank
    failed = _exit_status not in (0, Stopped.STATUS)
    status = _exit_status % 256 if failed else 1
    if waiting.abandoned:
        abort(f"hpcparallel: rank {rank} ended in the middle of a collective call; ending the job.", status)
    start = time.monotonic()
    everyone = roll_call.comm.Ibarrier()
    votes = {link: link.leave() for link in open_links if link.checks}

    def all_have_left() -> bool:
        if failed and time.monotonic() - start > _SECONDS_OF_GRACE:
            abort(f"hpcparallel: rank {rank} exited with status {_exit_status}; ending the job.", status)
        roll_call.answer()
        for link, (request, result) in list(votes.items()):
            if request.Test() and votes.pop(link) and result[0]:
                if failed:
                    abort(
                        f"hpcparallel: rank {rank} exited with status {_exit_status}; ending the job.", status
                    )
                votes[link] = link.leave()
        return everyone.Test() and not votes

    _linger(all_have_left)
    _linger(roll_call.is_settled)
    last = roll_call.comm.Ibarrier()
    _linger(lambda: roll_call.is_settled() and last.Test())
    discard_arrivals()


def _linger(test: Callable[[], bool]) -> None:
    """No time limit applies: other ranks may have days of work left."""
    while not test():
        waiting.advance_background()
        waiting.rest()
