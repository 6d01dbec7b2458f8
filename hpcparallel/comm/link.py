"""A group's private communicators, and the agreement that opens every collective call."""

from __future__ import annotations

import array
import functools
import json
from collections.abc import Sequence
from types import TracebackType
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np
import xxhash

from ..dtypes import Array
from ..errors import ArgumentError, Error, LayoutError, MismatchError, RankLeftError, WaitTimeoutError
from ..layout import Layout
from ..layout.layout import as_layout
from ..layout.moves import Lines
from ..layout.shapes import whole_number
from . import failures
from .mpi import MPI
from .settings import longest_wait, switch
from .waiting import complete, show_ranks

Facts: TypeAlias = dict[str, Any]
"""What all ranks must pass alike. Values are hashable, and equal ones print the same."""

# Tags on `Link.post`. MPI promises 32,768.
ENVELOPE_TAG, SLOT_FREE_TAG = 0, 1
STREAM_TAGS = range(2, 16384)
PAYLOAD_TAGS = range(16384, 32768)

_MOST_SUBCOMMUNICATORS = 16

open_links: dict[Link, None] = {}


class Link:
    """`comm` carries collective calls. `post` carries what ranks send each other at times of their own."""

    def __init__(self, parent: MPI.Intracomm) -> None:
        self.rank, self.size = parent.rank, parent.size
        self.comm, request = parent.Idup()
        complete(request, "the other ranks to make the group", parent, idle=True)
        self.post = self.comm.Dup()
        self.bytes_received = 0
        self.undelivered = 0  # values put into this group's channels, less those taken out, by this rank
        self.unusable = ""
        self.checks = True
        self._streams = 0
        self._lines: dict[Lines, MPI.Intracomm] = {}
        self._whole_line: Lines | None = None  # the last one seen: small moves can't afford to work it out
        open_links[self] = None
        with self.agreeing("Group") as settings:
            longest_wait()
            settings.update(
                {name: switch(name) for name in ("HPCPARALLEL_CHECK", "HPCPARALLEL_SHARED_MEMORY")}
            )
        self.checks, self.shares_memory = settings.values()

    def agreeing(self, call: str) -> Agreement:
        """Validate a call in a `with` block, and fill in the facts that it yields. Collective.

        At the block's end, any rank's error is raised on all, as is a difference in the facts. With
        HPCPARALLEL_CHECK=0 nothing is sent, and a rank raises only its own error.
        """
        return Agreement(self, call, self.checks, None)

    def sharing_errors(self, call: str, patience: float | None = None) -> Agreement:
        """Like `agreeing`, but never skipped: for I/O and callbacks, which can fail on one rank alone.

        A rank that failed waits at most `patience` seconds for the others, then raises alone.
        """
        return Agreement(self, call, True, patience)

    def barrier(self, call: str) -> None:
        self.vote(call, {})

    def vote(
        self, call: str, facts: Facts, error: Exception | None = None, timeout: float | None = None
    ) -> None:
        """One small reduction tells every rank whether all agree, and whether one failed or has left."""
        self.require_usable()
        fingerprint, text = _fingerprint(call, *facts.items())
        failed = self.size - self.rank if error else 0
        votes = array.array("q", (fingerprint, ~fingerprint, failed, 0))
        request = self.comm.Iallreduce(MPI.IN_PLACE, votes, MPI.MAX)
        try:
            complete(
                request,
                f"{text} that failed with {error!r}" if error else text,
                self.comm,
                votes,
                idle=True,
                timeout=timeout,
            )
        except BaseException:
            self.unusable = f"This rank gave up waiting in {call}, so the group's ranks are out of step."
            raise
        highest, lowest, failed, left = votes
        if left:
            self._raise_shared(
                RankLeftError(
                    f"rank {left - 1} has finished and left the job, "
                    f"but rank {self.rank} waits for it in {call}.\n"
                    "Every rank of a group must make each collective call."
                ),
                error,
                reporter=self.rank,
            )
        if failed:
            self._raise_failure(self.size - failed, error)
        if highest != ~lowest:
            self._raise_mismatch(text.removeprefix(_WAITING_FOR))

    def leave(self) -> tuple[MPI.Request, array.array[int]]:
        """Join the next vote as a rank that has ended. Once all have, the result starts with 0."""
        votes = array.array("q", (0, 0, 0, self.rank + 1))
        return self.comm.Iallreduce(MPI.IN_PLACE, votes, MPI.MAX), votes

    def require_usable(self) -> None:
        if self.unusable:
            raise ArgumentError(self.unusable)

    def _raise_failure(self, rank: int, own: Exception | None) -> NoReturn:
        first = self.broadcast_json(own and rank == self.rank and failures.describe(own), rank)
        if isinstance(own, Error):
            self._raise_shared(own, own.__cause__, rank)
        told, origin = (failures.describe(own), self.rank) if own else (first, rank)
        message, kind = f"On rank {origin}: {told['text']}", type(own) if own else None
        self._raise_shared(failures.rebuild(told, message, theirs=kind), own, rank)

    def _raise_mismatch(self, text: str) -> NoReturn:
        callers: dict[str, list[int]] = {}
        for rank, call in enumerate(self.allgather_json(text[:2000])):
            callers.setdefault(call, []).append(rank)
        lines = "".join(f"  {show_ranks(ranks)}: {call}\n" for call, ranks in list(callers.items())[:4])
        remedy = "Make the same call, with the same arguments, on every rank."
        message = f"The ranks disagree about a collective call:\n{lines}{remedy}"
        self._raise_shared(MismatchError(message), None, 0)

    def _raise_shared(self, error: Error, cause: BaseException | None, reporter: int) -> NoReturn:
        error.__dict__["_is_echo"] = self.rank != reporter
        error.__dict__.setdefault("_shared_by", set()).add(id(self))
        raise error from cause

    def has_shared(self, error: BaseException) -> bool:
        """Whether every rank of the group raised this error together."""
        return id(self) in getattr(error, "_shared_by", ())

    def broadcast_bytes(self, data: bytes, root: int) -> bytearray:
        """Collective. For what is small: most fits in the first message, with its length."""
        first = bytearray(512)
        room = len(first) - 8
        if self.rank == root:
            first[: 8 + min(len(data), room)] = len(data).to_bytes(8, "little") + data[:room]
        complete(self.comm.Ibcast(first, root), "a broadcast", self.comm)
        length = int.from_bytes(first[:8], "little")
        if length <= room:
            return first[8 : 8 + length]
        whole = bytearray(data if self.rank == root else length)
        complete(self.comm.Ibcast(whole, root), "a broadcast", self.comm)
        return whole

    def broadcast_json(self, value: Any, root: int = 0) -> Any:
        return json.loads(
            self.broadcast_bytes(json.dumps(value).encode() if self.rank == root else b"", root)
        )

    def allgather_numbers(self, *numbers: int) -> Array:
        """Collective. A row for each rank."""
        rows = np.empty((self.size, len(numbers)), np.int64)
        complete(self.comm.Iallgather(np.array(numbers, np.int64), rows), "an allgather", self.comm)
        return rows

    def alltoall_numbers(self, numbers: Sequence[int]) -> list[int]:
        """Collective. Give each rank one number, and get one from each."""
        received = np.empty(self.size, np.int64)
        complete(self.comm.Ialltoall(np.array(numbers, np.int64), received), "an alltoall", self.comm)
        return received.tolist()

    def allgather_json(self, value: Any) -> list[Any]:
        mine = json.dumps(value).encode() + b","
        lengths = self.allgather_numbers(len(mine))[:, 0].tolist()
        joined = bytearray(sum(lengths))
        self.comm.Allgatherv(mine, [joined, lengths])  # all ranks are here, so it may block
        return list(json.loads(b"[" + joined[:-1] + b"]"))

    def add_up(self, numbers: Array) -> Array:
        """Collective. The sum over all ranks of a few integers."""
        total = np.empty_like(numbers)
        complete(self.comm.Iallreduce(numbers, total), "a sum", self.comm, numbers, total)
        return total

    def new_stream(self) -> int:
        """Collective. A number that no other halo or channel of the group has."""
        self._streams += 1
        return self._streams

    def along(self, lines: Lines) -> MPI.Intracomm:
        """Collective. The communicator of this rank's line, or COMM_NULL outside the mesh."""
        if lines is self._whole_line:
            return self.comm
        if lines.length == self.size and lines.mesh.ranks == range(self.size):
            self._whole_line = lines
            return self.comm
        comm = self._lines.pop(lines, None)
        if comm is None:
            self.barrier("a new sub-communicator")  # Split blocks, and would not advance messages
            comm = self.split(lines.through(self.rank))
            if len(self._lines) == _MOST_SUBCOMMUNICATORS:
                self._lines.pop(next(iter(self._lines))).free()
        self._lines[lines] = comm
        return comm

    def split(self, ranks: Sequence[int]) -> MPI.Intracomm:
        """Collective. A communicator of `ranks` in that order, or COMM_NULL on a rank that isn't listed."""
        colour, key = (ranks[0], ranks.index(self.rank)) if self.rank in ranks else (MPI.UNDEFINED, 0)
        return cast("MPI.Intracomm", self.comm.Split(colour, key))

    def member(self, rank: Any, role: str) -> int:
        """`rank` as an int, if the group has it."""
        number = rank if type(rank) is int else whole_number(rank, role, least=None)
        if not 0 <= number < self.size:
            raise ArgumentError(f"{role} is {number}, but the group has ranks 0 to {self.size - 1}.")
        return number

    def fitting(self, layout: Any) -> Layout:
        """`layout`, if the group has all its ranks."""
        if as_layout(layout).mesh.highest_rank >= self.size:
            raise LayoutError(
                f"{layout!r} uses rank {layout.mesh.highest_rank}, but the group has {self.size} ranks.\n"
                'Start more ranks, or make a mesh that fits with group.mesh("x").'
            )
        return layout  # type: ignore[no-any-return]

    def close(self) -> None:
        del open_links[self]
        self.unusable = "The group has been closed."
        for comm in (*self._lines.values(), self.post, self.comm):
            comm.free()
        self._lines.clear()


class Agreement:
    __slots__ = ("_call", "_facts", "_link", "_patience", "_votes")

    def __init__(self, link: Link, call: str, votes: bool, patience: float | None) -> None:
        self._link, self._call, self._votes, self._patience = link, call, votes, patience

    def __enter__(self) -> Facts:
        self._link.require_usable()
        self._facts: Facts = {}
        return self._facts

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        link = self._link
        if error is None:
            if self._votes:
                link.vote(self._call, self._facts)
        elif self._votes and isinstance(error, Exception) and not (link.unusable or link.has_shared(error)):
            try:
                link.vote(self._call, {}, error, self._patience)
            except WaitTimeoutError:
                if not link.unusable:
                    raise


_WAITING_FOR = "the other ranks in "


@functools.lru_cache(maxsize=1024)
def _fingerprint(call: str, *facts: tuple[str, Any]) -> tuple[int, str]:
    """A positive hash that is the same in every process, and the words for a wait."""
    text = f"{call}({', '.join(f'{name}={value}' for name, value in facts)})"
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace")) >> 1 | 1, _WAITING_FOR + text
