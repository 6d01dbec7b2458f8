"""`migrate`, which sends each row of some tensors to the rank that the data names."""

from typing import Any

from ..comm import check_collective, guard_collective, propagate_errors
from ..device import blocks
from ..errors import ArgumentError, UnsupportedError
from ..layout.mesh import line_of
from .primitives.operands import as_array_operand, as_tensor, common_group_and_device, signatures_of
from .primitives.replicated import on_device
from .primitives.rows import Routing, as_rows, from_rows, own_rows
from .sharded import ShardedTensor, in_layout


def migrate(ranks: Any, *tensors: ShardedTensor) -> Any:
    """Send row `i` of each tensor to rank `ranks[i]`.

    Collective. A rank gets its rows in their global order. It holds what it gets, a copy of what it sends,
    and 8 bytes for each row.

    Parameters
    ----------
    ranks : ShardedTensor or array
        A rank of the tensors' group for each row, such as `Layout.owner` gives. It may be on any device.
    *tensors : ShardedTensor
        Tensors in any layouts, whose first dimensions have the length of `ranks`.

    Returns
    -------
    ShardedTensor or tuple of ShardedTensor
        A new tensor for each one given, and no tuple if that is one. They are cut along the first dimension
        over the whole group, so that `.local` has the rows that this rank got.

    Examples
    --------
    >>> t = hp.arange(5, layout=hp.Layout(world.mesh("x"), "x"))
    >>> hp.migrate(t % 2, t).gather()
    array([0, 2, 4, 1, 3])
    """
    lead = next((each for each in (*tensors, ranks) if isinstance(each, ShardedTensor)), None)
    if lead is None:
        raise UnsupportedError("migrate moves ShardedTensors.\nWrap each rank's rows with hp.from_local.")
    group, context = lead.group, lead.group.context
    with check_collective(context, "migrate") as agreement:
        _check(ranks := as_array_operand(ranks), tensors)
        agreement.update(operands=signatures_of([ranks, *tensors]))
    with guard_collective(context, "migrate"):
        # Ascend can't reorder rows, and its data crosses to other ranks through the host anyway.
        device = "cpu" if lead.device.startswith("ascend") else lead.device
        blocks.namespace(device)
        ranks = as_rows(
            _on(ranks, device) if isinstance(ranks, ShardedTensor) else as_tensor(ranks, lead, device)
        )
        with propagate_errors(context, "migrate"):
            for rank in (ranks.local.min(), ranks.local.max()) if ranks.local.size else ():
                context.check_rank(int(rank), "Each of the ranks")
            routing = Routing(group, ranks.local.astype("intp", copy=False))
        mesh = lead.layout.mesh if lead.layout.mesh.size == group.size else line_of(range(group.size))
        arrived = (routing.send(own_rows(in_layout(_on(t, device), ranks.layout))) for t in tensors)
        moved = [_on(from_rows(rows, group, mesh), lead.device) for rows in arrived]
    return moved[0] if len(moved) == 1 else tuple(moved)


def _on(t: ShardedTensor, device: str) -> ShardedTensor:
    """Return `t` on `device`, which may be a view. Not collective."""
    return ShardedTensor(on_device(t.local, device), t.shape, t.layout, t.group)


def _check(ranks: Any, tensors: tuple[Any, ...]) -> None:
    if not tensors or not all(isinstance(each, ShardedTensor) for each in tensors):
        kinds = ", ".join(type(each).__name__ for each in tensors) or "nothing"
        raise UnsupportedError(
            f"migrate moves ShardedTensors, not {kinds}.\nWrap each rank's rows with hp.from_local."
        )
    group, _ = common_group_and_device("migrate", tensors)
    if isinstance(ranks, ShardedTensor) and ranks.group is not group:
        common_group_and_device("migrate", [ranks, *tensors])
    if ranks.dtype.kind not in "iu":
        raise UnsupportedError(f"The ranks of migrate must be integers, not {ranks.dtype}.\nUse astype(int).")
    if ranks.ndim != 1 or any(each.shape[:1] != ranks.shape for each in tensors):
        raise ArgumentError(
            f"migrate needs one rank for each row, but the ranks have shape {ranks.shape} and the tensors "
            f"{', '.join(str(each.shape) for each in tensors)}."
        )
