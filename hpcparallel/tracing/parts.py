"""The folder in which each rank writes its part of a trace, and the files in it.

`job.json` has the settings. `RANK.keys` lists, one a line, the places at which the rank has counted
something. `RANK.bin` has a header, the bytes received from other ranks, the totals of each key, and then the
events. It is written in place and has a fixed limit, so it is always whole and current. Rank 0 holds a lock
on `owner` while it traces, and `merged` says that a summary has been printed.
"""

import contextlib
import json
import os
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ..dtypes import Array
from ..report import one_line

MAX_KEYS = 10_000
MAX_BANDS = 64
"""The traffic and the picture have at most this many rows. In a larger job, a row is a band of ranks."""

NOBODY = -1
EVENT = np.dtype(
    [(name, "<i8") for name in ("number", "start", "duration", "waited", "brief", "sent", "received")]
    + [(name, "<i4") for name in ("key", "parent", "thread", "failed", "peer")]
)
"""`brief` is the waiting that has no event of its own. A running call has a negative `duration`: `~time`,
of the time that the calls within it have taken."""
_EVENT = struct.Struct("<7q5i")
_HEADER = struct.Struct("<q")  # the time at which the rank ended its part, or 0
_TOTALS = struct.Struct("<4q")
_TRAFFIC_AT = _HEADER.size
_EVENTS_READ_TOGETHER = 1 << 12


class Key(NamedTuple):
    """What is counted: a "call", a "move" that nobody asked for, a "wait", or a rank that was "late"."""

    kind: str
    name: str
    path: str
    line: int
    code: str
    detail: str | int = ""


@dataclass(slots=True)
class Totals:
    """The sums for a key. They count every call, also those that the timeline has no room for."""

    count: int = 0
    time: int = 0
    waited: int = 0
    received: int = 0


@dataclass(frozen=True)
class TraceSettings:
    path: str
    plot: str | None
    quiet: bool
    ranks: int
    max_events: int
    started: int
    """The time of day, in nanoseconds."""

    @property
    def folder(self) -> Path:
        return folder_of(self.path)

    @property
    def band(self) -> int:
        """The number of ranks in a band."""
        return -(-self.ranks // MAX_BANDS)

    @property
    def bands(self) -> int:
        return -(-self.ranks // self.band)

    @property
    def totals_at(self) -> int:
        return _TRAFFIC_AT + 8 * MAX_BANDS

    @property
    def events_at(self) -> int:
        # Past MAX_KEYS, each kind has one more key for all else, and each rank one for being late.
        return self.totals_at + _TOTALS.size * (MAX_KEYS + 3 + self.ranks)

    def write(self) -> None:
        (self.folder / "job.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: str) -> Self:
        return cls(**json.loads((folder_of(path) / "job.json").read_text()) | {"path": path})


def folder_of(path: str) -> Path:
    return Path(f"{path}.parts")


def holds_only_parts(folder: Path) -> bool:
    return all(re.fullmatch(r"\d+\.(bin|keys)|job\.json|owner|merged", name) for name in os.listdir(folder))


class PartWriter:
    """Writes one rank's part. After a failure it says so and writes no more, so that the job goes on."""

    def __init__(self, settings: TraceSettings, rank: int) -> None:
        self._settings, self._keys_end = settings, 0
        self._totals_at, self._events_at = settings.totals_at, settings.events_at
        self._files = {
            suffix: os.open(settings.folder / f"{rank}.{suffix}", os.O_WRONLY | os.O_CREAT, 0o666)
            for suffix in ("keys", "bin")
        }
        os.ftruncate(self._files["bin"], self._events_at)

    def add_key(self, key: Key) -> None:
        self._write("keys", text := f"{json.dumps(key)}\n".encode(), self._keys_end)
        self._keys_end += len(text)

    def set_totals(self, key: int, totals: Totals) -> None:
        row = _TOTALS.pack(totals.count, totals.time, totals.waited, totals.received)
        self._write("bin", row, self._totals_at + key * len(row))

    def set_traffic(self, received: Array) -> None:
        self._write("bin", received.tobytes(), _TRAFFIC_AT)

    def set_event(self, number: int, *fields: int) -> None:
        """Write an event. The first half of the room keeps the first ones, and the rest the latest."""
        first, latest = self._halves()
        slot = number if number < first else first + (number - first) % latest
        self._write("bin", _EVENT.pack(number, *fields), self._events_at + slot * _EVENT.size)

    def is_kept(self, number: int, count: int) -> bool:
        """Return whether an event is still there, once there have been `count`."""
        first, latest = self._halves()
        return number < first or count - number <= latest

    def close(self, now: int) -> None:
        self._write("bin", _HEADER.pack(max(now, 1)), 0)
        self._close()

    def _halves(self) -> tuple[int, int]:
        most = self._settings.max_events
        return most // 2, most - most // 2

    def _write(self, suffix: str, data: bytes, offset: int) -> None:
        try:
            if self._files:
                os.pwrite(self._files[suffix], data, offset)
        except OSError as error:
            self._close()
            warn(f"this rank's part of {self._settings.path} ends here: {error.strerror}.")

    def _close(self) -> None:
        while self._files:
            try:
                os.close(self._files.popitem()[1])
            except OSError as error:  # NFS reports a failed write only now
                warn(f"this rank's part of {self._settings.path} may be incomplete: {error.strerror}.")


def warn(message: str) -> None:
    """Print a warning. One from `warnings` could be turned into an error, on one rank alone."""
    print(f"hpcparallel: warning: {one_line(message)}", file=sys.stderr, flush=True)


class Part:
    """One rank's part, as it stands now. It may still be growing."""

    def __init__(self, settings: TraceSettings, rank: int) -> None:
        self.rank, self._path, self._events_at = rank, settings.folder / f"{rank}.bin", settings.events_at
        self.keys: list[Key] = []
        with contextlib.suppress(ValueError, TypeError):  # a node that crashed may have left half a line
            for line in self._path.with_suffix(".keys").read_bytes().splitlines():
                self.keys.append(Key(*json.loads(line)))
        with self._path.open("rb") as file:
            nbytes = settings.totals_at + len(self.keys) * _TOTALS.size
            data = file.read(nbytes).ljust(nbytes, b"\0")
        (self.ended,) = _HEADER.unpack_from(data)
        self.received = np.frombuffer(data, np.int64, settings.bands, _TRAFFIC_AT)
        self.totals: Sequence[Totals] = [
            Totals(*row) for row in _TOTALS.iter_unpack(data[settings.totals_at :])
        ]

    def events(self) -> Iterator[Array]:
        """Yield the events in batches."""
        with self._path.open("rb") as file:
            file.seek(self._events_at)
            while data := file.read(_EVENTS_READ_TOGETHER * EVENT.itemsize):
                events = np.frombuffer(data, EVENT, len(data) // EVENT.itemsize)
                yield events[
                    (events["start"] > 0) & (np.maximum(events["key"], events["parent"]) < len(self.keys))
                ]


def has_ended(settings: TraceSettings, rank: int) -> bool:
    with (settings.folder / f"{rank}.bin").open("rb") as file:
        return any(file.read(_HEADER.size))


def parts_of(settings: TraceSettings) -> Iterator[Part]:
    return (Part(settings, rank) for rank in range(settings.ranks))
