"""`Layout.owner` for indices that are tensors."""

from collections.abc import Sequence
from typing import Any

from ..comm import check_collective, propagate_errors
from ..layout import Layout
from ..layout.owners import finders, owners_of
from ..layout.shapes import ShapeLike, as_shape
from .primitives.elementwise import elementwise
from .primitives.operands import first_tensor, signatures_of
from .sharded import ShardedTensor


def owners_as_tensor(layout: Layout, shape: ShapeLike, indices: Sequence[Any]) -> ShardedTensor:
    """Return the rank that holds each index, laid out as an elementwise result is. Collective."""
    lead = first_tensor(indices)
    with check_collective(lead.group.context, "owner") as agreement:
        placement = layout.place(as_shape(shape))
        tensors = (each for each in indices if isinstance(each, ShardedTensor))
        agreement.update(layout=layout, shape=placement.shape, indices=signatures_of(tensors))

    # An index may be out of range on one rank alone.
    with propagate_errors(lead.group.context, "owner"):
        return elementwise("owner", lambda xp, parts, _: owners_of(placement, parts), indices)


finders[ShardedTensor] = owners_as_tensor
