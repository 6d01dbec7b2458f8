"""Runs a script or a module within a trace, for `hpcparallel run --trace`.

The arguments are the trace's file, the plot's or "", "-m" or "--", and then the program with its own.
"""

import atexit
import contextlib
import os
import runpy
import sys

from ..comm import world
from ..comm.runtime.failures import is_echo
from ..errors import Error
from ..report import escaped
from .traces import RunningTrace


def main(path: str, plot: str, kind: str, program: str, *arguments: str) -> None:
    # A rank that finishes must end as it would without a trace, so that one that waits for it is told. So the
    # trace is merged after the exit handler of `world`, which waits for all ranks. Handlers run in reverse.
    atexit.register((after_all_ranks := contextlib.ExitStack()).close)
    try:
        running = RunningTrace(world(), path, plot or None, None, False)
    except Error as error:
        sys.exit(1 if is_echo(error) else f"hpcparallel: {type(error).__name__}: {escaped(error)}")
    atexit.register(running.stop)
    after_all_ranks.callback(running.finish_on_first_rank)
    sys.argv = [program, *arguments]
    if kind == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    runpy.run_path(os.path.abspath(program), run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
