"""Makes a random tensor. A rank computes only its shard, a small tile at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..comm import Group, as_group, propagate_errors
from ..device import blocks
from ..errors import ArgumentError, UnsupportedError
from ..layout import Layout, Shape
from ..layout.layout import slabs
from ..layout.runs import indices_at
from ..layout.shapes import as_shape, c_strides
from ..tensor import ShardedTensor
from ..tensor.creation import holds_the_value
from ..tensor.lost_writes import note_write
from ..tensor.primitives.operands import (
    NumpyErrors,
    align_operand,
    as_array_operand,
    common_group_and_device,
    signatures_of,
    whole_value,
)
from ..tensor.sharded import check_out
from .distributions import Distribution
from .philox import BitGenerator, WordReader

_TILE = 1 << 14


def group_of(given: Group | None, values: Sequence[Any], otherwise: Group | None) -> Group:
    """Return the group that makes a draw: the one given, or else that of the tensors among `values`."""
    groups = (each.group for each in values if isinstance(each, ShardedTensor))
    return as_group(next(groups, otherwise) if given is None else given)


def draw(
    bits: BitGenerator,
    describe: Callable[..., Distribution],
    arguments: Sequence[Any],
    size: Any,
    layout: Layout | None,
    group: Group,
    device: str | None,
    out: Any,
) -> Any:
    """Return the next values of the distribution `describe(*arguments)`, and move `bits` on. Collective."""
    call, context = describe.__name__, group.context
    # The ranks vote even with HPCPARALLEL_CHECK=0, since unequal seeds would go unnoticed for good.
    with propagate_errors(context, call) as agreement, NumpyErrors(call):
        distribution = describe(*arguments)
        parameters = [as_array_operand(each) for each in distribution.parameters]
        result = _target(call, distribution, parameters, size, layout, group, device, out)
        agreement.update(seed=bits._key, position=bits._position, out=out is not None)
        agreement.update(result=signatures_of([result]), parameters=tuple(map(_signature, parameters)))
    with propagate_errors(context, call), NumpyErrors(call):
        frame = result.layout.resolved(), result.shape, group
        parts = [align_operand(each, *frame, _device_of(each)) for each in parameters]
        if holds_the_value(result):
            _fill(result, WordReader(bits._key, bits._position, distribution.width), distribution, parts)
        else:
            blocks.fill(result.local, 0)
    bits._position += result.size * distribution.width
    note_write(result)
    if size is None and out is None and not result.shape:
        value = blocks.on_host(result.local)[()]
        return float(value) if result.dtype.kind == "f" else value
    return result


def _device_of(value: Any) -> str:
    return value.device if isinstance(value, ShardedTensor) else blocks.device_of(value)


def _signature(parameter: Any) -> Any:
    is_number = isinstance(parameter, np.ndarray) and not parameter.ndim
    return repr(parameter.item()) if is_number else signatures_of([parameter])[0]


def _target(
    call: str,
    distribution: Distribution,
    parameters: list[Any],
    size: Any,
    layout: Layout | None,
    group: Group,
    device: str | None,
    out: Any,
) -> ShardedTensor:
    """Return the tensor to fill. For a scalar, that is a 0-d one that every rank has."""
    shapes = [each.shape for each in parameters]
    tensors = [each for each in parameters if isinstance(each, ShardedTensor)]
    shape = (
        as_shape(whole_value(size))
        if size is not None
        else getattr(out, "shape", np.broadcast_shapes(*shapes))
    )
    if np.broadcast_shapes(shape, *shapes) != shape:
        raise ArgumentError(f"The parameters of {call} have shapes {shapes}, which don't fit size {shape}.")
    if tensors and common_group_and_device(call, tensors)[0] is not group:
        raise ArgumentError(f"The tensors of {call} are of {tensors[0].group}, but group= is {group}.")
    if out is not None:
        if not isinstance(out, ShardedTensor):
            raise UnsupportedError(f"out= takes a ShardedTensor, not a {type(out).__name__}.")
        if out.dtype != distribution.dtype:
            raise UnsupportedError(f"out= has dtype {out.dtype}, not {distribution.dtype}.\nGive dtype= too.")
        nothing = blocks.empty((0,), out.dtype, blocks.resolve(device or out.device))
        check_out(out, ShardedTensor(nothing, shape, out.layout, group), layout or out.layout, out.dtype)
        return out
    if size is None and not shape:
        layout, device = slabs(range(group.size), 0), "cpu"
    if layout is None:
        full = (each.layout.resolved() for each in tensors if each.shape == shape)
        layout = next(full, None) or slabs(range(group.size), len(shape))
    local_shape = group.context.check_layout(layout).local_shape(shape, group.rank)
    device = blocks.resolve(device or (tensors[0].device if tensors else "cpu"))
    return ShardedTensor(blocks.empty_shard(local_shape, distribution.dtype, device), shape, layout, group)


def _fill(t: ShardedTensor, reader: WordReader, distribution: Distribution, parts: list[Any]) -> None:
    region = t.layout.place(t.shape).region_of(t.group.rank)
    if region is None or not all(region):
        return
    parts = [blocks.on_host(part).reshape((1,) * (t.ndim - part.ndim) + part.shape) for part in parts]
    for tile in _tiles(t.local.shape):
        indices = np.zeros(1, np.int64)
        for runs, picked, stride in zip(region, tile, c_strides(t.shape), strict=True):
            held = indices_at(runs, np.arange(picked.start, picked.stop))
            indices = (indices[:, None] + held * stride).ravel()
        target = blocks.view(t.local, tile)
        words = [column.reshape(target.shape or 1) for column in reader.at(indices).T]
        values = distribution.formula(*words, *(_part_in(tile, part) for part in parts))
        blocks.assign(target, values.astype(t.dtype, copy=False).reshape(target.shape))


def _part_in(tile: tuple[slice, ...], part: Any) -> Any:
    index = tuple(picked if n > 1 else slice(None) for picked, n in zip(tile, part.shape, strict=True))
    return np.atleast_1d(blocks.view(part, index))


def _tiles(shape: Shape) -> Iterator[tuple[slice, ...]]:
    """Cut a shape into boxes of at most `_TILE` elements, each of which is one row-major stretch."""
    steps = [max(1, _TILE // math.prod(shape[dim + 1 :])) for dim in range(len(shape))]
    for corner in itertools.product(*map(range, [0] * len(shape), shape, steps)):
        yield tuple(slice(at, min(at + step, n)) for at, step, n in zip(corner, steps, shape, strict=True))
