"""Finds out that a particular rank has ended.

A rank that has waited a while for another sends it one question. That rank answers only when it ends. So a
healthy job pays nothing, and no rank ever writes to all the others.
"""

from __future__ import annotations

from collections.abc import Collection

from .mpi import MPI

_QUESTION, _ANSWER = 0, 1


class ExitDetector:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self._asked: set[int] = set()
        self._gone: set[int] = set()
        self._unanswered: list[int] = []
        self._sends: list[MPI.Request] = []

    def has_ended(self, comm: MPI.Comm, peer: int) -> bool:
        """Return whether this rank of `comm` is known to have ended. The first call for a rank asks it."""
        (rank,) = translate((peer,), comm, self.comm)
        if rank not in self._asked and rank != MPI.UNDEFINED:
            self._asked.add(rank)
            self._sends.append(self.comm.Issend(b"", rank, _QUESTION))
        self.listen()
        return rank in self._gone

    def listen(self) -> None:
        status = MPI.Status()
        while message := self.comm.Improbe(status=status):
            message.Recv(bytearray())
            if status.tag == _ANSWER:
                self._gone.add(status.source)
            else:
                self._unanswered.append(status.source)

    def answer(self) -> None:
        """Tell those who asked that this rank has ended."""
        self.listen()
        while self._unanswered:
            self._sends.append(self.comm.Issend(b"", self._unanswered.pop(), _ANSWER))

    def is_settled(self) -> bool:
        """Return whether all that this rank sent has been read."""
        self.listen()
        return MPI.Request.Testall(self._sends)


def translate(ranks: Collection[int], source: MPI.Comm, target: MPI.Comm) -> list[int]:
    """Translate ranks of `source` into ranks of `target`, with MPI.UNDEFINED for those that it lacks."""
    theirs, ours = source.Get_group(), target.Get_group()
    try:
        return theirs.Translate_ranks(list(ranks), ours)
    finally:
        theirs.Free()
        ours.Free()
