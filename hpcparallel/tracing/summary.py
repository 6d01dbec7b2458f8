"""Adds up the ranks' parts, and says in a few rows where the time went."""

import os
from collections import Counter, defaultdict
from typing import Any, TextIO

import numpy as np

from ..comm.runtime.progress import show_ranks
from ..layout.planner.costs import show_bytes
from ..report import one_line, print_table
from .parts import Key, Part, Totals, TraceSettings, parts_of

_MOST_CALLS, _MOST_RANKS, _MOST_MOVES = 10, 3, 5
_MAX_CODE = 50
_LEAST_SHARE_OF_A_LATE_RANK = 0.01


class TraceSummary:
    """The sums over all ranks, except that a count is the highest of any rank. Times are in nanoseconds."""

    def __init__(self, settings: TraceSettings, until: int = 1) -> None:
        self.settings, self.end, self.dropped = settings, max(until, 1), 0
        self.totals: defaultdict[Key, Totals] = defaultdict(Totals)
        self.unfinished: defaultdict[Key, list[int]] = defaultdict(list)
        self.traffic = np.zeros((settings.bands, settings.bands), np.int64)  # from each row to each column
        running = [self._add(part) for part in parts_of(settings)]
        for calls in running:
            self._add_running(calls)

    def _add(self, part: Part) -> list[tuple[Key, Any]]:
        """Add a rank's finished calls, and return the events of the others, from the outermost on."""
        # In a notebook, each engine has a cell's code in a folder of its own.
        keys = [key._replace(path=os.path.basename(key.path)) for key in part.keys]
        for key, own in zip(keys, part.totals, strict=True):
            totals = self.totals[key]
            totals.count = max(totals.count, own.count)
            totals.time += own.time
            totals.waited += own.waited
            totals.received += own.received
        self.traffic[:, part.rank // self.settings.band] += part.received
        self.end, kept, made, running = max(self.end, part.ended), 0, 0, []
        for events in filter(len, part.events()):
            self.end = max(self.end, int((events["start"] + events["duration"]).max()))
            kept, made = kept + len(events), max(made, int(events["number"].max()) + 1)
            running += list(events[events["duration"] < 0])
        self.dropped += made - kept
        calls = [(keys[event["key"]], event) for event in sorted(running, key=lambda event: event["start"])]
        if calls:
            self.unfinished[calls[-1][0]].append(part.rank)
        return calls

    def _add_running(self, calls: list[tuple[Key, Any]]) -> None:
        """Count each of a rank's unfinished calls up to the start of the next within it, or to the end."""
        ends: dict[int, int] = {}
        for key, event in reversed(calls):
            totals, start = self.totals[key], int(event["start"])
            totals.count = max(totals.count, 1)
            totals.time += ends.get(event["thread"], self.end) - start - ~int(event["duration"])
            totals.waited += int(event["waited"])
            totals.received += int(event["received"])
            ends[event["thread"]] = start

    def of_kind(self, kind: str) -> list[tuple[Key, Totals]]:
        """Return the rows of a kind, with the slowest first."""
        rows = [(key, totals) for key, totals in self.totals.items() if key.kind == kind and totals.count]
        return sorted(rows, key=lambda row: -row[1].time)

    def show(self, file: TextIO) -> None:
        settings = self.settings
        ranks = f"{settings.ranks:,} rank{'s' * (settings.ranks > 1)}"
        title = f"Traced {_show_time(self.end)} on {ranks} in {one_line(settings.path)}."
        title += " Times are means over the ranks." * (settings.ranks > 1)
        columns = "call", "line", "times", "time", "share", "waiting", "moved", "code"
        print_table(columns, self._calls(), title=title, file=file)
        if late := self._late_ranks():
            print_table(
                ("waited for", "time", "most of all in", "line", "time there"), late, title=" ", file=file
            )
        if moves := self._moves():
            columns_of_moves = "moves not asked for", "line", "times", "time", "moved", "what"
            print_table(columns_of_moves, moves, title=" ", file=file)
        for key, stuck in list(self.unfinished.items())[:_MOST_RANKS]:
            print(one_line(f"Unfinished on {show_ranks(stuck)}: {key.name}, at {_place(key)}"), file=file)
        if self.dropped:
            print(
                f"The timeline has each rank's first and last events, without {self.dropped:,} between them. "
                "The tables count all.",
                file=file,
            )
        file.flush()

    def _mean(self, nanoseconds: float) -> str:
        return _show_time(nanoseconds / self.settings.ranks)

    def _calls(self) -> list[tuple[object, ...]]:
        calls = self.of_kind("call")
        within = sum(totals.time for _, totals in calls)
        whole = max(self.end * self.settings.ranks, within)  # the times of threads add up

        def row(name: str, line: str, totals: Totals, code: str) -> tuple[object, ...]:
            times = f"{totals.count:,}", self._mean(totals.time), f"{totals.time / whole:.0%}"
            return name, line, *times, self._mean(totals.waited), show_bytes(totals.received), code

        rows = [row(key.name, _place(key), totals, _code(key)) for key, totals in calls[:_MOST_CALLS]]
        if rest := [(each.count, each.time, each.waited, each.received) for _, each in calls[_MOST_CALLS:]]:
            rows.append(row(f"({len(rest):,} more)", "", Totals(*map(sum, zip(*rest, strict=True))), ""))
        outside = whole - within
        return [*rows, ("(your own code)", "", "", self._mean(outside), f"{outside / whole:.0%}", "", "", "")]

    def _late_ranks(self) -> list[tuple[object, ...]]:
        times, worst, others = Counter[str | int](), {}, max(self.settings.ranks - 1, 1)
        for key, totals in reversed(self.of_kind("late")):
            times[key.detail] += totals.time
            worst[key.detail] = key.name, _place(key), _show_time(totals.time / others)
        return [
            (f"rank {rank}", _show_time(time / others), *worst[rank])
            for rank, time in times.most_common(_MOST_RANKS)
            if time / others >= _LEAST_SHARE_OF_A_LATE_RANK * self.end
        ]

    def _moves(self) -> list[tuple[object, ...]]:
        return [
            (
                key.name,
                _place(key),
                f"{each.count:,}",
                self._mean(each.time),
                show_bytes(each.received),
                key.detail,
            )
            for key, each in self.of_kind("move")[:_MOST_MOVES]
        ]


def _place(key: Key) -> str:
    return one_line(f"{key.path}:{key.line}") if key.path else ""


def _code(key: Key) -> str:
    return one_line(key.code if len(key.code) <= _MAX_CODE else f"{key.code[: _MAX_CODE - 3]}...")


def _show_time(nanoseconds: float) -> str:
    if nanoseconds >= 1e11:
        return f"{nanoseconds / 1e9:,.0f} s"
    unit, scale = (
        ("s", 1e9) if nanoseconds >= 999.5e6 else ("ms", 1e6) if nanoseconds >= 999.5e3 else ("us", 1e3)
    )
    return f"{nanoseconds / scale:.3g} {unit}"
