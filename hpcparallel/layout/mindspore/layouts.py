"""Reads MindSpore's `dev_matrix` and `tensor_map`."""

from collections.abc import Iterable, Sequence
from typing import Any

from ...errors import LayoutError
from ..layout import Layout
from ..mesh import Mesh
from ..shapes import Shape, as_shape, is_list, whole_number


def layout(
    dev_matrix: Sequence[int],
    tensor_map: Sequence[int | Sequence[int]],
    dev_list: Iterable[int] | None = None,
) -> Layout:
    """Return the layout that MindSpore means by a device matrix and a tensor map.

    Needs no MPI.

    Parameters
    ----------
    dev_matrix : sequence of int
        The size of each mesh axis. The axis m places from the right is named "dm".
    tensor_map : sequence of int or of tuple of int
        One entry for each dimension. m cuts it over axis "dm", and -1 leaves it whole. A tuple cuts it over
        several axes, with the outermost first.
    dev_list : iterable of int, optional
        The ranks, in row-major order. By default they are 0, 1, 2 and so on.

    Returns
    -------
    Layout

    Examples
    --------
    >>> hp.mindspore.layout([2, 4], [1, 0])
    Layout(Mesh({'d1': 2, 'd0': 4}), 'd1', 'd0')
    """
    if not (is_list(dev_matrix) and is_list(tensor_map)):
        raise LayoutError(f"dev_matrix and tensor_map must be lists, not {dev_matrix!r} and {tensor_map!r}.")
    sizes = as_shape(list(dev_matrix), least=1)
    entries = [_places(entry) for entry in tensor_map]
    used = [place for entry in entries for place in entry]
    if any(place >= len(sizes) for place in used) or len(set(used)) < len(used):
        raise LayoutError(
            f"tensor_map {tensor_map} names an axis twice, or one that dev_matrix {list(sizes)} lacks.\n"
            f"Use each number below {len(sizes)} at most once, and -1 for a whole dimension."
        )
    mesh = Mesh({f"d{len(sizes) - 1 - axis}": size for axis, size in enumerate(sizes)}, ranks=dev_list)
    return Layout(mesh, *([f"d{place}" for place in entry] or None for entry in entries))


def even_layout(triple: Any, dev_list: Sequence[int]) -> tuple[Layout, Shape]:
    """Read `[dev_matrix, tensor_map, shape]`, which must cut its shape into equal blocks."""
    if not isinstance(triple, list | tuple) or len(triple) != 3:
        raise LayoutError(f"A MindSpore layout is [dev_matrix, tensor_map, shape], not {triple!r}.")
    dev_matrix, tensor_map, extents = triple
    read, shape = layout(dev_matrix, tensor_map, dev_list), as_shape(extents)
    if len(tensor_map) != len(shape):
        raise LayoutError(
            f"tensor_map {tensor_map} has {len(tensor_map)} entries, but shape {shape} has {len(shape)} "
            "dimensions.\nGive one entry for each dimension, with -1 for a whole one."
        )
    for dim, cut in enumerate(read.cuts):
        if cut and shape[dim] % (parts := read.mesh.size_along(cut.axes)):
            raise LayoutError(
                f"MindSpore's operators need equal blocks, but dimension {dim} of shape {shape} "
                f"doesn't divide by {parts}.\nPad it, or use hp.plan, which takes uneven cuts."
            )
    return read, shape


def _places(entry: Any) -> list[int]:
    listed = entry if is_list(entry) else [entry]
    places = [whole_number(place, "An entry of tensor_map", -1) for place in listed]
    return [place for place in places if place != -1]
