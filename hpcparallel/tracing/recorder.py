"""Times one rank's calls and waits, and counts their bytes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..comm import CommContext
from ..comm.runtime.observers import EVERYONE, Observer, Traffic
from ..dtypes import Array
from .parts import MAX_KEYS, NOBODY, Key, PartWriter, Totals, TraceSettings

# Shorter waits count towards their call, but get no event, and are blamed on no rank.
_SHORTEST_WAIT = 100_000
_MAX_CODE = 200


class Site(NamedTuple):
    name: str
    path: str
    line: int


@dataclass(slots=True)
class OpenCall:
    """A call that is running. Its times and bytes leave out those of the calls within it."""

    site: Site
    key: int
    parent: int
    number: int = 0
    start: int = 0
    nested: int = 0
    waited: int = 0
    brief: int = 0
    sent: int = 0
    received: int = 0


class _Thread(threading.local):
    def __init__(self, numbers: Iterator[int]) -> None:
        self.number = next(numbers)
        self.spans: list[OpenCall] = []


class Recorder(Observer):
    """One rank's side of a trace. Ranks are numbered as in `context`, and times are in nanoseconds."""

    def __init__(self, settings: TraceSettings, context: CommContext, origin: int) -> None:
        self._settings, self._origin, self._rank = settings, origin, context.rank
        self._lanes = {rank: lane for lane, rank in enumerate(context.world_ranks)}
        self._writer = PartWriter(settings, context.rank)
        self._thread, self._lock = _Thread(itertools.count()), threading.RLock()
        self._keys: dict[tuple[str, Site, str | int], int] = {}
        self._totals: list[Totals] = []
        self._events = 0
        self._received = np.zeros(settings.bands, np.int64)
        self._shares = functools.lru_cache(maxsize=64)(self._shares_of)

    def now(self) -> int:
        return max(time.monotonic_ns() - self._origin, 1)

    def close(self) -> None:
        self._writer.close(self.now())

    @property
    def current(self) -> OpenCall | None:
        return spans[-1] if (spans := self._thread.spans) else None

    def begin(self, site: Site) -> OpenCall:
        """Open a call. Its event is written at once, so that a call in which the rank dies is seen too."""
        with self._lock:
            span = OpenCall(site, self._key("call", site), outer.key if (outer := self.current) else NOBODY)
            span.number, span.start = self._next_number(), self.now()
            self._write(span, ~0)
        self._thread.spans.append(span)
        return span

    def end(self, span: OpenCall, has_failed: bool) -> None:
        duration, spans = self.now() - span.start, self._thread.spans
        while spans and spans.pop() is not span:  # an interrupt may have left others open
            pass
        with self._lock:
            self._write(span, duration, has_failed)
            if spans:
                spans[-1].nested += duration
                self._write(spans[-1], ~spans[-1].nested)
            self._count(span.key, duration - span.nested, span.waited, span.received)

    @contextlib.contextmanager
    def moving(self, describe: Callable[[], str]) -> Iterator[None]:
        """Count the data that the current call moves within this block as a move that nobody asked for."""
        if (call := self.current) is None:
            yield
            return
        start, waited, sent, received = self.now(), call.waited, call.sent, call.received
        yield
        if (sent, received) != (call.sent, call.received):
            with self._lock:
                span = OpenCall(
                    call.site, self._key("move", call.site, describe()), call.key, self._next_number()
                )
                span.start, span.waited = start, call.waited - waited
                span.sent, span.received = call.sent - sent, call.received - received
                self._write(span, duration := self.now() - start)
                self._count(span.key, duration, span.waited, span.received)

    @contextlib.contextmanager
    def waiting(
        self, context: CommContext, what: object, latecomer: Callable[[], int | None]
    ) -> Iterator[None]:
        start, late = self.now(), None
        try:
            yield
            late = latecomer()
        finally:
            if call := self.current:
                call.waited += (duration := self.now() - start)
                if duration < _SHORTEST_WAIT:
                    call.brief += duration
                else:
                    lane = NOBODY if late is None else self._lanes.get(context.world_ranks[late], NOBODY)
                    self._note_wait(call, start, duration, NOBODY if lane == self._rank else lane)

    def moved(self, context: CommContext, what: object, traffic: Traffic) -> None:
        if not traffic.is_data:
            return
        if call := self.current:
            call.sent += sum(traffic.sent.values())
            call.received += traffic.data_received
        if not traffic.data_received:
            return
        with self._lock:
            for peer, nbytes in traffic.received.items():
                if peer == EVERYONE:
                    shares = nbytes * self._shares(context, traffic.senders)
                    self._received += np.rint(shares).astype(np.int64)
                elif (lane := self._lanes.get(context.world_ranks[peer])) is not None:
                    self._received[lane // self._settings.band] += nbytes
            self._writer.set_traffic(self._received)

    def _shares_of(self, context: CommContext, senders: tuple[int, ...]) -> Array:
        """Return each band's share of what comes from `senders` in an MPI collective, in equal parts."""
        lanes = [self._lanes.get(context.world_ranks[peer]) for peer in senders if peer != context.rank]
        bands = np.array([lane // self._settings.band for lane in lanes if lane is not None], np.int64)
        return np.bincount(bands, minlength=len(self._received)) / max(len(lanes), 1)

    def _note_wait(self, call: OpenCall, start: int, duration: int, lane: int) -> None:
        with self._lock:
            span = OpenCall(call.site, self._key("wait", call.site), call.key, self._next_number(), start)
            self._write(span, duration, peer=lane)
            if lane != NOBODY:
                self._count(self._key("late", call.site, lane), duration, duration, 0)

    def _key(self, kind: str, site: Site, detail: str | int = "") -> int:
        if (number := self._keys.get((kind, site, detail))) is not None:
            return number
        if len(self._keys) >= MAX_KEYS and site.path:
            return self._key(kind, Site("others", "", 0), detail if kind == "late" else "")
        code = linecache.getline(site.path, site.line).strip()[:_MAX_CODE]
        self._writer.add_key(Key(kind, *site, code, detail))
        self._totals.append(Totals())
        return self._keys.setdefault((kind, site, detail), len(self._totals) - 1)

    def _next_number(self) -> int:
        self._events += 1
        return self._events - 1

    def _write(self, span: OpenCall, duration: int, has_failed: bool = False, peer: int = NOBODY) -> None:
        if not self._writer.is_kept(span.number, self._events):  # a long call has lost its place
            span.number = self._next_number()
        measures = span.start, duration, span.waited, span.brief, span.sent, span.received
        self._writer.set_event(
            span.number, *measures, span.key, span.parent, self._thread.number, has_failed, peer
        )

    def _count(self, key: int, duration: int, waited: int, received: int) -> None:
        totals = self._totals[key]
        totals.count += 1
        totals.time += duration
        totals.waited += waited
        totals.received += received
        self._writer.set_totals(key, totals)
