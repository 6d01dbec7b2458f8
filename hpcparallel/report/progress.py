"""A progress bar on a terminal, and plain lines in a batch job's log. Both go to standard error."""

import os
import sys
import time
from typing import Self

import rich.console
import rich.progress

from .escaping import escaped, one_line, unguarded

_SECONDS_BETWEEN_LINES = 30


def log(message: str) -> None:
    """Print a line to standard error, after the time of day.

    Needs no MPI.

    Parameters
    ----------
    message : str
        The text. Its control characters are escaped.
    """
    print(f"[{time.strftime('%H:%M:%S')}] {escaped(message)}", file=sys.stderr, flush=True)


class Progress:
    """A progress bar on a terminal, or a line every 30 seconds in a log.

    Needs no MPI. Use it in a `with` block. It writes to standard error.

    Parameters
    ----------
    title : str
        The name of the work.
    total : int
        The amount of work in all.
    done : int, default 0
        The amount that is already done.
    show : bool, default True
        Whether to show anything. Pass False on all ranks but one.
    """

    def __init__(self, title: str, total: int, *, done: int = 0, show: bool = True) -> None:
        self.title, self.total, self.done, self.show = one_line(title), total, done, show
        self._bar: rich.progress.Progress | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        console = rich.console.Console(
            file=unguarded(sys.stderr), markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        if self.show and console.is_terminal:
            self._bar = rich.progress.Progress(
                rich.progress.TextColumn("{task.description}", markup=False),
                rich.progress.BarColumn(),
                rich.progress.TaskProgressColumn(),
                rich.progress.TimeRemainingColumn(),
                console=console,
                transient=True,
                # What is printed to the same terminal goes above the bar, not into its line.
                redirect_stdout=sys.stdout.isatty() or os.environ.get("TTY_COMPATIBLE") == "1",
                refresh_per_second=4,
            )
            self._task = self._bar.add_task(self.title, total=self.total, completed=self.done)
            self._bar.start()
        return self

    def advance(self, amount: int = 1) -> None:
        """Count some more work as done.

        Needs no MPI.

        Parameters
        ----------
        amount : int, default 1
            How much, in the units of `total`.
        """
        self.done += amount
        if self._bar:
            self._bar.update(self._task, completed=self.done)
        elif self.show and time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log(f"{self.title}: {self.done:,} of {self.total:,} ({self.done / max(self.total, 1):.0%})")

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()
