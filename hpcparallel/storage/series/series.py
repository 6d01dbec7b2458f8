"""`Series`: the snapshots of a simulation."""

import contextlib
import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...comm import Group, as_group, propagate_errors
from ...dtypes import Array
from ...errors import ArgumentError, UnsupportedError
from ..filesystem.paths import PathLike, as_path, translate_os_errors
from ..formats.series import catalog
from ..saving import save
from ..writing import as_mapping, group_to_write
from . import folder


class Series:
    """A folder of snapshots, which `load` and h5py read as one tensor, and ParaView as an animation.

    Not collective. The first `write` makes the folder. If it holds a series, that one goes on.

    Parameters
    ----------
    path : str or os.PathLike
        The folder. It must be new, empty or a series.
    spacing, origin : float or sequence of float, optional
        For ParaView: the distance between grid points, and the position of the first. Give one number, or one
        for each dimension of the grid. The defaults are those of the existing series, or else 1 and 0.
    group : Group, optional
        The ranks that write. The default is the tensors' group, and for `truncate` it is `hp.world()`.

    Attributes
    ----------
    path : str
        The folder, as an absolute path.

    Examples
    --------
    >>> series, t = hp.Series("frames"), hp.ones((4, 6), hp.Layout(world.mesh("x"), "x"))
    >>> for step in (0, 10, 20):
    ...     series.write(step, {"u": t * step}, time=step / 100)
    >>> hp.load("frames", "u").shape, series.times.tolist()
    ((3, 4, 6), [0.0, 0.1, 0.2])
    """

    def __init__(
        self,
        path: PathLike,
        *,
        spacing: float | Sequence[float] | None = None,
        origin: float | Sequence[float] | None = None,
        group: Group | None = None,
    ) -> None:
        self.path = os.path.abspath(as_path(path))
        self._group = None if group is None else as_group(group)
        given = {"spacing": spacing, "origin": origin}
        self._geometry = {key: _as_lengths(key, value) for key, value in given.items() if value is not None}
        folder.has_catalog(self.path)  # Refuse a wrong path now, not after the first hour of computing.

    def write(
        self,
        index: int,
        tensors: Mapping[str, Any],
        *,
        time: float | None = None,
        attrs: Mapping[str, Any] | None = None,
        dataset_attrs: Mapping[str, Mapping[str, Any]] | None = None,
        compression: Any = None,
        compression_opts: Any = None,
        max_buffer: int | None = None,
    ) -> None:
        """Add a frame, or replace the one that has this index.

        Collective. The frame appears atomically, and is durable when the call returns.

        Parameters
        ----------
        index : int
            Any number from 0 up, such as the step. Frames are kept in the order of their indices.
        tensors : dict
            ShardedTensors, and arrays and numbers that are equal on all ranks, by name. All frames have the
            same names, shapes and dtypes.
        time : float, optional
            The simulated time. The default is the index.
        attrs, dataset_attrs, compression, compression_opts, max_buffer : optional
            As in `save`, for this frame's file.
        """
        group = group_to_write(self._group, tensors)
        with propagate_errors(group.context, "Series.write") as agreement:
            index, attrs = _as_index(index), as_mapping(attrs, "attrs")
            time = _as_time(index if time is None else time)
            if isinstance(tensors, Mapping) and not tensors:
                raise ArgumentError('A frame needs at least one tensor, as in {"u": t}.')
            if taken := [key for key in ("index", "time") if key in attrs]:
                raise ArgumentError(f"attrs can't have {taken}: a frame gets those from write's arguments.")
            agreement.update(path=self.path, index=index, time=time, geometry=str(self._geometry))
        with contextlib.ExitStack() as stack:
            with self._on_disk(group, "Series.write"):
                if group.rank == 0:
                    stack.enter_context(folder.locked(self.path))
            save(
                folder.draft_path(self.path),
                tensors,
                attrs={**attrs, "index": index, "time": time},
                dataset_attrs=dataset_attrs,
                compression=compression,
                compression_opts=compression_opts,
                group=group,
                max_buffer=max_buffer,
            )
            with self._on_disk(group, "Series.write"), stack:
                if group.rank == 0:
                    folder.add_draft(self.path, index, time, self._geometry)

    def truncate(self, index: int) -> None:
        """Remove the frames from an index on, such as those that an earlier, longer run left.

        Collective. They all go at once. After `truncate(0)`, frames may have other names, shapes and dtypes.

        Parameters
        ----------
        index : int
            The lowest index to remove. No frame needs to have it.
        """
        group = as_group(self._group)
        with propagate_errors(group.context, "Series.truncate") as agreement:
            index = _as_index(index)
            agreement.update(path=self.path, index=index)
        with self._on_disk(group, "Series.truncate"):
            if group.rank == 0 and folder.has_catalog(self.path):
                with folder.locked(self.path):
                    folder.drop_from(self.path, index)

    @property
    def indices(self) -> Array:
        """The frames' indices, which ascend. Needs no MPI."""
        return self._column(catalog.INDEX)

    @property
    def times(self) -> Array:
        """The frames' times, in the order of their indices. Needs no MPI."""
        return self._column(catalog.TIME)

    def __len__(self) -> int:
        if not folder.has_catalog(self.path):
            return 0
        with catalog.opened(self.path) as listed:
            return len(listed)

    def __bool__(self) -> bool:
        # Otherwise `if series: series.write(...)` would never write the first frame.
        return True

    def __repr__(self) -> str:
        return f"Series({self.path!r})"

    def _column(self, name: str) -> Array:
        if not folder.has_catalog(self.path):
            return np.empty(0, catalog.COLUMNS[name])
        with catalog.opened(self.path) as listed:
            return listed.column(name)

    @contextlib.contextmanager
    def _on_disk(self, group: Group, call: str) -> Iterator[None]:
        with propagate_errors(group.context, call), translate_os_errors("write", self.path):
            yield


def _as_index(index: Any) -> int:
    try:
        number = operator.index(index)
    except TypeError:
        raise UnsupportedError(
            f"A frame's index is an integer, not {index!r}. A time goes in time=."
        ) from None
    if not 0 <= number < 2**63:
        raise ArgumentError(f"A frame's index is from 0 to 2**63 - 1, not {number}.")
    return number


def _as_time(time: Any) -> float:
    if np.ndim(time) == 0 and np.can_cast(np.asarray(time).dtype, np.longdouble) and math.isfinite(time):
        return float(time)
    raise ArgumentError(f"time= takes a finite real number, not {time!r}.")


def _as_lengths(key: str, given: Any) -> list[float]:
    with contextlib.suppress(TypeError, ValueError):
        values = np.atleast_1d(np.asarray(given, float))
        is_sound = np.isfinite(values).all() and (key == "origin" or (values > 0).all())
        if is_sound and values.shape in ((1,), (2,), (3,)):
            return [float(value) for value in values]
    kind = "finite" if key == "origin" else "positive"
    raise ArgumentError(f"{key}= takes one to three {kind} numbers, not {given!r}.")
