"""A cache for values that differ greatly in size."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

BYTES_IN_A_WEIGHT = 64


class WeightedCache:
    """A cache that drops the least recently used values once there are too many, or they weigh too much."""

    def __init__(self, most_weight: int, most_entries: int = 256) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._room, self._most_entries = most_weight, most_entries

    def get(self, key: Hashable) -> Any:
        """Return the value for `key`, or None."""
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def add(self, key: Hashable, value: Any, weight: int) -> None:
        self._entries[key] = value, weight
        self._room -= weight
        while len(self._entries) > self._most_entries or (self._room < 0 and len(self._entries) > 1):
            self._room += self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        self._room += sum(weight for _, weight in self._entries.values())
        self._entries.clear()
