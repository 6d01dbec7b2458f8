"""Start a Python script with the launcher that matches the MPI library.

It exits with the script's status. USR1 and TERM both reach the ranks as USR1, at which a Pipeline
checkpoints and exits with status 75.
"""

import argparse
import os
import sys

from .. import launching


def configure(parser: argparse.ArgumentParser) -> None:
    launching.add_option(parser)
    parser.add_argument("script", nargs=argparse.PARSER, help="script.py, and the arguments for it")


def run(arguments: argparse.Namespace) -> int:
    from ...storage.filesystem.paths import translate_os_errors

    script, *rest = arguments.script
    with translate_os_errors("run", script), open(script, "rb"):
        command = [sys.executable, "--", script, *rest]
    if not launching.is_needed(arguments.ranks):
        os.execv(sys.executable, command)
    return launching.launch(arguments.ranks, command)
