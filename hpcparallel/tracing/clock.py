"""One clock for all ranks."""

import time

from ..comm import Group

_ROUND_TRIPS = 8


def shared_origin(group: Group) -> int:
    """Return what this rank's `time.monotonic_ns` showed as rank 0 made this call. Collective.

    The ranks that know it double in each round, as each tells another.
    """
    origin = time.monotonic_ns()
    with Group(group.context.comm) as private:  # these messages must not meet the user's
        for distance in (1 << power for power in range((group.size - 1).bit_length())):
            if group.rank < distance and group.rank + distance < group.size:
                _tell(private, group.rank + distance, origin)
            elif distance <= group.rank < 2 * distance:
                origin = _ask(private, group.rank - distance)
    return origin


def _tell(group: Group, peer: int, origin: int) -> None:
    for _ in range(_ROUND_TRIPS):
        group.recv(peer)
        group.send((time.monotonic_ns(), origin), peer)


def _ask(group: Group, peer: int) -> int:
    """Return the peer's origin on this rank's clock, within half of the shortest round trip."""
    trips = []
    for _ in range(_ROUND_TRIPS):
        asked = time.monotonic_ns()
        group.send(None, peer)
        theirs, origin = group.recv(peer)
        answered = time.monotonic_ns()
        # On one node the clock is the same, and an estimate would only add an error.
        ahead = 0 if asked <= theirs <= answered else (asked + answered) // 2 - theirs
        trips.append((answered - asked, int(origin + ahead)))
    return min(trips)[1]
