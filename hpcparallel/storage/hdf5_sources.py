"""The other files that hold a dataset's values. Where one is missing or short, HDF5 silently fills in."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from ..errors import StorageError
from ..layout.placement import Box

_DEEPEST = 16
_NO_END = 1 << 62


class SourceCheck:
    """Checks the sources of a virtual or external dataset, each once, and only when its values are wanted."""

    def __init__(self, dataset: Any, what: str, open_file: Callable[[str], Any], depth: int = 0) -> None:
        self._dataset, self._what, self._open_file, self._depth = dataset, what, open_file, depth
        self._settings = settings = dataset.id.get_create_plist()
        count = settings.get_virtual_count() if dataset.is_virtual else 0
        boxes = {number: _bounds(settings.get_virtual_vspace(number)) for number in range(count)}
        self._numbers = np.array([number for number, box in boxes.items() if box is not None], int)
        self._boxes = np.array([boxes[n] for n in self._numbers]).reshape(len(self._numbers), dataset.ndim, 2)
        self._external = dataset.external or []

    def require(self, box: Box) -> None:
        """Raise unless all that is mapped to `box` is there."""
        if self._external:
            self._require_external()
        if len(self._numbers):
            wanted = np.array(box).reshape(-1, 2)
            starts, stops = np.maximum(self._boxes, wanted)[..., 0], np.minimum(self._boxes, wanted)[..., 1]
            meets = (starts < stops).all(axis=1)
            for number in self._numbers[meets].tolist():
                self._require_virtual(number)
            self._numbers, self._boxes = self._numbers[~meets], self._boxes[~meets]

    def _require_virtual(self, number: int) -> None:
        settings = self._settings
        names = settings.get_virtual_filename(number), settings.get_virtual_dsetname(number)
        if any("%b" in name.replace("%%", "") for name in names):
            return  # a numbered series, which ends where its files do
        path, name = (name.replace("%%", "%") for name in names)
        if self._depth == _DEEPEST:
            raise self._error(f"{name} of {path}", f"has sources that go in a circle, or {_DEEPEST} deep")
        with self._find(path) as file:
            if not isinstance(source := file.get(name), h5py.Dataset):
                raise self._error(file.filename, f"has no dataset {name!r}")
            shape, selected = source.shape or (), settings.get_virtual_srcspace(number)
            box = tuple((0, extent) for extent in shape)
            if selected.get_select_type() == h5py.h5s.SEL_ALL:
                is_short = source.size != settings.get_virtual_vspace(number).get_select_npoints()
            else:
                box = _bounds(selected) or box
                ends = zip(box, shape, strict=False)
                is_short = len(box) != len(shape) or any(end < stop < _NO_END for (_, stop), end in ends)
            if is_short:
                raise self._error(f"{name} of {file.filename}", f"has shape {shape}, which doesn't fit")
            SourceCheck(source, self._what, self._open_file, self._depth + 1).require(box)

    def _find(self, path: str) -> Any:
        problem = "is missing"
        for place in self._places(path):
            try:
                return self._open_file(place)
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                problem = f"doesn't open ({error})"
        raise self._error(path, problem)

    def _places(self, path: str) -> Iterator[str]:
        """Where HDF5 looks, in its order."""
        own = self._dataset.file.filename
        if path == "." or os.path.isabs(path):
            yield own if path == "." else path
            path = os.path.basename(path)
        prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(":")
        prefixes.append(os.fsdecode(self._dataset.id.get_access_plist().get_virtual_prefix()))
        folders = [*filter(None, prefixes), os.path.dirname(own), "", os.path.dirname(os.path.realpath(own))]
        yield from (os.path.join(folder, path) for folder in folders)

    def _require_external(self) -> None:
        prefix = os.fsdecode(self._dataset.id.get_access_plist().get_efile_prefix())
        left = math.prod(self._dataset.shape) * self._dataset.id.get_type().get_size()
        for name, offset, size in self._external:
            path, needed = os.path.join(prefix, name), min(size, left)
            if needed and not os.path.exists(path):
                raise self._error(path, "is missing")
            if needed and os.path.getsize(path) < offset + needed:
                raise self._error(path, f"has fewer than the {offset + needed:,} bytes that it should")
            left -= needed
        self._external = []

    def _error(self, source: str, problem: str) -> StorageError:
        return StorageError(
            f"Can't read {self._what}: its source {source} {problem}.\n"
            "Put that file back, or load a region= that doesn't need it."
        )


def _bounds(space: Any) -> Box | None:
    """The box around a selection, unless that is empty. It may have no end."""
    if space.get_select_type() == h5py.h5s.SEL_NONE:
        return None
    if not space.get_simple_extent_ndims():
        return ()
    if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
        rows = zip(*space.get_regular_hyperslab(), strict=True)
        return tuple((at, min(at + stride * (count - 1) + size, _NO_END)) for at, stride, count, size in rows)
    bounds = space.get_select_bounds()
    return bounds and tuple((first, last + 1) for first, last in zip(*bounds, strict=True))
