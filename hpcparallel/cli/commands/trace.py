"""Write the trace of a job that was killed, or is still running. Needs no MPI.

Until a trace ends, each rank has its part in the folder FILE.parts. This merges them as they stand.
"""

import argparse
import dataclasses
import sys
import time

from ...errors import CorruptionError, StorageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="FILE", help="the file that was given to hp.trace or to run --trace")
    parser.add_argument("--plot", metavar="FILE", help="draw the timeline and the traffic (.png, .svg, .pdf)")


def run(arguments: argparse.Namespace) -> None:
    from ...report.pictures import check_picture_path
    from ...storage.filesystem import locks
    from ...storage.filesystem.paths import as_path, translate_os_errors
    from ...tracing.merging import merge
    from ...tracing.parts import TraceSettings, folder_of

    path = as_path(arguments.path).rstrip("/").removesuffix(".parts")
    if not folder_of(path).is_dir():
        raise StorageError(
            f"There is no folder {folder_of(path)}, so there is nothing to merge.\n"
            "A trace that has ended is already whole: open it in Perfetto."
        )
    with translate_os_errors("merge", folder_of(path)):
        try:
            settings = TraceSettings.read(path)
        except (ValueError, TypeError) as error:
            raise CorruptionError(f"{folder_of(path)} doesn't hold the parts of a trace: {error}") from error
        # The stored path of a plot may be another machine's.
        plot = None if arguments.plot is None else as_path(arguments.plot)
        if plot:
            check_picture_path(plot)
        is_running = locks.is_free(str(settings.folder / "owner")) is False
        until = time.time_ns() - settings.started if is_running else 1
        merge(dataclasses.replace(settings, plot=plot), sys.stdout, until)
