"""Check every checksum of files, or of a work directory's checkpoints. Exits with 1 on damage.

A tensor that another tool wrote has none of our checksums, and is only read through.
"""

import argparse
import os
from collections.abc import Iterator

from ...comm import Group, propagate_errors, world
from ...errors import StorageError, UnknownNameError, UnsupportedError
from ...report import Progress, one_line
from ..arguments import tensor_in_file

USES_RANKS = True


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="FILE[:NAME] | DIR")


def run(arguments: argparse.Namespace) -> int:
    group, failures = world(), 0
    for path, name in [place for given in arguments.paths for place in _places(given, group)]:
        for is_sound, line in _check_file(path, name, group):
            failures += not is_sound
            if group.rank == 0:
                print(line, flush=True)
    if failures:
        raise StorageError(f"{failures} of the checks failed.")
    return 0


def _places(given: str, group: Group) -> list[tuple[str, str | None]]:
    from ...pipeline.workdir import checkpoint_numbers, checkpoint_path
    from ...storage.formats import is_plain_folder

    if not os.path.isdir(folder := os.path.expanduser(given)):
        return [tensor_in_file(given)]
    if numbers := group.broadcast(checkpoint_numbers(folder)):
        return [(checkpoint_path(folder, number), None) for number in numbers]
    if is_plain_folder(folder):
        raise StorageError(f"{folder} has no checkpoints. Name the files to check.")
    return [(folder, None)]


def _check_file(path: str, only: str | None, group: Group) -> Iterator[tuple[bool, str]]:
    from ...storage.formats import list_tensors

    if only and (outcome := _check_tensor(path, only, group)):
        yield outcome
        return
    try:  # What is not supported may be the whole file, which is a failure.
        with propagate_errors(group.context, "verify"):
            names = list_tensors(path)
    except (StorageError, UnsupportedError) as error:
        yield False, f"FAILED {error}"
        return
    for name in [only] if only else names:
        skipped = f"skipped {one_line(f'{path}:{name}')} (not a tensor of fixed-size values)"
        yield _check_tensor(path, name, group) or (True, skipped)


def _check_tensor(path: str, name: str, group: Group) -> tuple[bool, str] | None:
    """Return whether the tensor is sound, and a line that says so. Return None if it is not supported."""
    from ...storage import info
    from ...storage.loading import check_tensor

    label = one_line(f"{path}:{name}")
    try:
        with propagate_errors(group.context, "verify"):
            tensor = info(path, name)
        with Progress(name, tensor.nbytes, show=group.rank == 0) as progress:
            for nbytes in check_tensor(path, name, group):
                progress.advance(nbytes)
    except (StorageError, UnknownNameError) as error:
        return False, f"FAILED {error}"
    except UnsupportedError:
        return None
    return True, f"ok {label}{'' if tensor.has_checksums else ' (readable, but has no checksums)'}"
