"""Passes over any list of operators in MindSpore's encodings."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from ...errors import ArgumentError
from ..shapes import Shape, ShapeLike, as_shape, is_list, whole_number

Operator: TypeAlias = tuple[str, list[int]]

_NAMES = ("Reshape", "AllConcat", "AllGather", "Split", "Concat", "StridedSlice")


def fuse_operators(
    operators: Iterable[Sequence[Any]], local_shape: ShapeLike | None = None
) -> list[Operator]:
    """Replace each AllGather, with its Split and Concat, by one AllConcat.

    Needs no MPI. Unknown operators are kept.

    Parameters
    ----------
    operators : iterable of (str, sequence of int)
        The steps, each as a name and its integers.
    local_shape : int or sequence of int, optional
        The local shape before the first step. If it is given, a gather joins on axis 0 instead when a
        Reshape follows it and all dimensions before its axis have size 1. That is skipped for a list with
        an unknown operator.

    Returns
    -------
    list of (str, list of int)
    """
    remaining, fused = _read(operators), []
    while remaining:
        name, ints = remaining.pop(0)
        if name == "AllGather":
            name = "AllConcat"
            match remaining:
                case [("Split", [0, pieces]), ("Concat", [axis]), *_] if ints[pieces:] == [0]:
                    ints, remaining = [*ints[:-1], axis], remaining[2:]
        fused.append((name, ints))
    if local_shape is None or any(name not in _NAMES for name, _ in fused):
        return fused
    return _with_shortcuts(fused, as_shape(local_shape))


def infer_shapes(operators: Iterable[Sequence[Any]], local_shape: ShapeLike) -> list[Shape]:
    """Return the local shape after each step.

    Needs no MPI. A step that can't run raises `ArgumentError`.

    Parameters
    ----------
    operators : iterable of (str, sequence of int)
        The steps, each as a name and its integers.
    local_shape : int or sequence of int
        The local shape before the first step.

    Returns
    -------
    list of tuple of int
        For a Split, this has the shape of one piece.
    """
    shape, pieces, shapes = as_shape(local_shape), None, []
    for step, (name, ints) in enumerate(_read(operators)):
        try:
            shape = _shape_after(name, ints, shape, pieces)
        except ValueError as error:
            raise ArgumentError(f"Step {step}, {name} {ints}, can't run on shape {shape}: {error}.") from None
        pieces = ints[1] if name == "Split" else None
        shapes.append(shape)
    return shapes


def _read(operators: Iterable[Sequence[Any]]) -> list[Operator]:
    if not is_list(operators):
        raise ArgumentError(f"Give the operators as a list of (name, ints) pairs, not {operators!r}.")
    read = []
    for operator in operators:
        match operator:
            case [str(name), ints] if is_list(ints):
                read.append((name, [whole_number(n, f"Each value of {name}", least=None) for n in ints]))
            case _:
                raise ArgumentError(f'An operator is a pair such as ("Reshape", [2, 4]), not {operator!r}.')
    return read


def _with_shortcuts(operators: list[Operator], local_shape: Shape) -> list[Operator]:
    result: list[Operator] = []
    shapes = [local_shape, *infer_shapes(operators, local_shape)]
    following = [name for name, _ in operators[1:]] + [""]
    for (name, ints), shape, after in zip(operators, shapes, following, strict=False):
        if name == "AllConcat" and after == "Reshape" and set(shape[: ints[-1]]) == {1}:
            if result and result[-1][0] == "Reshape":
                result.pop()
            result += [("Reshape", list(shape[ints[-1] :])), (name, [*ints[:-1], 0])]
        else:
            result.append((name, ints))
    return result


def _shape_after(name: str, ints: list[int], shape: Shape, pieces: int | None) -> Shape:
    if (name == "Concat") != (pieces is not None):
        raise ValueError("a Concat must follow each Split, and nothing else")
    match name, ints:
        case "Reshape", _:
            if min(ints, default=0) < 0 or math.prod(ints) != math.prod(shape):
                raise ValueError(f"the new extents must multiply to {math.prod(shape)}")
            return tuple(ints)
        case "AllConcat" | "AllGather", [_, *others, axis]:
            return _scaled(shape, axis, 1 + len(others), 1)
        case "Split", [axis, count]:
            return _scaled(shape, axis, 1, count)
        case "Concat", [axis]:
            return _scaled(shape, axis, pieces or 1, 1)
        case "StridedSlice", _ if len(ints) == 3 * len(shape):
            return tuple(_sliced(extent, *ints[dim :: len(shape)]) for dim, extent in enumerate(shape))
    raise ValueError("it has the wrong number of values" if name in _NAMES else f"it is not in {_NAMES}")


def _scaled(shape: Shape, axis: int, times: int, over: int) -> Shape:
    if not 0 <= axis < len(shape):
        raise ValueError(f"there is no axis {axis}")
    if over < 1 or shape[axis] % over:
        raise ValueError(f"axis {axis} doesn't divide into {over} equal pieces")
    return (*shape[:axis], shape[axis] * times // over, *shape[axis + 1 :])


def _sliced(extent: int, begin: int, end: int, stride: int) -> int:
    if not 0 <= begin <= end <= extent or stride < 1:
        raise ValueError(f"{begin}:{end}:{stride} is not an ascending slice within {extent}")
    return len(range(begin, end, stride))
