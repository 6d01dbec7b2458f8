"""Runs a script or a module within a trace, for `hpcparallel run --trace`.

The arguments are the trace's file, the plot's or "", "-m" or "--", and then the program with its own.
"""

import atexit
import contextlib
import os
import runpy
import sys
import types
from pathlib import Path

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
    # The public functions of runpy put this module back when the program ends, before its exit handlers run.
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    if kind == "-m":
        runpy._run_module_as_main(program)  # type: ignore[attr-defined]
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    module.__file__ = os.path.abspath(program)
    exec(compile(Path(program).read_bytes(), module.__file__, "exec"), vars(module))


if __name__ == "__main__":
    main(*sys.argv[1:])
