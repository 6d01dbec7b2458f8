"""The differentiable collectives. Each is a plan among the whole group, as those of `Group` are."""

from collections.abc import Sequence

import torch

from ..comm import CommContext, Group, as_group, guard_collective
from ..comm.collectives import addends_of, cut_along, plan_gather, whole_on
from ..comm.exchange.reductions import reduction
from ..device.torch_tensors import dtype_of
from ..errors import UnsupportedError
from ..layout import Blocks, Layout, plan
from ..layout.shapes import as_dimension
from .autograd import differentiable, entry_point
from .operators import PlanOperator
from .shards import absent, described_by, require_tensor, widened


@entry_point
def allreduce(x: torch.Tensor, *, op: str = "sum", group: Group | None = None) -> torch.Tensor:
    """Combine the tensors of all ranks element by element, on every rank.

    Collective, and so is its backward pass, which is the same call on the gradients.

    Parameters
    ----------
    x : torch.Tensor
        This rank's tensor. It has the same shape and dtype on all ranks.
    op : {"sum", "mean", "prod", "min", "max"}, default "sum"
        How the values are combined, as in `Group.allreduce`. Only the first two have a gradient.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.

    Returns
    -------
    torch.Tensor

    Examples
    --------
    >>> import torch
    >>> x = torch.ones(2, requires_grad=True)
    >>> total = hp.torch.allreduce(x)
    >>> total.sum().backward()
    >>> total.tolist(), x.grad.tolist()
    ([2.0, 2.0], [2.0, 2.0])
    """
    context = as_group(group).context
    return _reduce(context, "hp.torch.allreduce", x, op, whole_on(range(context.size)))


@entry_point
def reduce_scatter(
    x: torch.Tensor,
    axis: int = 0,
    *,
    op: str = "sum",
    sizes: Sequence[int] | None = None,
    group: Group | None = None,
) -> torch.Tensor:
    """Combine the tensors of all ranks as `allreduce` does, and give each rank one piece of the result.

    Collective, and so is its backward pass, which is an `allgather`.

    Parameters
    ----------
    x : torch.Tensor
        This rank's tensor. It has the same shape and dtype on all ranks.
    axis : int, default 0
        The dimension along which the result is cut.
    op : {"sum", "mean", "prod", "min", "max"}, default "sum"
        How the values are combined. Only the first two have a gradient.
    sizes : sequence of int, optional
        The size of each rank's piece. By default the result is cut as by `torch.tensor_split`.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.

    Returns
    -------
    torch.Tensor
    """
    context, call = as_group(group).context, "hp.torch.reduce_scatter"
    with guard_collective(context, call):
        axis = as_dimension(axis, require_tensor(x, call).ndim)
        target = cut_along(context.size, axis, Blocks("x", sizes=sizes).sizes)
    return _reduce(context, call, x, op, target)


@entry_point
def allgather(x: torch.Tensor, axis: int = 0, *, group: Group | None = None) -> torch.Tensor:
    """Join the tensors of all ranks, on every rank.

    Collective, and so is its backward pass, which is a `reduce_scatter`.

    Parameters
    ----------
    x : torch.Tensor
        This rank's tensor. A 0-d one counts as a tensor of one element.
    axis : int, default 0
        The dimension to join along. The tensors may differ in size on this one only.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.

    Returns
    -------
    torch.Tensor
    """
    context, call = as_group(group).context, "hp.torch.allgather"
    with guard_collective(context, call):
        x = x if require_tensor(x, call).ndim else x.reshape(1)
        moved = plan_gather(context, call, tuple(x.shape), dtype_of(x), axis, None)
    return differentiable(PlanOperator(context, call, moved), x)


@entry_point
def broadcast(x: torch.Tensor | None = None, root: int = 0, *, group: Group | None = None) -> torch.Tensor:
    """Copy one rank's tensor to every rank.

    Collective, and so is its backward pass, which adds up the gradients on the root.

    Parameters
    ----------
    x : torch.Tensor or None
        Only the root's values are used. Another rank may pass None, or a tensor, whose gradient is zero.
    root : int, default 0
        The rank that has the values.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.

    Returns
    -------
    torch.Tensor
        A copy, on the root too.
    """
    context, call = as_group(group).context, "hp.torch.broadcast"
    with guard_collective(context, call):
        root = context.check_rank(root, "root")
        shape, dtype, device = described_by(root, x, context, call)
        moved = plan(shape, whole_on((root,)), whole_on(range(context.size)))
        if context.rank != root:
            x = absent(x if x is None else require_tensor(x, call), (0,) * max(1, len(shape)), dtype, device)
    return differentiable(PlanOperator(context, call, moved), require_tensor(x, call))


def _reduce(context: CommContext, call: str, x: torch.Tensor, op: str, target: Layout) -> torch.Tensor:
    with guard_collective(context, call):
        reduction(op, dtype_of(require_tensor(x, call)))
        if op not in ("sum", "mean") and x.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(f'{call} has no gradient for op="{op}". Pass x.detach().')
        if op == "mean" and not (x.is_floating_point() or x.is_complex()):
            x = x.double()
        elif op in ("sum", "prod") and x.dtype == torch.bool:
            x = x.long()
        moved = plan(tuple(x.shape), addends_of(context.size), target)
        operand = widened(x) if op == "mean" else x
    result = differentiable(PlanOperator(context, call, moved, op), operand)
    return (result / context.size).to(x.dtype) if op == "mean" else result
