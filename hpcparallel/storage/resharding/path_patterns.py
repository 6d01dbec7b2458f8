"""Expands a pattern into a checkpoint's paths: a file or a folder for each position of a mesh."""

import math
import os
import re
from collections.abc import Iterable, Iterator

from ...errors import ArgumentError, LayoutError
from ...layout import Mesh
from ...layout.shapes import whole_number
from ..formats import find_format

# Folders in the style of Hugging Face and MindSpore hold safetensors files.
SHARD_SUFFIX = ".safetensors"
INDEX_SUFFIX = SHARD_SUFFIX + ".index.json"

_MOST_POSITIONS = 65_536
_FIELD = re.compile(r"\{(\w+)(?::(0[0-9]{1,2})d?)?\}")


def check_size(sizes: Iterable[int]) -> None:
    """Raise if a mesh with axes of these sizes is past the limit."""
    if (count := math.prod(whole_number(size, "A mesh axis's size", 1) for size in sizes)) > _MOST_POSITIONS:
        raise LayoutError(f"A checkpoint may have {_MOST_POSITIONS:,} positions, not {count:,}.")


def has_fields(pattern: str) -> bool:
    return bool(_FIELD.search(pattern))


def names_a_file(path: str) -> bool:
    """Return whether the suffix is that of a format with named tensors. Otherwise the path means a folder."""
    file_format = find_format(path)
    return bool(file_format and file_format.has_names)


def names_a_model(path: str) -> bool:
    """Return whether transformers would take the target's folder for a model."""
    return not names_a_file(path) or os.path.basename(path) == "model" + SHARD_SUFFIX


class PathPattern:
    """The `paths` that a pattern gives on a mesh.

    `option` names the argument that gave the mesh. `root` is the innermost folder that has all the paths.
    """

    def __init__(self, pattern: str, mesh: Mesh, option: str) -> None:
        self.pattern, self.mesh, self.option = pattern, mesh, option
        named = [field[1] for field in _FIELD.finditer(pattern)]
        if (unknown := [axis for axis in named if axis not in mesh.names]) and not os.path.exists(pattern):
            raise ArgumentError(
                f"{pattern} names the axis {unknown[0]}, but {option} has {mesh.axes or 'no axes'}.\n"
                f"Give the size of each axis in {option}."
            )
        if unnamed := [axis for axis, size in mesh.axes.items() if size > 1 and axis not in named]:
            raise ArgumentError(
                f"{option} has {mesh.axes}, so each position needs a file of its own, but {pattern} "
                f"has no {{{unnamed[0]}}}.\nPut that in the name. An unsharded model needs no mesh."
            )
        self.paths = [
            self._path(dict(zip(mesh.names, mesh.coords(at) or (), strict=True))) for at in mesh.ranks
        ]
        starts = (field.start() for field in _FIELD.finditer(pattern) if field[1] in mesh.names)
        self.root = None if (start := next(starts, None)) is None else os.path.dirname(pattern[:start])

    def _path(self, coords: dict[str, int]) -> str:
        return _FIELD.sub(
            lambda field: format(coords[field[1]], field[2] or "") if field[1] in coords else field[0],
            self.pattern,
        )

    def past_the_mesh(self) -> Iterator[str]:
        """Yield the paths that exist one step past the end of an axis. They suggest a larger mesh."""
        for axis, size in self.mesh.axes.items():
            path = self._path(dict.fromkeys(self.mesh.names, 0) | {axis: size})
            if path not in self.paths and (
                os.path.isfile(path) or (os.path.isdir(path) and os.listdir(path))
            ):
                yield path
