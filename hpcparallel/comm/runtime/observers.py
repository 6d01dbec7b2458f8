"""The hook that sees every byte that moves, and every wait."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol


class Traffic(NamedTuple):
    """The bytes sent to and received from each rank of the group.

    Those of an MPI collective may be listed under `EVERYONE`.
    """

    sent: Mapping[int, int]
    received: Mapping[int, int]
    data_received: int
    """The bytes received, less those of the runtime's own bookkeeping."""
    is_data: bool = True
    senders: tuple[int, ...] = ()
    """The ranks that `EVERYONE` stands for in the data that is received. This rank may be among them."""


EVERYONE = -1


class TrafficCounter(Protocol):
    bytes_received: int


class Observer:
    def moved(self, context: Any, what: object, traffic: Traffic) -> None:
        """Take note of bytes that have left or arrived."""

    def waiting(
        self, context: Any, what: object, latecomer: Callable[[], int | None]
    ) -> AbstractContextManager[object]:
        """Return a context manager that is entered for each wait, even one that ends at once.

        Once the wait has succeeded, `latecomer` gives the rank that it was for, if that is known.
        """
        return nullcontext()

    def now(self) -> int:
        """Return the nanoseconds on a clock that the ranks share, or 0 if there is none."""
        return 0


observers: list[Observer] = []


def data_traffic(
    sent: Mapping[int, int], received: Mapping[int, int], senders: tuple[int, ...] = ()
) -> Traffic:
    return Traffic(sent, received, sum(received.values()), True, senders)


def bookkeeping(sent: Mapping[int, int], received: Mapping[int, int]) -> Traffic:
    return Traffic(sent, received, 0, False)


def record(context: TrafficCounter, what: object, traffic: Traffic) -> None:
    context.bytes_received += traffic.data_received
    for observer in observers:
        observer.moved(context, what, traffic)


def record_message(context: TrafficCounter, peer: int, sent: int, received: int) -> None:
    """Record one envelope. Building its `Traffic` takes time, so that is done only if there are observers."""
    if observers:
        record(context, "a message", data_traffic({peer: sent}, {peer: received}))
    else:
        context.bytes_received += received
