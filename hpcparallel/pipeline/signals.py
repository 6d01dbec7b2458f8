"""The signals with which a scheduler announces that time is up."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..comm import CommContext, allreduce_ints
from ..comm.messaging.channel import write_off_undelivered
from ..comm.runtime import lifecycle
from ..comm.runtime.context import abandoned
from ..comm.runtime.failures import is_shared
from ..errors import Stopped
from ..report import log

# A scheduler signals one process after another, so a subprocess may die before its rank is told.
_SECONDS_FOR_A_LATE_SIGNAL = 0.25

_previous: dict[int, Any] = {}
_received: list[int] = []
_forking = threading.local()


@contextlib.contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Make SIGUSR1 and SIGTERM call `stop` within the block. Python allows that only in the main thread."""

    def handle(number: int, _: object) -> None:
        _received.append(number)
        stop()

    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as restoring:
        if is_main and not _previous:
            restoring.callback(_previous.clear)
            restoring.callback(_received.clear)
        for number in (signal.SIGUSR1, signal.SIGTERM) if is_main else ():
            # A handler that a C library installed is reported as None, and can't be put back.
            previous = signal.signal(number, handle) or signal.SIG_DFL
            _previous.setdefault(number, previous)
            restoring.callback(signal.signal, number, previous)
        yield


@contextlib.contextmanager
def stopping_on_failure(context: CommContext, what: str, speaks: bool) -> Iterator[None]:
    """Treat a failure after a signal as a stop, as the signal may have killed a subprocess. Collective.

    The block must end in a vote. A failure that has another cause will happen again in the next run.
    """
    try:
        yield
    except Exception as error:
        if _previous and not _received:
            time.sleep(_SECONDS_FOR_A_LATE_SIGNAL)
        is_in_step = not context.refusal and (context.size == 1 or is_shared(error, context))
        if is_in_step:
            write_off_undelivered(context)
        if not (allreduce_ints(context, np.array([len(_received)]))[0] if is_in_step else _received):
            raise
        message = f"stopped in {what}, which the next run repeats, as it failed after a signal: {error}"
        if speaks or not is_in_step:
            log(message)
        if abandoned:  # the job will be aborted, which needs the exit status
            lifecycle.exit_status = Stopped.STATUS
        raise Stopped(message) from error


def _hold_term() -> None:
    """Block SIGTERM during a fork.

    Python drops a signal that reaches a child before it has run its fork hooks, as the SIGTERM of a
    multiprocessing Pool often does.
    """
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _release_term() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _let_term_end_the_child() -> None:
    """Restore the SIGTERM handler in a child, because a multiprocessing Pool ends its workers with it.

    SIGUSR1 keeps our handler, so that the workers can finish the step.
    """
    if _previous:
        signal.signal(signal.SIGTERM, _previous.get(signal.SIGTERM, signal.SIG_DFL))
    _previous.clear()
    _received.clear()
    _release_term()


os.register_at_fork(before=_hold_term, after_in_parent=_release_term, after_in_child=_let_term_end_the_child)
