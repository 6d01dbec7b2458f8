"""Report the MPI library, launcher, HDF5 and devices. With several ranks, also check that they work."""

import argparse
import platform

from ... import __version__
from ...comm import world
from ...errors import LaunchError
from ...report import print_table
from .. import launching


def configure(parser: argparse.ArgumentParser) -> None:
    launching.add_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from .. import diagnosis

    if launching.is_needed(arguments.ranks):
        return launching.launch(arguments.ranks, arguments.command_line)
    rows = [("hpcparallel", f"{__version__}, on Python {platform.python_version()}")]
    try:
        group = world()
    except LaunchError:
        print_table(["part", "found"], rows + diagnosis.libraries())
        raise
    rows += diagnosis.mpi(group) + diagnosis.libraries()
    if arguments.ranks or group.size > 1:
        rows += diagnosis.trial(group)
    if group.rank == 0:
        print_table(["part", "found"], rows)
    return 0
