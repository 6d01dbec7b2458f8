"""Start a Python script or module with the launcher that matches the MPI library.

  hpcparallel run -n 4 job.py ARGS
  hpcparallel run -n 4 --trace trace.json --plot trace.png job.py ARGS
  hpcparallel run -n 4 -m cProfile job.py ARGS

It exits with the script's status. USR1 and TERM both reach the ranks as USR1, at which a Pipeline
checkpoints and exits with status 75.
"""

import argparse
import importlib.machinery
import importlib.util
import os
import sys

from ...errors import ArgumentError
from .. import launching


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    launching.add_option(parser)
    add("--trace", metavar="FILE", help="write a timeline for Perfetto, and say where the time went")
    add("--plot", metavar="FILE", help="with --trace, draw the timeline and the traffic (.png, .svg, .pdf)")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("script", nargs=argparse.PARSER, help="script.py or the module, and the arguments for it")


def run(arguments: argparse.Namespace) -> int:
    program = ["-m" if arguments.is_module else "--", *arguments.script]
    (_check_module if arguments.is_module else _check_script)(arguments.script[0])
    command = [sys.executable, *_tracer(arguments), *program]
    if not launching.is_needed(arguments.ranks):
        os.execv(sys.executable, command)
    status = launching.launch(arguments.ranks, command)
    if arguments.trace is not None:
        from ...tracing.merging import finish_after_job

        finish_after_job(os.path.abspath(os.path.expanduser(arguments.trace)))
    return status


def _check_script(script: str) -> None:
    from ...storage.filesystem.paths import translate_os_errors

    with translate_os_errors("run", script), open(script, "rb"):
        pass


def _check_module(name: str) -> None:
    """Refuse once what every rank would. Only the first name is looked up, since more would run its code."""
    top = name.partition(".")[0]
    if not (top and (importlib.machinery.PathFinder.find_spec(top, ["."]) or importlib.util.find_spec(top))):
        advice = (
            "To run a script, leave out -m." if name.endswith(".py") else "Check the name, or install it."
        )
        raise ArgumentError(f"There is no module named {name!r}.\n{advice}")


def _tracer(arguments: argparse.Namespace) -> list[str]:
    """Return Python's arguments that go before the program."""
    from ...storage.filesystem.paths import as_path

    if arguments.trace is None:
        if arguments.plot is not None:
            raise ArgumentError("--plot draws a trace. Give --trace FILE too.")
        return []
    path = as_path(arguments.trace)
    if path.endswith(".py") or os.path.realpath(path) == os.path.realpath(arguments.script[0]):
        raise ArgumentError(f"--trace would overwrite {path}.\nName a file for it, as in --trace trace.json.")
    return ["-m", "hpcparallel.tracing", path, "" if arguments.plot is None else as_path(arguments.plot)]
