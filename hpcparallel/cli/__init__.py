"""The command line.

Each module of `commands` has a docstring, `configure(parser)` and `run(arguments)`. One that sets
`USES_RANKS` gets the option -n, and runs on every rank of the job. Whatever a command prints is escaped.
"""

import argparse
import atexit
import contextlib
import importlib
import io
import pkgutil
import signal
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..comm import propagate_errors, world
from ..comm.runtime.failures import is_echo
from ..errors import SECONDS_TO_SHARE_A_FAILURE, Error, RemoteError, Stopped
from ..report import escaped, escaping_output
from . import commands, launching


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a name's letters
    with contextlib.ExitStack() as stack:
        stack.enter_context(escaping_output())
        if argv is None:  # we own the process, so also escape a final traceback, which may quote names
            atexit.register(stack.pop_all().close)
        return _main(argv)


def _main(argv: Sequence[str] | None) -> int:
    arguments = _parser().parse_args(argv)
    again = sys.orig_argv[1:] if argv is None else ["-m", "hpcparallel", *argv]
    arguments.command_line = [sys.executable, *again]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _run(arguments)
    except Stopped:
        return Stopped.STATUS
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Error, MemoryError) as error:
        if isinstance(error, RemoteError) and not isinstance(error, MemoryError | OSError):
            raise  # this is a bug of ours, and its report needs the traceback
        if not is_echo(error):
            print(f"hpcparallel: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        return 1


def _run(arguments: argparse.Namespace) -> int:
    if not getattr(arguments.command, "USES_RANKS", False):
        return int(arguments.command.run(arguments) or 0)
    if launching.is_needed(arguments.ranks):
        return launching.launch(arguments.ranks, arguments.command_line)
    # Share errors, so that one that all ranks meet is printed once.
    with propagate_errors(world().context, "the end of the command", SECONDS_TO_SHARE_A_FAILURE):
        return int(arguments.command.run(arguments) or 0)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    # Escape the text here, because a progress bar may have replaced the escaping stream.
    print(f"hpcparallel: warning: {escaped(message)}", file=sys.stderr, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hpcparallel", description="Tensors too large for one process.")
    parser.add_argument("--version", action="version", version=f"hpcparallel {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        text = command.__doc__ or ""
        subparser = subparsers.add_parser(
            found.name,
            help=text.partition("\n")[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if getattr(command, "USES_RANKS", False):
            launching.add_option(subparser)
        command.configure(subparser)
        subparser.set_defaults(command=command)
    return parser
