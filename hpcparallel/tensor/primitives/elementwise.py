"""Runs an elementwise function on the shards. With equal layouts, the ranks never communicate."""

import contextlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from ... import dtypes
from ...comm import check_collective
from ...device import blocks
from ...errors import ArgumentError, UnsupportedError
from ...layout import Layout, Shape
from ...layout.propagation import broadcast_layout
from ..lost_writes import note_write
from ..sharded import MAKE_IT_A_TENSOR, ShardedTensor, in_layout
from .operands import (
    NumpyErrors,
    Operand,
    align_operand,
    as_operand,
    common_group_and_device,
    must_move,
    namespace_for,
)

Compute: TypeAlias = Callable[[ModuleType, list[Any], tuple[Any, ...]], Any]
"""Gets NumPy or CuPy, this rank's part of each input, and a shard or None for each `out`."""


def apply_function(name: str, *operands: Any, out: Any = None, **options: Any) -> ShardedTensor:
    """Apply NumPy's elementwise function `name`, which must return new memory."""

    def compute(xp: ModuleType, parts: list[Any], into: tuple[Any, ...]) -> Any:
        return getattr(xp, name)(*parts, **options, **({} if out is None else {"out": into[0]}))

    return elementwise(name, compute, operands, out)


def compare(relation: Callable[[Any, Any], Any], a: Any, b: Any) -> ShardedTensor:
    """Apply a function of two blocks, such as `operator.eq`, to two operands."""
    return elementwise("a comparison", lambda xp, parts, _: relation(*parts), [a, b])


def elementwise(call: str, compute: Compute, inputs: Sequence[Any], out: Any = None) -> ShardedTensor:
    """Broadcast the inputs to one layout, and make the result from the shard that `compute` returns."""
    return elementwise_outputs(call, compute, inputs, (out,))[0]


def elementwise_outputs(
    call: str, compute: Compute, inputs: Sequence[Any], outs: Sequence[Any], overwrites: bool = False
) -> list[ShardedTensor]:
    """Like `elementwise`, with a result for each of `outs`. For several, `compute` returns a tuple.

    If `compute` `overwrites` any shard that it gets and returns it, the copy of a moved input may be one.
    """
    with NumpyErrors(call):
        operands = [as_operand(each) for each in inputs]
    given = [_checked_out(out) for out in outs if out is not None]
    group, device = common_group_and_device(call, [*given, *operands])
    xp = np if device == "cpu" else namespace_for(call, device, *given, *operands)
    if xp is not np and not all(blocks.is_writable(out.local) for out in given):  # NumPy checks its own
        raise ArgumentError(f"The output of {call} is read-only.\nWrite into t.copy().")
    shape, layout = _result_shape_and_layout(call, given, operands)
    moves = any(out.layout != layout for out in given) or any(
        must_move(each, layout, shape) for each in operands
    )
    # Ranks that move data together also fail together.
    with check_collective(group.context, call) if moves else contextlib.nullcontext():
        parts = [align_operand(each, layout, shape, group, device) for each in operands]
        targets = [None if out is None else in_layout(out, layout) for out in outs]
        with NumpyErrors(call):
            into = tuple(None if each is None else each.local for each in targets)
            if moves and overwrites and not given and len(outs) == 1 and xp is np:
                moved = [
                    part
                    for each, part in zip(operands, parts, strict=True)
                    if must_move(each, layout, shape) and each.shape == shape and not each.layout.partial
                ]
                into = (_with_result_dtype(moved, compute, parts),)
            computed = compute(xp, parts, into)
        blocks.synchronize(device)
        results = []
        for block, target, out in zip(computed if len(outs) > 1 else [computed], targets, outs, strict=True):
            if out is None:
                block = xp.asarray(block)  # NumPy returns a scalar for a 0-d array
                dtypes.movable(block.dtype)
                out = ShardedTensor(block, shape, layout, group)
            elif target is not None and target is not out:
                target.redistribute(out.layout, out=out)
            results.append(out)
    for out in given:
        note_write(out)
    return results


def _with_result_dtype(copies: list[Any], compute: Compute, parts: list[Any]) -> Any:
    """Return one of `copies` that can take the result, or None."""
    if not copies:
        return None
    nothing = [np.empty(0, part.dtype) if isinstance(part, np.ndarray) else part for part in parts]
    dtype = compute(np, nothing, (None,)).dtype
    return next((copy for copy in copies if copy.dtype == dtype), None)


def _result_shape_and_layout(
    call: str, outs: list[ShardedTensor], operands: list[Operand]
) -> tuple[Shape, Layout]:
    """Return the shape of the result, and the layout to compute it in."""
    shapes = [getattr(each, "shape", ()) for each in (*outs, *operands)]
    distinct = set(shapes) - {()}
    try:
        shape = distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)
    except ValueError:
        raise ArgumentError(
            f"The operands of {call} have shapes {', '.join(map(str, shapes))}, which don't broadcast.\n"
            "An array beside a ShardedTensor stands for a whole tensor, not for this rank's shard."
        ) from None
    for out in outs:
        if out.shape != shape:
            raise ArgumentError(
                f"The result of {call} has shape {shape}, and doesn't fit a tensor of shape {out.shape}.\n"
                "Assign it to a new name instead."
            )
    tensors = tuple(
        (each.layout, each.shape) for each in (*outs, *operands) if isinstance(each, ShardedTensor)
    )
    return shape, broadcast_layout(tensors, shape)


def _checked_out(out: Any) -> ShardedTensor:
    if not isinstance(out, ShardedTensor):
        raise UnsupportedError(
            f"A sharded result can't be written into a {type(out).__name__}, as `array += t` or out= asks.\n"
            + MAKE_IT_A_TENSOR
        )
    return out
