"""Report the MPI library, launcher, HDF5 and devices. With several ranks, also check that they work.

Exit with 1 if a GPU is there, but runs no kernel.
With --path, try that folder's file system from all ranks, and exit with 1 unless checkpoints are safe there.
"""

import argparse
import platform

from ... import __version__
from ...comm import Group, world
from ...errors import LaunchError
from ...report import print_table
from .. import launching


def configure(parser: argparse.ArgumentParser) -> None:
    launching.add_option(parser)
    parser.add_argument("--path", metavar="DIR", help="a folder for checkpoints, to try from all ranks")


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
        rows += diagnosis.trial(group) + diagnosis.gpu_trial(group, rows)
    if group.rank == 0:
        print_table(["part", "found"], rows)
    status = 0 if arguments.path is None else _try_folder(arguments.path, group)
    has_failed = status or any(found.startswith("FAILED") for _, found in rows)
    # This also keeps a rank's exit with 1 from ending the job before the report is printed.
    return int(group.allreduce(int(has_failed), op="max"))


def _try_folder(folder: str, group: Group) -> int:
    from ...storage.filesystem.paths import as_path
    from ...storage.probing import probe

    findings = list(probe(as_path(folder), group))
    failures = [f.failure for f in findings if f.failure]
    warnings = [f.warning for f in findings if f.warning]
    if failures:
        verdict = f"Checkpoints are NOT safe in {folder}. Use another file system."
    elif group.node_size < group.size:
        verdict = f"Checkpoints are safe in {folder}."
    else:
        verdict = (
            f"Checkpoints are safe in {folder} for jobs on this one node.\n"
            "To learn whether they are for larger jobs, run this with ranks on two nodes or more."
        )
    if group.rank == 0:
        rows = [
            (f.trial, f"FAILED: {f.failure}" if f.failure else "warning" if f.warning else "ok")
            for f in findings
        ]
        print_table(["trial", "outcome"], rows, title=folder)
        print(verdict, *(f"But the file system {warning}." for warning in warnings), sep="\n", flush=True)
    return int(bool(failures))
