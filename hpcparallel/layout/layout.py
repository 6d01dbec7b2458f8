"""`Layout`, which says which global indices each rank holds, and its form in JSON."""

import functools
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..errors import LayoutError
from .boxes import OpenBox, read_box, show_box, tile
from .cuts import Axes, Blocks, Cut, Cyclic, Segments, axis_names, whole_dimension
from .limits import check_shape
from .mesh import Immutable, Mesh, distinct_ranks, line_of
from .notebook import as_html
from .owners import finders, owners_of
from .placement import Grid, Placement
from .runs import indices_of, slice_of
from .shapes import Shape, ShapeLike, as_shape, whole_number

Entry: TypeAlias = Axes | Cut | None

_CUTS: dict[str, Any] = {"blocks": Blocks, "cyclic": Cyclic, "segments": Segments}


class Layout(Immutable):
    """An assignment of a tensor's global indices to the ranks of a mesh.

    Needs no MPI. A layout is an immutable, hashable value. Mesh axes that it doesn't use replicate the
    data, and a rank outside the mesh holds nothing.

    Parameters
    ----------
    mesh : Mesh
        The ranks.
    *entries : str, tuple of str, Blocks, Cyclic, Segments or None
        How each dimension is cut. A mesh axis cuts it into even blocks, and so does a tuple of axes, with
        the outermost first. None leaves it whole. Dimensions without an entry are whole too.
    partial : str or sequence of str, optional
        The mesh axes over which a sum is pending. The ranks along them each hold an addend of the tensor.

    Attributes
    ----------
    mesh : Mesh
        The ranks.
    cuts : tuple
        A `Blocks`, `Cyclic`, `Segments` or None for each dimension, up to the last one that is cut.
    partial : tuple of str
        The mesh axes over which a sum is pending.
    boxes : tuple or None
        For a layout from `from_boxes`, the box of each of `mesh.ranks`, as (start, stop) pairs.

    Examples
    --------
    >>> layout = hp.Layout(hp.Mesh({"x": 2, "y": 3}), "x", "y")
    >>> layout.local_shape((10, 7), 4)
    (5, 2)
    >>> layout.index((10, 7), 4)
    (slice(5, 10, None), slice(3, 5, None))
    """

    mesh: Mesh
    cuts: tuple[Cut | None, ...]
    partial: tuple[str, ...]
    boxes: tuple[OpenBox, ...] | None

    def __init__(self, mesh: Mesh, *entries: Entry, partial: Axes | None = None) -> None:
        if not isinstance(mesh, Mesh):
            raise LayoutError(
                f'A layout starts with a mesh, as in Layout(Mesh({{"x": 4}}), "x"), not {mesh!r}.'
            )
        cuts = [entry if entry is None or isinstance(entry, Cut) else Blocks(entry) for entry in entries]
        while cuts and cuts[-1] is None:
            cuts.pop()
        none_pending = partial is None or (isinstance(partial, tuple | list) and not partial)
        pending = () if none_pending else axis_names(partial)
        _check_axes(mesh, [axis for cut in cuts if cut for axis in cut.axes] + list(pending))
        for cut in filter(None, cuts):
            cut.check_parts(mesh.size_along(cut.axes))
        pending = tuple(name for name in mesh.names if name in pending)
        self._freeze(mesh=mesh, cuts=tuple(cuts), partial=pending, boxes=None)

    @classmethod
    def from_boxes(cls, boxes: Mapping[int, slice | Sequence[slice]]) -> "Layout":
        """Make a layout from a decomposition of your own, with one box for each rank.

        Needs no MPI. The boxes must cover the tensor without overlapping, except that equal boxes are
        replicas.

        Parameters
        ----------
        boxes : mapping of int to slice or sequence of slice
            The box of each rank, as slices without steps.

        Returns
        -------
        Layout

        Examples
        --------
        >>> layout = hp.Layout.from_boxes({0: np.s_[:4, :], 1: np.s_[4:, :]})
        >>> layout.local_shape((10, 7), 1)
        (6, 7)
        """
        if not isinstance(boxes, Mapping) or not boxes:
            raise LayoutError(f"from_boxes takes a dict from ranks to their boxes, not {boxes!r}.")
        ranks = sorted(whole_number(rank, "A rank") for rank in boxes)
        read = tuple(read_box(rank, boxes[rank]) for rank in ranks)
        layout = cls.__new__(cls)
        layout._freeze(mesh=line_of(ranks), cuts=(), partial=(), boxes=read)
        return layout

    def index(self, shape: ShapeLike, rank: int) -> tuple[Any, ...]:
        """Return the index that selects a rank's shard from the whole array.

        Needs no MPI.

        Parameters
        ----------
        shape : int or sequence of int
            The shape of the whole tensor.
        rank : int
            A rank of the group.

        Returns
        -------
        tuple
            Slices where they can express the shard, and otherwise arrays from `np.ix_`. The shard is
            `whole[layout.index(whole.shape, rank)]`.
        """
        placement = self.place(as_shape(shape))
        region = placement.region_of(whole_number(rank, "A rank"))
        if region is None:
            return (slice(0, 0),) * len(placement.shape) or (False,)  # a 0-d array has no slices
        slices = tuple(slice_of(runs) for runs in region)
        return np.ix_(*map(indices_of, region)) if None in slices else slices

    def local_shape(self, shape: ShapeLike, rank: int) -> Shape:
        """Return the shape of a rank's shard.

        Needs no MPI.

        Parameters
        ----------
        shape : int or sequence of int
            The shape of the whole tensor.
        rank : int
            A rank of the group. One outside the mesh gets a shape without elements.

        Returns
        -------
        tuple of int
        """
        return self.place(as_shape(shape)).local_shape(whole_number(rank, "A rank"))

    def owner(self, shape: ShapeLike, *indices: Any) -> Any:
        """Return the rank that holds each of these global indices.

        Needs no MPI for integers and arrays. With a ShardedTensor it is collective, and a bad index raises
        on every rank. Of several replicas or addends, it gives the first in `mesh.ranks`.

        Parameters
        ----------
        shape : int or sequence of int
            The shape of the whole tensor.
        *indices : int, array of int or ShardedTensor
            One for each dimension. They broadcast together, and negative ones count from the end.

        Returns
        -------
        int, numpy.ndarray or ShardedTensor
            Ranks as int64, in a tensor or a CuPy array if any of the indices is one.

        Examples
        --------
        >>> layout = hp.Layout(hp.Mesh({"x": 2, "y": 3}), "x", "y")
        >>> layout.owner((10, 7), [0, 4, 5], -1)
        array([2, 2, 5])
        """
        for kind, find in finders.items():
            if any(isinstance(index, kind) for index in indices):
                return find(self, shape, indices)
        ranks = owners_of(self.place(as_shape(shape)), indices)
        return ranks if ranks.ndim else int(ranks)

    def cut(self, dim: int) -> Cut | None:
        """Internal: return the cut of dimension `dim`, or None if it is whole or the layout has boxes."""
        return self.cuts[dim] if dim < len(self.cuts) else None

    def place(self, shape: Shape) -> Placement:
        """Internal: apply the layout to a shape, and raise if it doesn't fit."""
        return _place(self, shape)

    def resolved(self) -> "Layout":
        """Return the layout that a tensor has once its pending sum is added up.

        Needs no MPI.

        Returns
        -------
        Layout
            The same cuts without `partial`, so that those axes replicate.
        """
        return Layout(self.mesh, *self.cuts) if self.partial else self

    def on_ranks(self, ranks: Iterable[int]) -> "Layout":
        """Return the same layout on other ranks.

        Needs no MPI.

        Parameters
        ----------
        ranks : iterable of int
            The rank that replaces each of `mesh.ranks`.

        Returns
        -------
        Layout
        """
        if self.boxes is not None:
            boxes = zip(ranks, self.boxes, strict=True)
            return Layout.from_boxes({rank: [slice(*ends) for ends in box] for rank, box in boxes})
        return Layout(Mesh(self.mesh.axes, ranks=ranks), *self.cuts, partial=self.partial)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return as_html(repr(self), self)

    @functools.cached_property
    def _text(self) -> str:
        if self.boxes is not None:
            boxes = zip(self.mesh.ranks, self.boxes, strict=True)
            return (
                f"Layout.from_boxes({{{', '.join(f'{rank}: np.s_{show_box(box)}' for rank, box in boxes)}}})"
            )
        entries = [_short(cut.axes) if cut and cut.is_plain else repr(cut) for cut in self.cuts]
        pending = [f"partial={_short(self.partial)}"] if self.partial else []
        return f"Layout({', '.join([repr(self.mesh), *entries, *pending])})"


def to_json(layout: Layout) -> dict[str, Any]:
    """Describe a layout in JSON values. Checkpoints store this form."""
    ranks = layout.mesh.ranks
    listed = {"range": [ranks.start, ranks.stop, ranks.step]} if isinstance(ranks, range) else list(ranks)
    if layout.boxes is not None:
        return {"ranks": listed, "boxes": [[list(ends) for ends in box] for box in layout.boxes]}
    cuts = [
        cut and {"kind": type(cut).__name__.lower(), "axes": list(cut.axes), **cut.options()}
        for cut in layout.cuts
    ]
    mesh = [list(axis) for axis in layout.mesh.axes.items()]
    return {"ranks": listed, "mesh": mesh, "cuts": cuts, "partial": list(layout.partial)}


def from_json(description: Mapping[str, Any]) -> Layout:
    """Return the layout that `to_json` described.

    A file may hold anything, so any other input raises LayoutError.
    """
    try:
        return _from_json(description)
    except LayoutError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise LayoutError(
            f"{reprlib.repr(description)} doesn't describe a layout ({type(error).__name__}: {error})."
        ) from error


def _from_json(description: Mapping[str, Any]) -> Layout:
    listed = description["ranks"]
    ranks = range(*listed["range"]) if isinstance(listed, dict) else listed
    if "boxes" in description:
        boxes = zip(distinct_ranks(ranks), description["boxes"], strict=True)
        return Layout.from_boxes({rank: [slice(low, high) for low, high in box] for rank, box in boxes})

    def read_cut(kind: str, axes: list[str], **options: Any) -> Any:
        return _CUTS[kind](axes, **options)

    cuts = [cut and read_cut(**cut) for cut in description["cuts"]]
    return Layout(Mesh(dict(description["mesh"]), ranks=ranks), *cuts, partial=description["partial"])


def as_layout(layout: Any) -> Layout:
    """Return `layout`, or raise if it is not a Layout."""
    if not isinstance(layout, Layout):
        raise LayoutError(f'Expected a layout, such as hp.Layout(mesh, "x"), not {layout!r}.')
    return layout


def slabs(ranks: Sequence[int], ndim: int) -> Layout:
    """Return a layout with even blocks of dimension 0 on `ranks`. A 0-d tensor is replicated."""
    return Layout(line_of(ranks), "x") if ndim else Layout(line_of(ranks))


@functools.lru_cache(maxsize=256)
def _place(layout: Layout, shape: Shape) -> Placement:
    mesh = layout.mesh
    check_shape(shape)
    if (entries := max(map(len, layout.boxes or [layout.cuts]))) > len(shape):
        raise LayoutError(
            f"{layout!r} describes {entries} dimensions, but shape {shape} has {len(shape)}.\n"
            "Give at most one entry for each dimension."
        )
    if layout.boxes is not None:
        return tile(shape, dict(zip(mesh.ranks, layout.boxes, strict=True)))
    dim_axes, pieces = [], []
    for dim, extent in enumerate(shape):
        cut = layout.cut(dim)
        named = [mesh.names.index(name) for name in cut.axes] if cut else []
        axes = tuple(axis for axis in named if mesh.shape[axis] > 1)
        applied = cut and cut.apply(shape, dim, tuple(mesh.shape[axis] for axis in axes))
        dim_axes.append(axes)
        pieces.append(applied if applied and axes else whole_dimension(extent))
    return Grid(shape, mesh, dim_axes, pieces)


def _check_axes(mesh: Mesh, used: list[str]) -> None:
    for name, times in Counter(used).items():
        if name not in mesh.names:
            raise LayoutError(f'{mesh!r} has no axis "{name}".\nUse one of {list(mesh.names)}, or None.')
        if times > 1:
            raise LayoutError(
                f'Axis "{name}" of {mesh!r} is used {times} times.\n'
                "An axis can cut one dimension or carry a pending sum, once: add another axis to the mesh."
            )


def _short(axes: tuple[str, ...]) -> str:
    return repr(axes[0] if len(axes) == 1 else axes)
