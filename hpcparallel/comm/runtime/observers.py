"""The hook that sees every byte that moves, and every wait."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol


class Traffic(NamedTuple):
    """The bytes sent to and received from each rank of the group.

    Those of an MPI collective may be listed under `EVERYONE`.
    """

    sent: Mapping[int, int]
    received: Mapping[int, int]
    data_received: int
    """The bytes received, less those of the runtime's own bookkeeping."""


EVERYONE = -1


class TrafficCounter(Protocol):
    bytes_received: int


class Observer(Protocol):
    def moved(self, context: TrafficCounter, what: object, traffic: Traffic) -> None:
        """Take note of bytes that have left or arrived."""

    def waiting(self, context: TrafficCounter, what: object) -> AbstractContextManager[object]:
        """Return a context manager that is entered for each wait, even one that ends at once."""


observers: list[Observer] = []


def data_traffic(sent: Mapping[int, int], received: Mapping[int, int]) -> Traffic:
    return Traffic(sent, received, sum(received.values()))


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
