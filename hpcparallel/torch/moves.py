"""The differentiable moves between layouts."""

from typing import Any

import torch

from ..comm import Group, as_group, guard_collective
from ..errors import UnsupportedError
from ..layout import Layout, plan
from ..layout.shapes import ShapeLike, as_shape
from ..tensor.boundaries import Boundary, Halo, absent_cells, boundary_modes, halo_widths, without_cells
from ..tensor.halo import require_contiguous_where_padded
from .autograd import differentiable, entry_point
from .operators import HaloOperator, PlanOperator
from .shards import shard_in


@entry_point
def redistribute(
    x: torch.Tensor | None, shape: ShapeLike, src: Layout, dst: Layout, *, group: Group | None = None
) -> torch.Tensor:
    """Return this rank's shard of the same tensor in another layout.

    Collective, and so is its backward pass, which runs `hp.plan(shape, src, dst).transposed()`.

    Parameters
    ----------
    x : torch.Tensor or None
        This rank's shard. A rank outside the mesh of `src` passes None, or any tensor without elements.
    shape : int or sequence of int
        The shape of the whole tensor.
    src, dst : Layout
        The layout that it has, and the one that it should get.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.

    Returns
    -------
    torch.Tensor
        It has no elements outside the mesh of `dst`.

    Examples
    --------
    >>> import torch
    >>> mesh = world.mesh("x")
    >>> x = torch.ones(2, 6, requires_grad=True)
    >>> y = hp.torch.redistribute(x, (4, 6), hp.Layout(mesh, "x"), hp.Layout(mesh, None, "x"))
    >>> y.sum().backward()
    >>> tuple(y.shape), tuple(x.grad.shape)
    ((4, 3), (2, 6))
    """
    context, call = as_group(group).context, "hp.torch.redistribute"
    with guard_collective(context, call):
        moved = plan(shape, context.check_layout(src), context.check_layout(dst))
        x = shard_in(src, moved.shape, x, context, call)
    return differentiable(PlanOperator(context, call, moved), x)


@entry_point
def pad_halo(
    x: torch.Tensor | None,
    shape: ShapeLike,
    layout: Layout,
    halo: Halo,
    boundary: Boundary = "constant",
    *,
    cval: Any = 0,
    group: Group | None = None,
) -> torch.Tensor:
    """Return this rank's shard with ghost cells around it, corners included.

    Collective, and so is its backward pass, which adds each ghost cell's gradient to that of the cell that it
    stands for. A pending sum is taken first. A shard without elements stays without.

    Parameters
    ----------
    x : torch.Tensor or None
        This rank's shard. A rank outside the mesh passes None, or any tensor without elements.
    shape : int or sequence of int
        The shape of the whole tensor.
    layout : Layout
        How it is cut. A dimension with ghost cells must be whole, or in contiguous blocks.
    halo : int or sequence
        How many ghost cells each side gets: an int, or for each dimension an int or `(before, after)`.
    boundary : str or sequence
        The rule at the tensor's edges, named as in `scipy.ndimage`: one name, or for each dimension a name
        or `(before, after)`. PyTorch's "reflect" is "mirror" here. "none" adds no ghost cells there.
    cval : scalar or sequence
        The value beyond a "constant" edge: one, or for each dimension one or `(before, after)`.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.

    Returns
    -------
    torch.Tensor

    Examples
    --------
    >>> import torch
    >>> x = torch.ones(2, requires_grad=True)
    >>> padded = hp.torch.pad_halo(x, 4, hp.Layout(world.mesh("x"), "x"), 1, "wrap")
    >>> padded.sum().backward()
    >>> padded.tolist(), x.grad.tolist()
    ([1.0, 1.0, 1.0, 1.0], [2.0, 2.0])
    """
    context, call = as_group(group).context, "hp.torch.pad_halo"
    with guard_collective(context, call):
        shape = as_shape(shape)
        widths, modes = halo_widths(halo, len(shape)), boundary_modes(boundary, len(shape))
        region = context.check_layout(layout).place(shape).region_of(context.rank)
        require_contiguous_where_padded(layout.resolved(), widths)
        if getattr(cval, "requires_grad", False):
            raise UnsupportedError(f"{call} gives cval no gradient. Pass a number.")
        x = shard_in(layout, shape, x, context, call)
    if layout.partial:
        x = differentiable(PlanOperator(context, call, plan(shape, layout, layout.resolved())), x)
    padded = differentiable(HaloOperator(context, call, layout.resolved(), shape, widths, modes, cval), x)
    absent = absent_cells(region, shape, widths, modes)
    return padded[without_cells(absent)] if any(map(any, absent)) else padded
