"""An MPI job of workers, as the controller sees it."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ..comm.runtime.progress import show_ranks
from .processes import Launcher, end_job, end_with_parent, is_ending, send_signal

# The files in a job's folder.
SOCKET, START, _LOG = "socket", "start.json", "log"

SHOW_STACK = signal.SIGURG  # programs rarely use it, and by default it does nothing

_LONGEST_SOCKET_FOLDER = 70
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_FOR_LAST_WORDS = 2.0
_LONGEST_OUTPUT = 20_000
# What MPICH and Open MPI say. An abort kills the ranks in any order.
_ABORT = re.compile(r"(?:Abort\(-?\d+\) on node|MPI_ABORT was invoked on rank) (\d+)")
_FRAME_OF_PYTEST = re.compile(
    r'  File ".*(/_pytest/|/pluggy/|/hpcparallel/testing/worker|<frozen runpy>).*\n'
)


def stack_file(folder: Path, rank: int) -> Path:
    return folder / f"stack{rank}"


def last_output(capture: int) -> str:
    """Return the end of a file in which pytest captures output."""
    start = max(0, os.fstat(capture).st_size - _LONGEST_OUTPUT)
    return os.pread(capture, _LONGEST_OUTPUT, start).decode(errors="replace")


def aborting_ranks(output: str) -> set[int]:
    """Return the ranks that called MPI_Abort, by what MPI wrote."""
    return set(map(int, _ABORT.findall(output)))


class JobError(Exception):
    """A rank ended or hung, so the job can't go on."""

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


@dataclass
class Rank:
    """What the controller knows of one worker."""

    pid: int
    connection: Connection
    collected: set[str] = field(default_factory=set)
    selected: list[str] = field(default_factory=list)
    not_collected: list[dict[str, Any]] = field(default_factory=list)
    captures: list[int] = field(default_factory=list)


class Job:
    """mpiexec and its workers. Call `kill` when done, however the job ended."""

    def __init__(self, launcher: Launcher, start: dict[str, Any], cwd: Path, shows_output: bool) -> None:
        self.size: int = start["size"]
        self.ranks: dict[int, Rank] = {}
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        self._folder = Path(tempfile.mkdtemp(prefix="hpcparallel-", dir=None if is_short else "/tmp"))
        (self._folder / START).write_text(json.dumps(start))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._folder / SOCKET))
        self._listener.listen(self.size)
        self._strangers: list[Connection] = []
        worker = [sys.executable, "-u", "-m", f"{__package__}.worker", str(self._folder)]
        with open(self._folder / _LOG, "wb") as log:
            self._mpiexec = subprocess.Popen(
                [launcher.mpiexec, "-n", str(self.size), *worker],
                env=launcher.environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=None if shows_output else log,
                stderr=None if shows_output else log,
                start_new_session=True,  # Ctrl-C goes to the controller alone, which then ends the job
                preexec_fn=end_with_parent,
            )

    def wait_until_ready(self, seconds: float) -> None:
        """Wait until all ranks have collected their tests."""
        deadline, waiting = time.monotonic() + seconds, set(range(self.size))
        while waiting:
            if not (received := self.receive(deadline)):
                late = f"After {seconds:g} s, {show_ranks(waiting)} had not collected the tests."
                raise JobError(f"{late}\n{self.stacks(waiting)}{self._log()}")
            number, message = received
            rank = self.ranks[number]
            if message["kind"] == "not collected":
                rank.not_collected.append(message)
            elif message["kind"] == "ready":
                waiting.remove(number)
                rank.collected, rank.selected = set(message["collected"]), message["selected"]
                with contextlib.suppress(OSError):
                    rank.captures.extend(os.open(path, os.O_RDONLY) for path in message["captures"])

    def send(self, order: dict[str, Any] | None) -> None:
        for rank in self.ranks.values():
            with contextlib.suppress(OSError):  # `receive` notices a rank that has ended
                rank.connection.send_bytes(json.dumps(order).encode())

    def receive(self, deadline: float) -> tuple[int, dict[str, Any]] | None:
        """Return a rank and its next message, or None at the deadline. Raise if a rank has ended."""
        while time.monotonic() < deadline:
            numbers = {rank.connection: number for number, rank in sorted(self.ranks.items())}
            has_ended = self._mpiexec.poll() is not None
            ready: list[Any] = wait([*numbers, *self._strangers, self._listener], _SECONDS_BETWEEN_LOOKS)
            closed = []
            for source in ready:
                if source is self._listener:
                    self._strangers.append(Connection(self._listener.accept()[0].detach()))
                elif source in self._strangers:
                    self._strangers.remove(source)
                    if hello := _read(source):
                        self.ranks[hello["rank"]] = Rank(hello["pid"], source)
                elif not (message := _read(source)):
                    closed.append(numbers[source])
                elif message["kind"] == "left":
                    number = numbers[source]
                    raise JobError(f"pytest stopped on rank {number}:\n{message['text']}", [number])
                else:
                    return numbers[source], message
            if closed or (has_ended and not ready):
                raise self._explain_end(closed)
        return None

    def _explain_end(self, closed: list[int]) -> JobError:
        """Return an error that says which rank ended. `closed` may include others that mpiexec has killed."""
        # The socket of a rank that mpiexec killed may close before that of the rank that exited first.
        closed = closed and sorted({*closed, *(n for n, rank in self.ranks.items() if is_ending(rank.pid))})
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._mpiexec.wait(_SECONDS_FOR_LAST_WORDS)
        crashed = [number for number in self.ranks if self._stack(number)]
        said = [self._log(), *(self.unreported_output(number).get("stderr", "") for number in self.ranks)]
        if aborted := sorted(aborting_ranks("\n".join(said)) & self.ranks.keys()):
            what = f"The job ended because {show_ranks(aborted)} called MPI_Abort."
        elif crashed:
            what = f"The job ended because {show_ranks(crashed)} crashed."
        elif closed:
            what = f"The job ended because {'one of ' * (len(closed) > 1)}{show_ranks(closed)} exited."
        else:
            what = "The job ended early."
        return JobError(
            f"{what}{self._status()}\n{self._show_stacks()}{self._log()}", aborted or crashed or closed
        )

    def _status(self) -> str:
        status = self._mpiexec.poll()
        return "" if status is None else f" mpiexec's exit status is {status}."

    def stacks(self, numbers: Iterable[int]) -> str:
        """Return where these ranks are now."""
        numbers = self.ranks.keys() & numbers
        send_signal([self.ranks[number].pid for number in numbers], SHOW_STACK)
        deadline = time.monotonic() + _SECONDS_FOR_LAST_WORDS
        while time.monotonic() < deadline and not all(map(self._stack, numbers)):
            time.sleep(0.01)
        time.sleep(_SECONDS_BETWEEN_LOOKS)  # the last may still be writing
        return self._show_stacks()

    def _stack(self, rank: int) -> str:
        text = stack_file(self._folder, rank).read_text(errors="replace")
        return _FRAME_OF_PYTEST.sub("", text).partition("\nExtension modules")[0].strip()

    def _show_stacks(self) -> str:
        stacks = {number: self._stack(number) for number in sorted(self.ranks)}
        return "".join(f"\nOn rank {number}:\n{stack}\n" for number, stack in stacks.items() if stack)

    def _log(self) -> str:
        text = (self._folder / _LOG).read_text(errors="replace").strip()[-_LONGEST_OUTPUT:]
        return text and f"\nThe output of mpiexec:\n{text}\n"

    def unreported_output(self, rank: int) -> dict[str, str]:
        """Return what pytest has captured on a rank since its last report, by the name of the stream."""
        output = {}
        for name, file in zip(("stdout", "stderr"), self.ranks[rank].captures, strict=False):
            if text := last_output(file):
                output[name] = text
        return output

    def finish(self, seconds: float) -> None:
        """Let the ranks end by themselves, and raise unless they end well."""
        self.send(None)
        try:
            status = self._mpiexec.wait(min(seconds, 1e9))
        except subprocess.TimeoutExpired:
            raise JobError(
                f"The job did not end within {seconds:g} s.\n{self.stacks(self.ranks)}{self._log()}"
            ) from None
        if status:
            raise JobError(f"The job failed as it ended.{self._status()}\n{self._show_stacks()}{self._log()}")

    def kill(self) -> None:
        end_job(self._mpiexec, [rank.pid for rank in self.ranks.values()])
        self._listener.close()
        for connection in [*self._strangers, *(rank.connection for rank in self.ranks.values())]:
            connection.close()
        for rank in self.ranks.values():
            while rank.captures:
                os.close(rank.captures.pop())
        shutil.rmtree(self._folder, ignore_errors=True)


def _read(connection: Connection) -> Any:
    try:
        return json.loads(connection.recv_bytes())
    except (EOFError, OSError):
        return None
