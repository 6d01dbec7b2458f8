"""The state of a thread's fused call, and the notes that `explain` collects."""

import threading
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from ..comm import Group
from ..tensor.lost_writes import user_frame


@dataclass(slots=True)
class Activity:
    """What a call has done in one group. It is the same on all its ranks."""

    values: int = 0
    """How many collective values it has made, which numbers them."""
    since_vote: float = 0
    """The weight of its operations since the ranks last looked for values to store."""
    has_thin_values: bool = False
    used_up: int = 0
    """The number of the last value at a time when the ranks agreed that none was still referred to."""


class Scope:
    """One call of a fused function, with all that it calls."""

    def __init__(self) -> None:
        self.deferred = current.deferred
        self.groups: dict[Group, Activity] = defaultdict(Activity)
        self.has_returned = False


class ThreadState(threading.local):
    scope: Scope | None = None
    notes: Counter[tuple[str, str]] | None = None
    """While a call is explained: how often each place did what."""

    def __init__(self) -> None:
        self.deferred: list[weakref.ref[Any]] = []
        """The values that may not have been computed yet. Some may be left from a call that raised."""
        self.names: list[tuple[str, object]] = []

    def note(self, text: str) -> None:
        if self.notes is None:
            return
        frame = user_frame()
        place = f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
        self.notes["at the return" if self.scope and self.scope.has_returned else place, text] += 1

    def name_of(self, link: object) -> str:
        """Return the name of the argument whose tensor has this link."""
        return next((name for name, each in self.names if link and each is link), "a tensor")


current = ThreadState()
