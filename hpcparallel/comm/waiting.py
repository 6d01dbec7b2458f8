"""The one way to wait: it keeps background work moving, says what it waits for, and ends."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import Protocol, TypeAlias

from ..errors import RankLeftError, WaitTimeoutError
from .mpi import MPI
from .roll_call import RollCall
from .settings import longest_wait

Test: TypeAlias = Callable[[], object]
Steps: TypeAlias = Iterator[tuple[Test, int]]
"""Work that can pause: it yields a test of what it waits for, and the rank on which that depends."""

_SPINS = range(200)
_SECONDS_BEFORE_SLEEPING = 0.02
_LONGEST_SLEEP = 0.001
_SECONDS_BEFORE_NOTICE = 30.0
_SECONDS_BETWEEN_ROLL_CALLS = 0.5


class Background(Protocol):
    is_moving_data: bool

    def advance(self) -> object: ...


background: dict[Background, None] = {}
"""What every wait advances, in order."""

abandoned: list[object] = []
"""Waits that were given up. MPI may still use their buffers, and other ranks may still wait for them."""

roll_calls: list[RollCall] = []
"""The job's roll call, once `hp.world()` has made it."""


def wait_until(
    test: Test,
    what: object,
    comm: MPI.Comm,
    peers: Collection[int] = (),
    *,
    idle: bool = False,
    timeout: float | None = None,
) -> None:
    """Wait for something that any one of `peers` could bring about.

    An `idle` wait is for another rank to get somewhere. It sleeps, where one for data must keep polling.
    """
    for _ in _SPINS:
        if test():
            return
        if background:
            advance_background()
    _Wait(what, comm, peers, timeout).until(test, idle)


def complete(
    request: MPI.Request,
    what: object,
    comm: MPI.Comm,
    *buffers: object,
    idle: bool = False,
    timeout: float | None = None,
) -> None:
    """Wait for a collective call. Pass the `buffers` of an Iallreduce: mpi4py doesn't keep those alive."""
    try:
        wait_until(request.Test, what, comm, idle=idle, timeout=timeout)
    except BaseException:
        abandoned.append((request, buffers))
        raise


def assemble_ranks(what: object, comm: MPI.Comm) -> None:
    """Wait until all ranks are here, after which a blocking call can't hang.

    mpi4py frees the counts of an Iallgatherv or Ireduce_scatter while MPI may still read them, so those
    calls must block.
    """
    complete(comm.Ibarrier(), what, comm)


def drive(steps: Steps, what: object, comm: MPI.Comm) -> None:
    """Run `steps` to their end."""
    try:
        for test, peer in steps:
            if not test():
                wait_until(test, what, comm, (peer,))
    except BaseException:
        abandoned.append(steps)
        raise


def advance_background() -> None:
    for work in tuple(background):
        work.advance()


class Task:
    """Runs `steps` in the background, whenever this rank waits for anything."""

    is_moving_data = True

    def __init__(self, steps: Steps, what: object, comm: MPI.Comm) -> None:
        self.comm, self.done = comm, False
        self._steps, self._what = steps, what
        self._step: tuple[Test, int] | None = None
        self._error: Exception | None = None
        background[self] = None
        self.advance()

    def advance(self) -> None:
        try:
            while not self.done and (self._step is None or self._step[0]()):
                self._step = next(self._steps, None)
                self.done = self._step is None
        except Exception as error:  # it belongs to whoever waits for this task
            self._error, self.done = error, True
            abandoned.append(self._steps)
        if self.done:
            background.pop(self, None)

    def wait(self) -> None:
        while not self.done and (step := self._step):
            wait_until(lambda: self.done or self._step is not step, self._what, self.comm, (step[1],))
        if self._error:
            raise self._error


class _Wait:
    def __init__(self, what: object, comm: MPI.Comm, peers: Collection[int], timeout: float | None) -> None:
        self.what, self.comm, self.peers, self.timeout = what, comm, peers, timeout
        self.limit = longest_wait() if timeout is None else timeout
        self.next_notice = min(_SECONDS_BEFORE_NOTICE, self.limit / 2 if timeout is None else self.limit)
        self.next_roll_call = _SECONDS_BETWEEN_ROLL_CALLS
        self.times_gone = 0

    def until(self, test: Test, idle: bool) -> None:
        start = time.monotonic()
        while True:
            advance_background()
            if test():
                return
            waited = time.monotonic() - start
            self._check(waited)
            if idle and waited > _SECONDS_BEFORE_SLEEPING:
                rest(waited / 100)
            else:
                os.sched_yield()

    def _check(self, waited: float) -> None:
        if waited >= self.limit:
            remedy = "\nIf it is only slow, raise HPCPARALLEL_TIMEOUT." if self.timeout is None else ""
            raise WaitTimeoutError(
                f"{self._rank()} timed out after {self.limit:g} s waiting for {self}.{remedy}"
            )
        if waited >= self.next_notice:
            self.next_notice *= 4
            sys.stderr.write(f"hpcparallel: {self._rank()} has waited {waited:.0f} s for {self}.\n")
        if waited >= self.next_roll_call and self.peers and roll_calls:
            self.next_roll_call = waited + _SECONDS_BETWEEN_ROLL_CALLS
            self.times_gone += roll_calls[0].all_gone(self.comm, self.peers)
            if self.times_gone > 2:  # its last messages have had time to arrive
                raise RankLeftError(
                    f"{self._rank()} waits for {self}, "
                    f"but {show_ranks(self.peers)} finished and left the job.\n"
                    "Make sure that every send has its receive, and that no rank ends early."
                )

    def _rank(self) -> str:
        return f"rank {self.comm.rank}"

    def __str__(self) -> str:
        return f"{self.what} ({show_ranks(self.peers)})" if self.peers else str(self.what)


def rest(seconds: float = _LONGEST_SLEEP) -> None:
    """Give up the core for a moment, unless data is on its way."""
    if any(work.is_moving_data for work in background):
        os.sched_yield()
    else:
        time.sleep(min(seconds, _LONGEST_SLEEP))


def show_ranks(ranks: Collection[int]) -> str:
    listed = [str(rank) for rank in sorted(ranks)]
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return f"rank{'s' * (len(listed) > 1)} {', '.join(listed[:8])}{more}"
