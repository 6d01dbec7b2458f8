"""The vote that opens every collective call, so that its ranks go on together or all raise.

A rank checks and allocates, then votes, and then moves data. A failure before the vote is raised on every
rank, and leaves the group usable. After the vote nothing should fail, and a failure abandons the group.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np
import xxhash

from ...dtypes import canonical
from ...errors import SECONDS_TO_SHARE_A_FAILURE, Error, MismatchError, RankLeftError
from . import control, failures
from .context import CommContext
from .mpi import MPI
from .observers import observers
from .progress import complete, show_ranks, wait_until

_WAITING_FOR = "the other ranks in "
_DISSENT = 2  # every fingerprint is odd, and 0 is for ranks that have left

Fingerprint = tuple[int, str]
"""A positive hash of a call, which is the same in every process, and the text that describes its wait."""


class Agreement(dict[str, Any]):
    """A call's signature: the arguments that must be the same on all ranks.

    The values must be hashable, and equal ones must print the same.

    The ranks vote at the end of its `with` block. The block may make other collective calls.
    """

    __slots__ = ("_action", "_call", "_context", "_patience", "_votes", "result")

    def __init__(self, context: CommContext, call: str, votes: bool, patience: float | None) -> None:
        self._context, self._call, self._votes, self._patience = context, call, votes, patience
        self._action: Callable[[], Any] | None = None

    def then(self, action: Callable[[], Any]) -> None:
        """Run `action` as soon as the ranks agree, with no gap for an interrupt, and store its `result`."""
        self._action = action

    def __enter__(self) -> Self:
        self._context.require_usable()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        action, self._action = self._action, None
        if error is None:
            self.result = agree(self._context, _fingerprint(self._call, *self.items()), action, self._votes)
        else:
            share_failure(self._context, self._call, error, self._votes, self._patience)


def check_collective(context: CommContext, call: str) -> Agreement:
    """Check and prepare a call in a `with` block, and fill in its signature. Collective.

    At the block's end, any rank's error is raised on all, as is a difference in the signatures. With
    HPCPARALLEL_CHECK=0 nothing is sent, and a rank raises only its own error.
    """
    return Agreement(context, call, context.checks, None)


def propagate_errors(context: CommContext, call: str, patience: float | None = None) -> Agreement:
    """Do the same as `check_collective`, but even with HPCPARALLEL_CHECK=0.

    Use it for I/O and callbacks, which can fail on one rank alone.

    A rank that failed waits at most `patience` seconds for the others, then abandons the group.
    """
    return Agreement(context, call, True, patience)


class guard_collective:
    """A `with` block around a call with several votes.

    A rank that fails between two of them reports its error in the next.

    Unlike `check_collective`, this adds no vote. So nothing may fail after the block's last one.
    """

    __slots__ = ("_call", "_context")

    def __init__(self, context: CommContext, call: str) -> None:
        self._context, self._call = context, call

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None:
            share_failure(self._context, self._call, error, self._context.checks)


def barrier(context: CommContext, call: str) -> None:
    agree(context, _fingerprint(call), None, True)


def fingerprint(call: str, signature: Mapping[str, Any]) -> Fingerprint:
    return _fingerprint(call, *signature.items())


def agree(context: CommContext, call: Fingerprint, action: Callable[[], Any] | None, votes: bool) -> Any:
    """Vote, and then return the result of `action`. Collective."""
    if context.refusal or context.limits_threads:
        context.require_usable()
    try:
        if votes and context.size > 1:
            _vote(context, call)
        return action() if action else None
    except BaseException as error:
        action = None  # or the group would keep its tensors for good, even if it never began
        context.abandon(error, call[1])
        raise


def agree_on_detail(
    context: CommContext, call: Fingerprint, detail: int, action: Callable[[], Any] | None = None
) -> bool:
    """Vote, and return whether all ranks also have the same `detail`. Only then run `action`. Collective.

    `detail` has up to 62 bits. Unlike a difference in the calls, one in it is no error.
    """
    if context.refusal or context.limits_threads:
        context.require_usable()
    try:
        is_alike = context.size == 1 or _vote(context, call, detail=detail)
        if is_alike and action:
            action()
        return is_alike
    except BaseException as error:
        action = None
        context.abandon(error, call[1])
        raise


def share_failure(
    context: CommContext, call: str, error: BaseException, votes: bool, patience: float | None = None
) -> None:
    """Join the other ranks' next vote with an error, which they then raise. Collective.

    This raises the error in the form that the ranks share, or returns if the caller is to raise its own.
    """
    if context.refusal or failures.is_shared(error, context) or isinstance(error, SystemExit | GeneratorExit):
        return
    is_interrupt, what = not isinstance(error, Exception), f"{_WAITING_FOR}{call}()"
    if not votes:
        # Bad arguments fail on every rank. An interrupt or a lack of memory hits only this rank, so the group
        # is abandoned.
        if is_interrupt or isinstance(error, MemoryError):
            context.abandon(error, what)
        return
    try:
        patience = SECONDS_TO_SHARE_A_FAILURE if is_interrupt else patience
        _vote(context, (_DISSENT, f"{what} that failed with {error!r}"), error, patience)
    except BaseException as raised:
        context.abandon(raised, what)
        if is_interrupt and failures.is_shared(raised, context):
            failures.mark_shared(error, context)
        elif not (context.refusal and isinstance(raised, Error)):  # its own error says more than a timeout
            raise


def leave(context: CommContext) -> tuple[MPI.Request, array.array[int]]:
    """Join the next vote as a rank that has ended. Once all ranks have ended, the result starts with 0."""
    if board := context.node.board:
        board.vote.arrive(_DISSENT)
    votes = array.array("q", (0, 0, 0, context.rank + 1, 0, 0, 0))
    return context.p2p_comm.Iallreduce(MPI.IN_PLACE, votes, MPI.MAX), votes


def _vote(
    context: CommContext,
    call: Fingerprint,
    error: BaseException | None = None,
    timeout: float | None = None,
    detail: int = 0,
) -> bool:
    """Vote, and raise on every rank unless all agree. Return whether their details are equal too.

    One small reduction tells every rank whether all make the same call, and whether one has failed or left.

    A group on one node first votes in shared memory, and needs the reduction only to learn what went wrong.
    """
    number, what = call
    if board := context.node.board:
        vote = board.vote
        if not vote.arrive(number ^ detail << 1) or observers:
            wait_until(context, vote.test, what, idle=True, timeout=timeout, latecomer=vote.latecomer)
        if vote.is_unanimous and not error:
            return True
    failed = context.size - context.rank if error else 0
    # For a trace, the highest of these says which rank came last.
    arrival = observers[0].now() // 1000 * context.size + context.rank if observers else 0
    votes = array.array("q", (number, ~number, failed, 0, detail, ~detail, arrival))
    request = context.p2p_comm.Iallreduce(MPI.IN_PLACE, votes, MPI.MAX)
    latecomer = functools.partial(_last_to_arrive, votes, context.size)
    complete(context, request, what, votes, idle=True, timeout=timeout, latecomer=latecomer)
    highest, lowest, failed, left, most, least, _ = votes
    if left:
        gone = RankLeftError(
            f"rank {left - 1} has finished and left the job, "
            f"but rank {context.rank} waits for it in {what.removeprefix(_WAITING_FOR)}.\n"
            "Every rank of a group must make each collective call."
        )
        _raise_shared(context, gone, error, context.rank)
    if failed:
        _raise_failure(context, context.size - failed, error)
    if highest != ~lowest:
        _raise_mismatch(context, what.removeprefix(_WAITING_FOR))
    return most == ~least


def _last_to_arrive(votes: array.array[int], size: int) -> int:
    return votes[-1] % size


def _raise_failure(context: CommContext, rank: int, own: BaseException | None) -> NoReturn:
    first = control.broadcast_json(context, own and rank == context.rank and failures.describe(own), rank)
    if isinstance(own, Error):
        _raise_shared(context, own, own.__cause__, rank)
    told, origin = (failures.describe(own), context.rank) if own else (first, rank)
    message, kind = f"On rank {origin}: {told['text']}", type(own) if isinstance(own, Exception) else None
    _raise_shared(context, failures.rebuild(told, message, theirs=kind), own, rank)


def _raise_mismatch(context: CommContext, text: str) -> NoReturn:
    callers: dict[str, list[int]] = {}
    for rank, call in enumerate(control.allgather_json(context, text[:2000])):
        callers.setdefault(call, []).append(rank)
    lines = "".join(f"  {show_ranks(ranks)}: {call}\n" for call, ranks in list(callers.items())[:4])
    remedy = "Make the same call, with the same arguments, on every rank."
    message = f"The ranks disagree about a collective call:\n{lines}{remedy}"
    _raise_shared(context, MismatchError(message), None, 0)


def _raise_shared(context: CommContext, error: Error, cause: BaseException | None, reporter: int) -> NoReturn:
    raise failures.mark_shared(failures.as_echo(error, context.rank != reporter), context) from cause


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return canonical(value) if isinstance(value, np.dtype) else value


@functools.lru_cache(maxsize=1024)
def _fingerprint(call: str, *signature: tuple[str, Any]) -> Fingerprint:
    text = f"{call}({', '.join(f'{name}={_plain(value)}' for name, value in signature)})"
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace")) >> 1 | 1, _WAITING_FOR + text
