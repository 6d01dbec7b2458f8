"""List a file's tensors, or a work directory's checkpoints. Needs no MPI."""

import argparse
import os
import time
from typing import TYPE_CHECKING

from ...errors import Error
from ...layout.planner.costs import show_bytes
from ...report import print_table
from ..arguments import tensor_in_file

if TYPE_CHECKING:
    from ...storage.formats.reader import TensorInfo


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="FILE[:NAME] | DIR", help="any file or folder that hp.load reads, or a work directory"
    )


def run(arguments: argparse.Namespace) -> None:
    from ...pipeline.workdir import checkpoint_numbers
    from ...storage.formats import is_plain_folder

    folder = os.path.expanduser(arguments.path)
    # A work directory may have a model's files too.
    if is_plain_folder(folder) or (os.path.isdir(folder) and checkpoint_numbers(folder)):
        _list_checkpoints(folder)
    else:
        _list_tensors(*tensor_in_file(arguments.path))


def _list_tensors(path: str, only: str | None) -> None:
    from ...storage.formats import list_tensors

    rows: list[tuple[object, ...]] = []
    attrs = {}
    for name in [only] if only else list_tensors(path):
        try:
            tensor, problem = _examine(path, name)
        except Error as error:
            if only:
                raise
            rows.append((name, *[""] * 5, _first_line(error)))
            continue
        attrs.update(tensor.file_attrs)
        attrs.update({f"{name}: {key}": value for key, value in tensor.attrs.items()})
        storage = (
            tensor.compression,
            tensor.chunks and f"chunks {tensor.chunks}",
            "checksums" * tensor.has_checksums,
        )
        stored = ", ".join(str(word) for word in storage if word)
        rows.append(
            (
                name,
                tensor.shape,
                tensor.dtype,
                show_bytes(tensor.nbytes),
                stored,
                tensor.layout or "",
                problem,
            )
        )
    columns = ["tensor", "shape", "dtype", "size", "stored with", "saved layout", "problem"]
    shown = len(columns) if any(row[-1] for row in rows) else -1
    print_table(columns[:shown], [row[:shown] for row in rows], title=path)
    if attrs:
        print_table(["attribute", "value"], attrs.items())


def _examine(path: str, name: str) -> tuple["TensorInfo", str]:
    """Return what the file says of a tensor, and any problem with other files that hold its values."""
    from ...storage.batching.tiles import whole_box
    from ...storage.filesystem.paths import as_path
    from ...storage.formats import open_tensor

    with open_tensor(as_path(path), name, verify=False) as stored:
        tensor = stored.info()
        try:
            stored.require_sources(whole_box(stored.shape))
        except Error as error:
            return tensor, _first_line(error)
    return tensor, ""


def _list_checkpoints(folder: str) -> None:
    from ...pipeline.manifests import Manifest
    from ...pipeline.workdir import checkpoint_numbers, checkpoint_path

    rows: list[tuple[object, ...]] = []
    params = None
    for path in (checkpoint_path(folder, number) for number in checkpoint_numbers(folder)):
        try:
            manifest, status = Manifest.read(path), os.stat(path)
        except (Error, OSError) as error:  # a running job may have just removed it
            rows.append((os.path.basename(path), "", "", "", _first_line(error), ""))
            continue
        written, params = time.strftime("%F %T", time.localtime(status.st_mtime)), manifest.params
        where = (manifest.ranks, manifest.describe(), ", ".join(manifest.values))
        rows.append((os.path.basename(path), written, show_bytes(status.st_size), *where))
    if not rows:
        print(f"{folder} has no checkpoints.")
        return
    print_table(["checkpoint", "written", "size", "ranks", "taken", "values"], rows, title=folder)
    if params:
        print_table(["param", "value"], params.items())


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
