"""The operands of an operation: checking them, and bringing each rank the part that it computes with."""

import functools
from collections.abc import Iterable
from types import TracebackType
from typing import Any, TypeAlias

import numpy as np

from ..comm import Group, check_collective, prepare
from ..comm.messaging.wire import as_plain_block
from ..device import blocks
from ..device.blocks import Block
from ..dtypes import DType, is_extended
from ..errors import ArgumentError, Error, UnsupportedError, also_a
from ..layout import Layout, Mesh, Shape
from ..layout.mesh import same_members
from ..layout.placement import Boxes
from ..layout.planner.move import Move
from ..layout.runs import interval
from ..layout.shapes import as_dimension, is_list
from .picking import picked
from .result_layouts import Origins, broadcast_origins, carried, cut_dims
from .sharded import ShardedTensor, in_layout, resolved

Operand: TypeAlias = Any
"""A ShardedTensor, an array that every rank has whole, or a scalar."""

INSTEAD = "Use t.map(fn) to work on each shard, or t.gather() for the whole as a NumPy array."

# Python's numbers must stay as they are: NumPy promotes them more weakly than arrays.
SCALARS = (bool, int, float, complex, np.generic, type(None))


class NumpyErrors:
    """Within it, what NumPy refuses is raised as an error of ours that is also of NumPy's type."""

    __slots__ = ("_call",)

    def __init__(self, call: str) -> None:
        self._call = call

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, TypeError | ValueError | OverflowError) and not isinstance(error, Error):
            ours = UnsupportedError if isinstance(error, TypeError) else ArgumentError
            raise also_a(ours, type(error), f"In {self._call}: {error}") from error


def as_operand(value: Any) -> Operand:
    if isinstance(value, (ShardedTensor, *SCALARS)):
        return value
    if hasattr(value, "__array_ufunc__") and not blocks.is_block(value):
        raise UnsupportedError(
            f"A ShardedTensor computes with tensors, arrays and scalars, not a {type(value).__name__}.\n"
            "Convert it with np.asarray."
        )
    return as_plain_block(value)


def as_array_operand(value: Any) -> Operand:
    """Like `as_operand`, but a scalar becomes an array."""
    return value if isinstance(value, ShardedTensor) else as_plain_block(as_operand(value))


def first_tensor(values: Iterable[Any]) -> ShardedTensor:
    return next(each for each in values if isinstance(each, ShardedTensor))


def home_of(call: str, operands: Iterable[Operand]) -> tuple[Group, str]:
    """The group and the device that the tensors among `operands` must share."""
    first, *others = (each for each in operands if isinstance(each, ShardedTensor))
    group, device = first.group, first.device
    for other in others:
        if other.group is not group:
            raise ArgumentError(
                f"The tensors of {call} must be of one group, but they are of {group} and {other.group}.\n"
                "Make both with the same group=, or pass one through a channel."
            )
        if other.device != device:
            raise ArgumentError(
                f"The tensors of {call} must be on one device, but they are on {device} and {other.device}.\n"
                "Move one with t.to(device)."
            )
    return group, device


def described(operands: Iterable[Operand]) -> tuple[Any, ...]:
    """What all ranks must agree on about some operands."""
    return tuple(
        tuple(getattr(each, name) for name in ("shape", "dtype", "layout") if hasattr(each, name))
        for each in operands
    )


def as_dimensions(axis: Any, ndim: int) -> tuple[int, ...]:
    """The dimensions that an `axis` argument names, in its order. None is all of them."""
    if axis is None:
        return tuple(range(ndim))
    dims = tuple(as_dimension(each, ndim) for each in (axis if is_list(axis) else (axis,)))
    if len(set(dims)) < len(dims):
        raise ArgumentError(f"Axes {axis} name a dimension twice. Name each once.")
    return dims


def widened(dtype: DType) -> DType:
    """The dtype to accumulate in: float32 for the floats that are narrower."""
    return np.dtype(np.float32) if is_extended(dtype) or dtype.char == "e" else dtype


def on_device(block: Block, device: str) -> Block:
    return block if blocks.device_of(block) == device else blocks.copy_to(block, device)


def aligned(value: Operand, layout: Layout, shape: Shape, group: Group, device: str) -> Any:
    """The part of `value` that broadcasts against this rank's shard of `shape` in `layout`.

    It may share memory with `value`. Collective only if a tensor's shards aren't already those parts.
    """
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, ShardedTensor) and value.layout == layout and value.shape == shape:
        return value.local
    origins = broadcast_origins(value.shape, shape)
    if isinstance(value, ShardedTensor):
        value = resolved(value)
    if is_everywhere(value, layout.mesh):
        return own_part(value, layout, shape, origins, group.rank, device)
    if layout.boxes is None or cut_dims(layout, shape) <= set(origins):
        return in_layout(value, carried(layout, shape, origins, value.shape)).local
    with check_collective(group.context, "broadcasting") as agreement:
        move = _to_projected_boxes(value.layout, value.shape, layout, shape)
        block = blocks.empty(move.target.local_shape(group.rank), value.dtype, device)
        agreement.update(operand=described([value]), shape=shape, layout=layout)
        agreement.then(prepare(group.context, move, value.local, block).run)
    return block


def must_move(value: Operand, layout: Layout, shape: Shape) -> bool:
    """Whether `aligned` is collective for this operand. All ranks get the same answer."""
    if not isinstance(value, ShardedTensor) or (value.layout == layout and value.shape == shape):
        return False
    if value.layout.partial:
        return True
    if is_everywhere(value, layout.mesh):
        return False
    origins = broadcast_origins(value.shape, shape)
    can_follow = layout.boxes is None or cut_dims(layout, shape) <= set(origins)
    return not can_follow or value.layout != carried(layout, shape, origins, value.shape)


def is_everywhere(value: Operand, mesh: Mesh) -> bool:
    """Whether every rank of `mesh` has all of `value`."""
    if not isinstance(value, ShardedTensor):
        return True
    layout = value.layout
    covers = layout.mesh.size == value.group.size or same_members(layout.mesh, mesh)
    return covers and not layout.partial and not cut_dims(layout, value.shape)


def own_part(whole: Operand, layout: Layout, shape: Shape, origins: Origins, rank: int, device: str) -> Block:
    """Of an operand that `is_everywhere`, the indices that `rank` holds of `shape` along `origins`."""
    region = layout.place(shape).region_of(rank)
    if region is None:
        return blocks.empty((0,) * max(1, whole.ndim), whole.dtype, device)
    block = whole.local if isinstance(whole, ShardedTensor) else whole
    blocks.namespace(blocks.device_of(block))
    held = (
        interval(0, n) if dim is None else region[dim] for dim, n in zip(origins, block.shape, strict=True)
    )
    return on_device(picked(block, tuple(held)), device)


def shard_of(whole: Block, like: ShardedTensor) -> Block:
    """This rank's part of an array that broadcasts to the shape of `like`, on the array's own device."""
    origins = broadcast_origins(whole.shape, like.shape)
    return own_part(whole, like.layout, like.shape, origins, like.group.rank, blocks.device_of(whole))


@functools.lru_cache(maxsize=64)
def _to_projected_boxes(source: Layout, own: Shape, layout: Layout, shape: Shape) -> Move:
    """Boxes overlap once a dimension is dropped, which a placement allows and a layout doesn't."""
    placement, origins = layout.place(shape), broadcast_origins(own, shape)
    assert isinstance(placement, Boxes)
    boxes = {
        rank: tuple((0, 1) if dim is None else box[dim] for dim in origins)
        for box, ranks in zip(placement.boxes, placement.holders, strict=True)
        for rank in ranks
    }
    return Move(source.place(own), Boxes(own, boxes))
