"""Checks the other files that hold a dataset's values. HDF5 silently fills in for a missing or short one."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from ....errors import StorageError
from ....layout.boxes import shape_of
from ....layout.placement import Box
from ...batching.tiles import whole_box
from ...filesystem.extents import Extent

_DEEPEST = 16
_NO_END = 1 << 62


class SourceCheck:
    """Checks the sources of a virtual or external dataset, each only when its values are wanted."""

    def __init__(self, dataset: Any, what: str, open_file: Callable[[str], Any], depth: int = 0) -> None:
        self._dataset, self._what, self._open_file, self._depth = dataset, what, open_file, depth
        self._settings = settings = dataset.id.get_create_plist()
        count = settings.get_virtual_count() if dataset.is_virtual else 0
        boxes = {number: _bounds(settings.get_virtual_vspace(number)) for number in range(count)}
        self._numbers = np.array([number for number, box in boxes.items() if box is not None], int)
        self._boxes = np.array([boxes[n] for n in self._numbers]).reshape(len(self._numbers), dataset.ndim, 2)
        self._external = dataset.external or []

    def require(self, indices: Sequence[range]) -> None:
        """Raise unless every source of these indices is there. The indices must ascend."""
        if not all(indices):
            return
        if self._external:
            self._require_external(indices)
        if len(self._numbers):
            wanted = np.array([(each[0], each[-1] + 1) for each in indices]).reshape(-1, 2)
            starts, stops = np.maximum(self._boxes, wanted)[..., 0], np.minimum(self._boxes, wanted)[..., 1]
            is_left = np.ones(len(self._numbers), bool)
            for at in np.flatnonzero((starts < stops).all(axis=1)):
                if _meets(self._settings.get_virtual_vspace(number := self._numbers[at]), indices):
                    self._require_virtual(number)
                    is_left[at] = False
            self._numbers, self._boxes = self._numbers[is_left], self._boxes[is_left]

    def _require_virtual(self, number: int) -> None:
        settings = self._settings
        names = settings.get_virtual_filename(number), settings.get_virtual_dsetname(number)
        if any("%b" in name.replace("%%", "") for name in names):
            return  # This is a numbered series, which simply ends at its last file.
        path, name = (name.replace("%%", "%") for name in names)
        if self._depth == _DEEPEST:
            raise self._error(f"{name} of {path}", f"has sources that go in a circle, or {_DEEPEST} deep")
        with self._find(path) as file:
            if not isinstance(source := file.get(name), h5py.Dataset):
                raise self._error(file.filename, f"has no dataset {name!r}")
            shape, selected = source.shape or (), settings.get_virtual_srcspace(number)
            box = whole_box(shape)
            if selected.get_select_type() == h5py.h5s.SEL_ALL:
                # A source that has gained rows is fine: it still starts with the same values.
                mapped = settings.get_virtual_vspace(number)
                spare, room = source.size - mapped.get_select_npoints(), shape_of(_bounds(mapped) or ())
                is_short = spare < 0 or (spare > 0 and shape[1:] != room[len(room) - len(shape) + 1 :])
            else:
                box = _bounds(selected) or box
                ends = zip(box, shape, strict=False)
                is_short = len(box) != len(shape) or any(end < stop < _NO_END for (_, stop), end in ends)
            if is_short:
                raise self._error(f"{name} of {file.filename}", f"has shape {shape}, which doesn't fit")
            SourceCheck(source, self._what, self._open_file, self._depth + 1).require(
                list(itertools.starmap(range, box))
            )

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
        """Yield the paths where HDF5 looks for a source, in its order."""
        own = self._dataset.file.filename
        if path == "." or os.path.isabs(path):
            yield own if path == "." else path
            path = os.path.basename(path)
        prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(":")
        prefixes.append(os.fsdecode(self._dataset.id.get_access_plist().get_virtual_prefix()))
        folders = [*filter(None, prefixes), os.path.dirname(own), "", os.path.dirname(os.path.realpath(own))]
        yield from (os.path.join(folder, path) for folder in folders)

    def _require_external(self, indices: Sequence[range]) -> None:
        prefix = os.fsdecode(self._dataset.id.get_access_plist().get_efile_prefix())
        extent = Extent(0, self._dataset.shape, self._dataset.id.get_type().get_size())
        span, start = extent.span(tuple((each[0], each[-1] + 1) for each in indices)), 0
        for name, offset, size in self._external:
            if span.start < start + size and start < span.stop:
                path, needed = os.path.join(prefix, name), offset + min(size, span.stop - start)
                if not os.path.exists(path):
                    raise self._error(path, "is missing")
                if os.path.getsize(path) < needed:
                    raise self._error(path, f"has fewer than the {needed:,} bytes that it should")
            start += size

    def _error(self, source: str, problem: str) -> StorageError:
        return StorageError(
            f"Can't read {self._what}: its source {source} {problem}.\n"
            "Put that file back. Meanwhile, a region= that has nothing of it may still load."
        )


def _meets(space: Any, indices: Sequence[range]) -> bool:
    """Return whether a selection has any of the indices, and change it in doing so.

    Sources may be interleaved, so comparing their bounds is not enough.
    """
    if not indices:
        return True
    start, count, step = zip(*((each[0], len(each), each.step) for each in indices), strict=True)
    space.select_hyperslab(start, count, step, op=h5py.h5s.SELECT_AND)
    return bool(space.get_select_npoints())


def _bounds(space: Any) -> Box | None:
    """Return the box around a selection, or None if it is empty. The box may be unlimited."""
    if space.get_select_type() == h5py.h5s.SEL_NONE:
        return None
    if not space.get_simple_extent_ndims():
        return ()
    if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
        rows = zip(*space.get_regular_hyperslab(), strict=True)
        return tuple((at, min(at + stride * (count - 1) + size, _NO_END)) for at, stride, count, size in rows)
    bounds = space.get_select_bounds()
    return bounds and tuple((first, last + 1) for first, last in zip(*bounds, strict=True))
