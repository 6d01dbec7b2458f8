"""Cuts as `torch.chunk` does, for DTensor and FSDP2: 10 rows on 4 positions are 3, 3, 3 and 1."""

from ...errors import LayoutError
from ...layout import Layout, Mesh, Segments, Shape
from ...layout.cuts import Blocks, Cut


def chunked(layout: Layout, shape: Shape) -> Layout:
    """Return the layout with `torch.chunk`'s blocks wherever it has those of `numpy.array_split`."""
    cuts = [
        cut and _chunked(cut, extent, layout.mesh) for cut, extent in zip(layout.cuts, shape, strict=False)
    ]
    return Layout(layout.mesh, *cuts, *layout.cuts[len(shape) :])


def _chunked(cut: Cut, extent: int, mesh: Mesh) -> Cut:
    counts = [mesh.axes[axis] for axis in cut.axes if mesh.axes[axis] > 1]
    if cut.is_plain:
        sizes = [extent]
        for count in counts:
            sizes = [piece for size in sizes for piece in _chunk_sizes(size, count)]
        return Blocks(cut.axes, sizes=sizes)
    parts = mesh.size_along(cut.axes)
    if not isinstance(cut, Segments) or cut.align > 1 or not any(size % parts for size in cut.sizes):
        return cut
    if len(counts) > 1 or len(set(cut.sizes)) > 1:
        raise LayoutError(f"To be cut unevenly as torch.chunk does, {cut!r} needs equal sizes and one axis.")
    # There are no more units of this size than positions, so each position takes one or none.
    return Segments(cut.axes, cut.sizes, align=-(-cut.sizes[0] // parts))


def _chunk_sizes(extent: int, count: int) -> list[int]:
    size = -(-extent // count)
    return [max(0, min(size, extent - at * size)) for at in range(count)]
