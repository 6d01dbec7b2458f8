"""A work directory: its lock and its numbered checkpoints."""

import contextlib
import os
import re
import tempfile
import warnings
from collections.abc import Iterator

from ..comm import CommContext, propagate_errors
from ..errors import PipelineError
from ..storage.filesystem import locks
from ..storage.filesystem.atomic import make_folders, remove_partial_files
from ..storage.filesystem.paths import translate_os_errors

LOCK = "lock"


def checkpoint_path(folder: str, number: int) -> str:
    return os.path.join(folder, f"checkpoint-{number:06}.h5")


def checkpoint_numbers(folder: str) -> list[int]:
    """Return the numbers of a folder's checkpoints, oldest first."""
    with translate_os_errors("read", folder):
        found = (
            re.fullmatch(r"checkpoint-([0-9]{6}|[1-9][0-9]{6,})\.h5", name) for name in os.listdir(folder)
        )
        return sorted(int(match[1]) for match in found if match)


def remove_checkpoints(folder: str, numbers: list[int]) -> None:
    for path in (checkpoint_path(folder, number) for number in numbers):
        with translate_os_errors("remove", path), contextlib.suppress(FileNotFoundError):
            os.unlink(path)


@contextlib.contextmanager
def claimed(folder: str, context: CommContext) -> Iterator[None]:
    """Make the folder, and lock it against other jobs. The lock ends with rank 0's process. Collective."""
    with contextlib.ExitStack() as stack:
        is_ours = None
        with propagate_errors(context, "Pipeline.run"), translate_os_errors("use the work directory", folder):
            if context.rank == 0:
                is_ours = _lock(folder, stack)
        warning = locks.lock_warning(os.path.join(folder, LOCK), is_ours, context)
        with propagate_errors(context, "Pipeline.run"):
            if context.rank == 0:
                if warning:
                    warnings.warn(f"The file system of {folder} {warning}.", stacklevel=1)
                remove_partial_files(folder)
        yield


def _lock(folder: str, stack: contextlib.ExitStack) -> bool | None:
    if not os.path.lexists(folder):
        make_folders(folder)
    stack.callback(locks.close, fd := locks.open_to_lock(os.path.join(folder, LOCK), os.O_CREAT))
    tempfile.TemporaryFile(dir=folder).close()  # find out now if the folder is read-only
    if (is_ours := locks.lock_soon(fd)) is False:
        raise PipelineError(
            f"Another job is running in the work directory {folder}.\n"
            "Wait for it to end, or use another directory."
        )
    return is_ours
