"""Writes a trace in Chrome's format, which Perfetto opens."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ..storage.filesystem.atomic import AtomicFile
from .parts import NOBODY, Key, Part, TraceSettings, parts_of

_NAMES = {"wait": "waiting", "move": "implicit move"}


def write_timeline(settings: TraceSettings, end: int) -> None:
    """Write all parts. A call that is still running is drawn up to the time `end`."""
    _write(settings.path, (line for part in parts_of(settings) for line in _lines(part, settings.ranks, end)))


def write_placeholder(path: str) -> None:
    """Replace any older trace with one that says what to do, in case no rank lives to write the real one."""
    name = "This trace is not merged yet. Run: hpcparallel trace FILE"
    _write(path, [json.dumps({"ph": "i", "name": name, "ts": 0, "pid": 0, "tid": 0})])


def _write(path: str, lines: Iterable[str]) -> None:
    target = AtomicFile(path)
    try:
        with open(target.fd, "w", closefd=False) as file:
            file.write('{"displayTimeUnit": "ms", "traceEvents": [')
            file.writelines(f"{',' * bool(number)}\n{line}" for number, line in enumerate(lines))
            file.write("\n]}\n")
        target.commit()
    finally:
        target.discard()


def _lines(part: Part, ranks: int, end: int) -> Iterator[str]:
    rank, threads = part.rank, set[int]()
    yield _metadata("process_name", rank, rank, name=f"rank {rank}")
    yield _metadata("process_sort_index", rank, rank, sort_index=rank)
    texts = [_opening(key, rank) for key in part.keys]
    for events in part.events():
        for _, start, duration, waited, _, sent, received, key, _, thread, failed, peer in events.tolist():
            tid = rank + thread * ranks  # Perfetto takes a thread's id to be unique in the whole trace
            if thread not in threads:
                threads.add(thread)
                yield _metadata(
                    "thread_name", rank, tid, name=f"thread {thread}" if thread else f"rank {rank}"
                )
            if part.keys[key].kind == "wait":
                more = "" if peer == NOBODY else f', "for_rank": {peer}'
            else:
                more = f', "bytes_sent": {sent}, "bytes_received": {received}, "waited_us": {waited / 1e3}'
            if duration < 0:
                duration, more = max(end - start, 0), f'{more}, "unfinished": true'
            elif failed:
                more += ', "failed": true'
            yield f'{texts[key]}{more}}}, "tid": {tid}, "ts": {start / 1e3}, "dur": {duration / 1e3}}}'


def _opening(key: Key, rank: int) -> str:
    """Return the text of a key's events, up to the arguments that differ among them."""
    arguments = {"line": f"{key.path}:{key.line}", "code": key.code}
    arguments |= {"what": str(key.detail)} if key.detail else {}
    event = {
        "ph": "X",
        "name": _NAMES.get(key.kind, key.name),
        "cat": key.kind,
        "pid": rank,
        "args": arguments,
    }
    return json.dumps(event).removesuffix("}}")


def _metadata(kind: str, rank: int, tid: int, **arguments: Any) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": rank, "tid": tid, "args": arguments})
