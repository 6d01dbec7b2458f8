"""Checks the operands of an operation, and brings each rank the part that it computes with."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType, TracebackType
from typing import Any, TypeAlias

import numpy as np

from ...comm import Group, check_collective, prepare
from ...comm.messaging.wire import as_plain_block
from ...device import blocks
from ...device.backends import cuda_calls
from ...device.blocks import Block
from ...errors import ArgumentError, Error, UnsupportedError, also_a
from ...layout import Layout, Shape
from ...layout.mesh import line_of
from ...layout.placement import Boxes
from ...layout.planner.move import Move
from ...layout.propagation import broadcast_origins, cut_dims, even_blocks, propagate_layout
from ...layout.shapes import as_dimension, is_list
from ..sharded import ShardedTensor, in_layout, resolved
from .replicated import is_replicated, on_device, own_part

Axis: TypeAlias = int | Sequence[int] | None

TensorOrScalar: TypeAlias = Any
"""A ShardedTensor, or a NumPy scalar on every rank if no dimension is left."""

Operand: TypeAlias = Any
"""A ShardedTensor, an array that every rank has whole, or a scalar."""


# Python's numbers must stay as they are: NumPy promotes them more weakly than arrays.
SCALARS = (bool, int, float, complex, np.generic, type(None))

SMALL_BYTES = 64 << 10
"""An operation may make a tensor of up to this size whole on every rank."""

_BAD_CALLS = (TypeError, ValueError, OverflowError, NotImplementedError)


class NumpyErrors:
    """A context that turns NumPy's errors into ours. Each can still be caught as NumPy's type."""

    __slots__ = ("_call",)

    def __init__(self, call: str) -> None:
        self._call = call

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, _BAD_CALLS) and not isinstance(error, Error):
            ours = UnsupportedError if isinstance(error, TypeError | NotImplementedError) else ArgumentError
            raise also_a(ours, type(error), f"In {self._call}: {error}") from error

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, made to run in this context."""

        def call(*arguments: Any) -> Any:
            with self:
                return function(*arguments)

        return call


def is_small(t: ShardedTensor) -> bool:
    return t.nbytes <= SMALL_BYTES


def is_foreign(value: Any) -> bool:
    """Return whether `value` is of a type that we don't compute with, and so may handle the call itself."""
    if isinstance(value, (ShardedTensor, *SCALARS)) or blocks.is_block(value):
        return False
    is_array_like = any(hasattr(value, name) for name in ("__len__", "__array__", "__array_interface__"))
    return hasattr(value, "__array_ufunc__") or not is_array_like


def as_operand(value: Any) -> Operand:
    if isinstance(value, (ShardedTensor, *SCALARS)):
        return value
    if hasattr(value, "__array_ufunc__") and not blocks.is_block(value):
        raise UnsupportedError(
            f"A ShardedTensor computes with tensors, arrays and scalars, not a {type(value).__name__}.\n"
            "Convert it with np.asarray."
        )
    if type(block := as_plain_block(value)) is not np.ndarray:
        blocks.memory_of(block).synchronize()  # It may be on another GPU than the tensors.
    return block


def as_array_operand(value: Any) -> Operand:
    """Like `as_operand`, but a scalar becomes an array."""
    return value if isinstance(value, ShardedTensor) else as_plain_block(as_operand(value))


def as_tensor(value: Any, like: ShardedTensor, device: str | None = None) -> Any:
    """Return an operand as a tensor. Not collective.

    An array becomes a replicated view on the ranks of `like`, and by default on its device. It must not be
    written.
    """
    if isinstance(value, ShardedTensor):
        return value
    block, layout = as_array_operand(value), Layout(like.layout.mesh)
    own = block if like.is_member else np.empty(layout.local_shape(block.shape, like.group.rank), block.dtype)
    return ShardedTensor(on_device(own, device or like.device), block.shape, layout, like.group)


def as_tensors(call: str, *values: Any) -> list[Any]:
    """Return operands, of which at least one is a tensor, as tensors of one group."""
    common_group_and_device(call, values)
    return [as_tensor(each, first_tensor(values)) for each in values]


def spread(t: ShardedTensor) -> ShardedTensor:
    """Return `t` if it is cut, and else a copy with its longest dimension cut. Collective only then."""
    if t.layout.cuts or cut_dims(t.layout, t.shape) or not t.ndim:
        return t
    return t.redistribute(even_blocks(t.layout.mesh, t.shape, range(t.ndim)))


def spread_if_growing(t: ShardedTensor, size: int) -> Any:
    """Return `t`, cut if a large result of `size` elements would otherwise be whole on every rank."""
    return spread(t) if size > 2 * t.size and size * t.itemsize > SMALL_BYTES else t


def whole_value(value: Any) -> Any:
    """Return an argument that NumPy needs whole, such as bin edges or a shape, with any tensor gathered.

    That is collective, unless every rank has all of the tensor already.
    """
    if type(value) in (list, tuple):
        return type(value)(map(whole_value, value))
    if not isinstance(value, ShardedTensor):
        return value
    is_here = is_replicated(value, line_of(range(value.group.size)))
    return blocks.copy_to(value.local, "cpu") if is_here else value.gather()


def whole_block(value: Any, device: str) -> Block:
    """Do what `whole_value` does for one operand, but return a block on `device`."""
    if not isinstance(value, ShardedTensor):
        return on_device(as_plain_block(whole_value(value)), device)
    everyone = line_of(range(value.group.size))
    if is_replicated(value, everyone):
        return blocks.copy_to(value.local, device)
    return on_device(value.redistribute(Layout(everyone)).local, device)


def scalar_if_0d(t: Any) -> TensorOrScalar:
    return t if t.ndim else whole_value(t)[()]


def tensors_in(values: Iterable[Any]) -> Iterator[ShardedTensor]:
    for value in values:
        if isinstance(value, ShardedTensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def first_tensor(values: Iterable[Any]) -> ShardedTensor:
    return next(tensors_in(values))


def common_group_and_device(call: str, operands: Iterable[Operand]) -> tuple[Group, str]:
    """Return the group and the device of the tensors among `operands`, which must share both."""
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


def namespace_for(call: str, device: str, *operands: Operand) -> ModuleType:
    """Return the module that computes on a device, or raise if it can't with the operands' dtypes."""
    if (xp := blocks.namespace(device)) is not np:
        for dtype in (each.dtype for each in operands if hasattr(each, "dtype")):
            if not (cuda_calls.computes_with(dtype) or dtype.names):  # CuPy has a few operations on records
                raise cuda_calls.lacking(f"arithmetic on dtype {dtype}, which {call} needs")
    return xp


def signatures_of(operands: Iterable[Operand]) -> tuple[Any, ...]:
    """Return the shapes, dtypes and layouts that all ranks must agree on."""
    return tuple(
        tuple(getattr(each, name) for name in ("shape", "dtype", "layout") if hasattr(each, name))
        for each in operands
    )


def as_dimensions(axis: Any, ndim: int) -> tuple[int, ...]:
    """Return the dimensions that an `axis` argument names, in its order. None names all of them."""
    if axis is None:
        return tuple(range(ndim))
    axis = axis.tolist() if isinstance(axis, ShardedTensor) else axis
    dims = tuple(as_dimension(each, ndim) for each in (axis if is_list(axis) else (axis,)))
    if len(set(dims)) < len(dims):
        raise ArgumentError(f"Axes {axis} name a dimension twice. Name each once.")
    return dims


def align_operand(value: Operand, layout: Layout, shape: Shape, group: Group, device: str) -> Any:
    """Return the part of `value` that broadcasts against this rank's shard of `shape` in `layout`.

    The part may share memory with `value`. Collective only if `must_move` says so.
    """
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, ShardedTensor) and value.layout == layout and value.shape == shape:
        return value.local
    origins = broadcast_origins(value.shape, shape)
    if isinstance(value, ShardedTensor):
        value = resolved(value)
    if is_replicated(value, layout.mesh):
        return own_part(value, layout, shape, origins, group.rank, device)
    if layout.boxes is None or cut_dims(layout, shape) <= set(origins):
        return in_layout(value, propagate_layout(layout, shape, origins, value.shape)).local
    with check_collective(group.context, "broadcasting") as agreement:
        move = _to_projected_boxes(value.layout, value.shape, layout, shape)
        block = blocks.empty(move.target.local_shape(group.rank), value.dtype, device)
        agreement.update(operand=signatures_of([value]), shape=shape, layout=layout)
        agreement.then(prepare(group.context, move, value.local, block).run)
    return block


def must_move(value: Operand, layout: Layout, shape: Shape) -> bool:
    """Return whether `align_operand` is collective for this operand. All ranks get the same answer."""
    if not isinstance(value, ShardedTensor) or (value.layout == layout and value.shape == shape):
        return False
    if value.layout.partial:
        return True
    if is_replicated(value, layout.mesh):
        return False
    origins = broadcast_origins(value.shape, shape)
    can_follow = layout.boxes is None or cut_dims(layout, shape) <= set(origins)
    return not can_follow or value.layout != propagate_layout(layout, shape, origins, value.shape)


@functools.lru_cache(maxsize=64)
def _to_projected_boxes(source: Layout, own: Shape, layout: Layout, shape: Shape) -> Move:
    """Return the move to the boxes of `layout`, less the dimensions that the operand lacks.

    Such boxes may overlap. A placement allows that, but a layout does not.
    """
    placement, origins = layout.place(shape), broadcast_origins(own, shape)
    assert isinstance(placement, Boxes)
    boxes = {
        rank: tuple((0, 1) if dim is None else box[dim] for dim in origins)
        for box, ranks in zip(placement.boxes, placement.holders, strict=True)
        for rank in ranks
    }
    return Move(source.place(own), Boxes(own, boxes))
