"""Pictures of layouts, and of the traffic between them."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..dtypes import Array, DType
from ..layout import Cyclic, Layout, Plan, Shape
from ..layout.limits import MAX_STEPS, check_listing, step_budget
from ..layout.placement import Placement
from ..layout.planner.costs import show_bytes
from ..layout.runs import interval
from .pictures import new_figure, save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PIXELS = 128
_MAX_LABELS = 64
_MAX_GROUPS = 64
_WORK_LIMIT = 40_000  # the most transfers that a picture visits


class _Side(NamedTuple):
    """One side of a picture: the first `shown` indices of dimension `dim`.

    `dim` is None if the tensor has too few dimensions.
    """

    dim: int | None
    shown: int

    def samples(self) -> list[int]:
        pixels = min(self.shown, _PIXELS)
        return [(2 * pixel + 1) * self.shown // (2 * pixels) for pixel in range(pixels)]


def draw_plan(plan: Plan, dtype: DType, path: str | os.PathLike[str]) -> None:
    """Write a picture of a plan's two layouts, and of the bytes that pass between ranks.

    Needs no MPI. It needs the `plot` extra.

    Parameters
    ----------
    plan : Plan
        The plan.
    dtype : numpy.dtype
        The tensor's dtype.
    path : str or os.PathLike
        The file. Its suffix names the format, such as .png, .svg or .pdf.
    """
    check_listing(max(plan.src.mesh.size, plan.dst.mesh.size), "A picture of a plan")
    figure = new_figure(13, 4.4)
    source, target, traffic = figure.subplots(1, 3, width_ratios=(1, 1, 1.1))
    cut = _cut_dims(plan.src) + _cut_dims(plan.dst) if plan.shape == plan.new_shape else []
    with step_budget(5 * MAX_STEPS):
        draw_layout(source, plan.src, plan.shape, "Ranks before", prefer=cut)
        draw_layout(target, plan.dst, plan.new_shape, "Ranks after", prefer=cut)
        _draw_traffic(traffic, plan, dtype.itemsize)
    save_figure(figure, path)


def draw_layout(
    axes: "Axes", layout: Layout, shape: Shape, title: str, *, prefer: Sequence[int] = ()
) -> None:
    """Draw one plane of a tensor, coloured by the ranks that hold it.

    Needs no MPI. The plane has the dimensions that are cut, up to two.

    Parameters
    ----------
    axes : matplotlib.axes.Axes
        Where to draw.
    layout : Layout
        The layout.
    shape : tuple of int
        The tensor's shape.
    title : str
        The text above the picture.
    prefer : sequence of int, optional
        The dimensions to show if the layout cuts fewer than two.
    """
    dims = sorted(list(dict.fromkeys([*_cut_dims(layout), *prefer, *range(len(shape))]))[:2])
    axes.set_title(title + ("\n(other dimensions at index 0)" if len(shape) > 2 else ""), fontsize=10)
    if 0 in shape:
        axes.text(0.5, 0.5, "no elements", ha="center")
        axes.set_axis_off()
        return
    rows, columns = [_Side(None, 1)] * (2 - len(dims)) + [_side(layout, shape, dim) for dim in dims]
    placement = layout.place(shape)
    owners = _owners_in_plane(placement, rows, columns)
    bounds = (0, columns.shown, rows.shown, 0)
    patches = list(itertools.islice(_patches(owners), _MAX_LABELS + 1))
    labelled = len(patches) <= _MAX_LABELS
    # The 12 colours shift by one in each cycle, so that ranks 12 apart differ too.
    colours, palette = ((owners + owners // 12) % 12, "Set3") if labelled else (owners, "viridis")
    image = axes.imshow(colours, palette, extent=bounds, aspect="auto", interpolation="nearest")
    if labelled:
        image.set_clim(-0.5, 11.5)
    else:
        axes.figure.colorbar(image).ax.locator_params(axis="y", integer=True)
    for axis, side in ((axes.yaxis, rows), (axes.xaxis, columns)):
        if side.dim is None:
            axis.set_ticks([])
        else:
            cropped = f", first {side.shown:,} of {shape[side.dim]:,}" if side.shown < shape[side.dim] else ""
            axis.set_label_text(f"dimension {side.dim}{cropped}")
            axis.get_major_locator().set_params(integer=True, nbins=5)  # type: ignore[call-arg]
    for top, left, bottom, right in patches if labelled else ():
        xs = np.array([left, right]) * (columns.shown / owners.shape[1])
        ys = np.array([top, bottom]) * (rows.shown / owners.shape[0])
        axes.fill(xs[[0, 1, 1, 0]], ys[[0, 0, 1, 1]], fill=False, edgecolor="white", linewidth=1)
        label = _holders(
            placement, int(owners[top, left]), " + " if layout.partial and _only_addends(layout) else ", "
        )
        upright = len(label) > 40 * (right - left) / owners.shape[1] and len(label) > 2
        axes.text(xs.mean(), ys.mean(), label, ha="center", va="center", fontsize=8, rotation=90 * upright)


def _owners_in_plane(placement: Placement, rows: _Side, columns: _Side) -> Array:
    """Return the first holder of each sampled element."""

    def owner(row: int, column: int) -> int:
        index = [{rows.dim: row, columns.dim: column}.get(dim, 0) for dim in range(len(placement.shape))]
        (cell,) = placement.cells_touching(tuple(interval(at, at + 1) for at in index))
        return placement.holder(cell, 0)

    return np.array([[owner(row, column) for column in columns.samples()] for row in rows.samples()])


def traffic_between_groups(plan: Plan) -> tuple[Array, int, bool]:
    """Internal: return a matrix of the elements that each group of ranks (row) sends to each (column).

    Also return the size of a group, and whether the matrix is exact.
    """
    ranks = 1 + max(plan.src.mesh.highest_rank, plan.dst.mesh.highest_rank)
    effort = 1 + len(plan.receives(plan.dst.mesh.ranks[-1]))
    width = math.ceil(ranks / max(2, min(_MAX_GROUPS, _WORK_LIMIT // effort)))
    groups = math.ceil(ranks / width)
    matrix, exact = np.zeros((groups, groups)), True
    visits = max(1, _WORK_LIMIT // (effort * groups))
    for step in plan.steps:
        members = np.array(step.target.mesh.ranks)
        for group in np.unique(members // width):
            receivers = members[members // width == group]
            visited = np.random.default_rng(0).permutation(receivers)[:visits].tolist()
            exact &= len(visited) == len(receivers)
            for transfer in itertools.chain.from_iterable(map(step.receives, visited)):
                matrix[transfer.peer // width, group] += transfer.size * len(receivers) / len(visited)
    return matrix, width, exact


def _draw_traffic(axes: "Axes", plan: Plan, itemsize: int) -> None:
    elements, width, exact = traffic_between_groups(plan)
    nbytes, end = elements * itemsize, len(elements) * width - 0.5
    image = axes.imshow(
        nbytes, "Blues", vmin=0, vmax=max(nbytes.max(), 1), extent=(-0.5, end, end, -0.5), aspect="auto"
    )
    grouped = f"\n(between groups of {width:,} ranks)" if width > 1 else ""
    axes.set_title(f"Traffic: {'' if exact else 'about '}{show_bytes(nbytes.sum())}{grouped}", fontsize=10)
    axes.set(xlabel="receiver", ylabel="sender")
    axes.locator_params(integer=True, nbins=8 if end < 1000 else 4)
    ticks = np.linspace(0, nbytes.max(), 5 if nbytes.any() else 1).tolist()
    axes.figure.colorbar(image).set_ticks(ticks, labels=[show_bytes(tick) for tick in ticks])


def _cut_dims(layout: Layout) -> list[int]:
    cut = [dim for box in layout.boxes or () for dim, ends in enumerate(box) if ends != (None, None)]
    return cut + [dim for dim, entry in enumerate(layout.cuts) if entry]


def _side(layout: Layout, shape: Shape, dim: int) -> _Side:
    """Return the side for `dim`.

    Sampling a long cyclic dimension would show a false pattern, so only its first periods are drawn.
    """
    cut = layout.cut(dim)
    if isinstance(cut, Cyclic) and shape[dim] > _PIXELS:
        period = cut.block * math.prod(layout.mesh.axes[axis] for axis in cut.axes)
        return _Side(dim, min(shape[dim], 3 * period))
    return _Side(dim, shape[dim])


def _patches(owners: Array) -> Iterator[tuple[int, int, int, int]]:
    """Yield the top, left, bottom and right of each rectangle that has one owner."""
    padded = np.pad(owners, 1, constant_values=-1)
    for top, left in np.argwhere((owners != padded[:-2, 1:-1]) & (owners != padded[1:-1, :-2])).tolist():
        height = np.argmax(padded[top + 1 :, left + 1] != owners[top, left])
        width = np.argmax(padded[top + 1, left + 1 :] != owners[top, left])
        yield top, left, top + int(height), left + int(width)


def _only_addends(layout: Layout) -> bool:
    """Return whether the ranks that hold the same indices all have different addends."""
    cutting = {axis for cut in layout.cuts if cut for axis in cut.axes}
    return set(layout.mesh.names) - cutting == set(layout.partial)


def _holders(placement: Placement, first: int, separator: str) -> str:
    cell = placement.cell(first) or ()
    copies = placement.copies(cell)
    if copies > 4:
        return f"{first} and {copies - 1:,} more"
    return separator.join(str(placement.holder(cell, copy)) for copy in range(copies))
