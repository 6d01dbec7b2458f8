"""Pictures of layouts, and of the traffic between them."""

import itertools
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..dtypes import Array, DType
from ..layout import Layout, Plan, Shape
from ..layout.limits import MAX_STEPS, check_listing, step_budget
from ..layout.planes import COLOURS, Plane, colour_of, drawn_dims
from ..layout.planner.costs import show_bytes
from .pictures import new_figure, save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_GROUPS = 64
_WORK_LIMIT = 40_000  # the most transfers that a picture visits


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
    cut = drawn_dims(plan.src) + drawn_dims(plan.dst) if plan.shape == plan.new_shape else []
    with step_budget(5 * MAX_STEPS):
        draw_layout(source, plan.src, plan.shape, "Ranks before", prefer=cut)
        draw_layout(target, plan.dst, plan.new_shape, "Ranks after", prefer=cut)
        elements, width, exact = traffic_between_groups(plan)
        draw_traffic(traffic, elements * dtype.itemsize, width, exact)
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
    axes.set_title(title + ("\n(other dimensions at index 0)" if len(shape) > 2 else ""), fontsize=10)
    if 0 in shape:
        axes.text(0.5, 0.5, "no elements", ha="center")
        axes.set_axis_off()
        return
    plane = Plane(layout, shape, prefer)
    rows, columns = plane.rows.shown, plane.columns.shown
    colours, palette = (colour_of(plane.owners), "Set3") if plane.patches else (plane.owners, "viridis")
    image = axes.imshow(
        colours, palette, extent=(0, columns, rows, 0), aspect="auto", interpolation="nearest"
    )
    if plane.patches:
        image.set_clim(-0.5, COLOURS - 0.5)
    else:
        axes.figure.colorbar(image).ax.locator_params(axis="y", integer=True)
    for axis, side in ((axes.yaxis, plane.rows), (axes.xaxis, plane.columns)):
        if side.dim is None:
            axis.set_ticks([])
        else:
            axis.set_label_text(str(side))
            axis.get_major_locator().set_params(integer=True, nbins=5)  # type: ignore[call-arg]
    for top, left, bottom, right, _, label in plane.patches:
        xs, ys = np.array([left, right]) * columns, np.array([top, bottom]) * rows
        axes.fill(xs[[0, 1, 1, 0]], ys[[0, 0, 1, 1]], fill=False, edgecolor="white", linewidth=1)
        upright = len(label) > 40 * (right - left) and len(label) > 2
        axes.text(xs.mean(), ys.mean(), label, ha="center", va="center", fontsize=8, rotation=90 * upright)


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


def draw_traffic(axes: "Axes", nbytes: Array, width: int, exact: bool = True) -> None:
    """Internal: draw the bytes that each group of `width` ranks (row) sends to each (column)."""
    end = len(nbytes) * width - 0.5
    image = axes.imshow(
        nbytes, "Blues", vmin=0, vmax=max(nbytes.max(), 1), extent=(-0.5, end, end, -0.5), aspect="auto"
    )
    grouped = f"\n(between groups of {width:,} ranks)" if width > 1 else ""
    axes.set_title(f"Traffic: {'' if exact else 'about '}{show_bytes(nbytes.sum())}{grouped}", fontsize=10)
    axes.set(xlabel="receiver", ylabel="sender")
    axes.locator_params(integer=True, nbins=8 if end < 1000 else 4, min_n_ticks=1)
    ticks = np.linspace(0, nbytes.max(), 5 if nbytes.any() else 1).tolist()
    axes.figure.colorbar(image).set_ticks(ticks, labels=[show_bytes(tick) for tick in ticks])
