"""Keeps large results cut. A library knows nothing of layouts, so it would never cut one again."""

from collections.abc import Sequence
from typing import Any

from ..device import blocks
from ..layout.propagation import cut_dims, even_blocks
from ..tensor import ShardedTensor
from ..tensor.lost_writes import watch_copy
from ..tensor.primitives import operands
from ..tensor.primitives.operands import align_operand, is_small, tensors_in


def is_whole(t: Any) -> bool:
    """Return whether `t` is a tensor of which each rank of its mesh holds all. A deferred one holds none."""
    return type(t) is ShardedTensor and not t.layout.partial and not cut_dims(t.layout, t.shape)


def cut_if_large(result: Any, sources: Sequence[Any]) -> Any:
    """Return `result`, cut if it is large, unless a source that large was whole too. Not collective."""
    if not is_whole(result) or is_small(result):
        return result
    tensors = list(tensors_in(sources))
    stays_whole = all(map(is_whole, tensors)) and any(t.size >= result.size for t in tensors)
    return result if stays_whole else _cut(result)


def cut_before_growing(parts: Sequence[Any], size: int) -> Sequence[Any]:
    """Return `parts`, with one cut if they would make a large whole of `size` elements. Not collective."""
    tensors = list(tensors_in(parts))
    if not (tensors and all(map(is_whole, tensors))):
        return parts
    lead = max(tensors, key=lambda t: t.size)
    if size <= lead.size or size * max(t.itemsize for t in tensors) <= operands.SMALL_BYTES:
        return parts
    cut = _cut(lead)
    return [cut if part is lead else part for part in parts]


def _cut(t: ShardedTensor) -> ShardedTensor:
    layout = even_blocks(t.layout.mesh, t.shape, range(t.ndim))
    part = align_operand(t, layout, t.shape, t.group, t.device)
    result = ShardedTensor(blocks.copy_to(part, t.device), t.shape, layout, t.group)
    return watch_copy(result, t, t._watch.what) if t._watch else result
