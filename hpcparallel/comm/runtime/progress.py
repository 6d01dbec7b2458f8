"""Waiting. Every wait keeps background work moving, can say what it waits for, and has a time limit."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol, TypeAlias

from ...errors import RankLeftError, WaitTimeoutError
from . import threads
from .liveness import ExitDetector
from .mpi import MPI
from .observers import TrafficCounter, observers
from .settings import longest_wait

Test: TypeAlias = Callable[[], object]
Latecomer: TypeAlias = Callable[[], int | None]
Step: TypeAlias = tuple[Test, Iterable[int]]
Steps: TypeAlias = Iterator[Step]
"""Work that can pause. It yields a test of what it waits for, and the ranks on which that depends."""

_READY: Step = (lambda: True), ()
_SPINS = range(1, 200)
_SPINS_BETWEEN_ADVANCES = 16
_MAX_ADVANCED_AT_ONCE = 64
_SECONDS_BEFORE_SLEEPING = 0.02
_MAX_SLEEP = 0.001
_SECONDS_BEFORE_NOTICE = 30.0
_SECONDS_BEFORE_ASKING = 0.5
_SECONDS_BETWEEN_INQUIRIES = 0.02
_SECONDS_FOR_LAST_MESSAGES = 1.0


class WaitContext(TrafficCounter, Protocol):
    """The part of a group's context that a wait needs."""

    rank: int
    comm: MPI.Intracomm
    recoveries: int

    def poll(self) -> None: ...

    def abandon(self, error: BaseException, what: object, *in_use: object) -> None: ...


class Background(Protocol):
    is_moving_data: bool

    def advance(self) -> object: ...


background: OrderedDict[Background, None] = OrderedDict()
"""The background work, which every wait advances in turn."""

lock = threading.RLock()
"""The lock on background work, which a wait in any thread may advance. It is never held while waiting."""

exit_detectors: list[ExitDetector] = []
"""The job's one detector, once `hp.world()` has made it."""


def wait_until(
    context: WaitContext,
    test: Test,
    what: object,
    peers: Iterable[int] = (),
    *,
    idle: bool = False,
    timeout: float | None = None,
    latecomer: Latecomer | None = None,
) -> None:
    """Wait until `test` passes, which any one of `peers` could bring about.

    An `idle` wait is for another rank to reach some point, so it may sleep. A wait for data must keep
    polling. For observers, `latecomer` says afterwards which rank came last.
    """
    if not observers:
        if not _spin(test):
            _Wait(context, what, peers, timeout).until(test, idle)
        return
    awaited = list(itertools.islice(peers, 2))
    latecomer = latecomer or (lambda: awaited[0] if len(awaited) == 1 else None)
    with contextlib.ExitStack() as watching:
        for observer in observers:
            watching.enter_context(observer.waiting(context, what, latecomer))
        if not _spin(test):
            _Wait(context, what, peers, timeout).until(test, idle)


def complete(
    context: WaitContext,
    request: MPI.Request,
    what: object,
    *buffers: object,
    idle: bool = False,
    timeout: float | None = None,
    latecomer: Latecomer | None = None,
) -> None:
    """Wait for an MPI collective. Pass the `buffers` of a reduction: mpi4py doesn't keep those alive."""
    try:
        wait_until(context, request.Test, what, idle=idle, timeout=timeout, latecomer=latecomer)
    except BaseException as error:
        context.abandon(error, what, request, buffers)
        raise


def run_to_completion(context: WaitContext, steps: Steps, what: object) -> None:
    try:
        for test, peers in steps:
            if observers or not test():
                wait_until(context, test, what, peers)
    except BaseException as error:
        context.abandon(error, what, steps)
        raise


def advance_background() -> None:
    with lock:
        for work in list(itertools.islice(background, _MAX_ADVANCED_AT_ONCE)):
            if work in background:
                background.move_to_end(work)
                work.advance()


class Task:
    """Steps that run in the background, whenever this rank waits for anything.

    A failure in the steps abandons the group, because a peer may be waiting for them. So does a wait that is
    interrupted or times out, if the task `is_collective`: the other ranks would go on to their next run.
    """

    is_moving_data = True

    def __init__(self, context: WaitContext, steps: Steps, what: object, is_collective: bool) -> None:
        self.done = False
        self.error: BaseException | None = None
        self.context, self.is_collective = context, is_collective
        self._steps, self._what = steps, what
        self._step, self._recoveries = _READY, context.recoveries
        with lock:
            background[self] = None
            self.advance()

    @property
    def is_current(self) -> bool:
        """Whether the group has not recovered since this began."""
        return self._recoveries == self.context.recoveries

    def advance(self) -> bool:
        """Take the steps that are ready, and return whether the task is done."""
        with lock:
            while not self.done and self._step[0]():
                self._take_a_step()
        return self.done

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the task is done. `timeout` applies to each step."""
        try:
            while not self.done:
                has_moved_on = functools.partial(self._is_past, self._step)
                wait_until(self.context, has_moved_on, self._what, self._step[1], timeout=timeout)
        except BaseException as error:
            if self.is_collective:
                self.context.abandon(error, self._what)
            raise
        if self.error:
            raise self.error

    def _is_past(self, step: Step) -> bool:
        return self.advance() or self._step is not step

    def _take_a_step(self) -> None:
        try:
            if (step := next(self._steps, None)) is not None:
                self._step = step
                return
        except BaseException as error:
            self.error, self.done = error, True
            del background[self]
            self.context.abandon(error, self._what, self._steps)
            if not isinstance(error, Exception):
                raise
        self.done, self._step = True, _READY  # the last step may hold a buffer or a tag
        background.pop(self, None)


def finish_collective_tasks(context: WaitContext) -> None:
    """Wait for the moves that a group's ranks have started together."""
    for task in _tasks_of(context):
        if task.is_collective:
            task.wait()


def drop_tasks(context: WaitContext, error: Exception) -> list[Task]:
    """End a group's tasks where they stand, so that a wait for one raises `error`. Return them."""
    with lock:
        for task in (tasks := _tasks_of(context)):
            task.done, task.error = True, error
            del background[task]
    return tasks


def _tasks_of(context: WaitContext) -> list[Task]:
    with lock:
        return [work for work in background if isinstance(work, Task) and work.context is context]


def _spin(test: Test) -> bool:
    for spin in _SPINS:
        if test():
            return True
        if background and not spin % _SPINS_BETWEEN_ADVANCES:
            advance_background()
    return False


class _Wait:
    def __init__(
        self, context: WaitContext, what: object, peers: Iterable[int], timeout: float | None
    ) -> None:
        self.context, self.what, self.peers, self.timeout = context, what, peers, timeout
        self.limit = longest_wait() if timeout is None else timeout
        self.next_notice = min(_SECONDS_BEFORE_NOTICE, self.limit / 2 if timeout is None else self.limit)
        self.next_inquiry = _SECONDS_BEFORE_ASKING
        self.gone: set[int] = set()

    def until(self, test: Test, idle: bool) -> None:
        threads.waiting.add(thread := threading.get_ident())
        try:
            self._poll(test, idle)
        finally:
            threads.waiting.discard(thread)

    def _poll(self, test: Test, idle: bool) -> None:
        start = time.monotonic()
        while True:
            advance_background()
            if test():
                return
            self.context.poll()
            waited = time.monotonic() - start
            self._check(waited)
            if idle and waited > _SECONDS_BEFORE_SLEEPING:
                rest(waited / 100)
            else:
                os.sched_yield()

    def _check(self, waited: float) -> None:
        if waited >= self.limit:
            raise timed_out(self.context, self.limit, self, is_setting=self.timeout is None)
        if waited >= self.next_notice:
            self.next_notice *= 4
            sys.stderr.write(f"hpcparallel: rank {self.context.rank} has waited {waited:.0f} s for {self}.\n")
        if waited >= self.next_inquiry and exit_detectors and self.context.comm:
            self._inquire(waited)

    def _inquire(self, waited: float) -> None:
        """Ask whether the peers have ended, one at a time.

        While any of them lives, the wait may still succeed.
        """
        peers = set(self.peers) - {self.context.rank}
        if peers and peers <= self.gone:
            raise RankLeftError(
                f"rank {self.context.rank} waits for {self}, "
                f"but {show_ranks(peers)} finished and left the job.\n"
                "Make sure that every send has its receive, and that no rank ends early."
            )
        self.next_inquiry = waited + _SECONDS_BETWEEN_INQUIRIES
        with lock:
            for peer in sorted(peers - self.gone):
                if not exit_detectors[0].has_ended(self.context.comm, peer):
                    return
                self.gone.add(peer)
        self.next_inquiry = waited + _SECONDS_FOR_LAST_MESSAGES

    def __str__(self) -> str:
        peers = list(self.peers)
        return f"{self.what} ({show_ranks(peers)})" if peers else str(self.what)


def timed_out(
    context: WaitContext, seconds: float, what: object, is_setting: bool = True
) -> WaitTimeoutError:
    remedy = "\nIf it is only slow, raise HPCPARALLEL_TIMEOUT." if is_setting else ""
    return WaitTimeoutError(f"rank {context.rank} timed out after {seconds:g} s waiting for {what}.{remedy}")


def poll_for(test: Test, seconds: float) -> bool:
    """Poll `test` for up to `seconds`, and return whether it passed. Unlike a wait, this never raises."""
    end = time.monotonic() + seconds
    while not test():
        if time.monotonic() > end:
            return False
        os.sched_yield()
    return True


def rest(seconds: float = _MAX_SLEEP) -> None:
    """Give up the core for a moment, unless data is on its way."""
    with lock:
        is_busy = any(work.is_moving_data for work in background)
    if is_busy:
        os.sched_yield()
    else:
        time.sleep(min(seconds, _MAX_SLEEP))


def show_ranks(ranks: Collection[int]) -> str:
    listed = [str(rank) for rank in sorted(ranks)]
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return f"rank{'s' * (len(listed) > 1)} {', '.join(listed[:8])}{more}"
