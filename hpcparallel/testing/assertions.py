"""Comparing tensors where they lie."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..comm import Group, allgather_json, as_group, check_collective, propagate_errors
from ..comm.runtime.failures import as_echo, mark_shared
from ..device import blocks
from ..dtypes import Array, is_extended
from ..errors import ArgumentError, UnsupportedError
from ..layout import Layout, Shape
from ..layout.runs import indices_at
from ..tensor import ShardedTensor, from_local
from .replicas import chunks, versions, without_replicas

_CALL = "assert_allclose"


class _Mismatch(NamedTuple):
    """An element that differs. The values are text, so that any dtype can go to the other ranks."""

    place: list[int]
    actual: str
    desired: str


class _Comparison:
    """What one rank has found in blocks of one shape. An element counts once, however many copies differ."""

    def __init__(self, shape: Shape, is_close: Callable[[Array, Array], Any]) -> None:
        self.first: _Mismatch | None = None
        self.largest = 0.0
        self._shape, self._is_close = shape, is_close
        self._wrong: Array | None = None

    @property
    def count(self) -> int:
        return 0 if self._wrong is None else int(np.count_nonzero(self._wrong))

    def add(self, actual: Array, desired: Array) -> None:
        start = 0
        for x, y in chunks(np.broadcast_to(actual, self._shape), np.broadcast_to(desired, self._shape)):
            with np.errstate(all="ignore"):
                wrong = ~self._is_close(_as_numpy(x), _as_numpy(y))
                if wrong.any():
                    self._note(start, wrong, x, y)
            start += x.size

    def _note(self, start: int, wrong: Array, x: Array, y: Array) -> None:
        if self._wrong is None:
            self._wrong = np.zeros(math.prod(self._shape), bool)
        self._wrong[start : start + wrong.size] |= wrong
        at = int(wrong.argmax())
        place = [int(index) for index in np.unravel_index(start + at, self._shape)]
        if self.first is None or place < self.first.place:
            self.first = _Mismatch(place, str(x[at]), str(y[at]))
        gaps = np.abs(_as_numpy(x[wrong]).astype(complex) - _as_numpy(y[wrong]).astype(complex))
        self.largest = float(np.fmax.reduce(gaps, initial=self.largest))


def assert_allclose(
    actual: Any,
    desired: Any,
    rtol: float = 1e-7,
    atol: float = 0,
    equal_nan: bool = True,
    err_msg: str = "",
    verbose: bool = True,
    *,
    strict: bool = False,
    group: Group | None = None,
) -> None:
    """Raise on every rank unless two tensors or arrays are equal within a tolerance.

    Collective over the tensors' group. It means what `numpy.testing.assert_allclose` means, and gathers
    nothing: a rank holds a few shards at most. The layouts may differ, pending sums are taken, and every
    replica is compared. Beside a tensor, an array stands for the whole, and each rank's counts as a replica.
    With no tensor, each rank compares its own two arrays, and all raise if any differ.

    Parameters
    ----------
    actual, desired : ShardedTensor, array_like or scalar
        Numbers of the same shape, on any device. A scalar is compared with every element.
    rtol, atol : float
        An element passes if `abs(actual - desired) <= atol + rtol * abs(desired)`.
    equal_nan : bool
        Whether NaN equals NaN.
    err_msg : str
        Text to add to the message.
    verbose : bool
        Whether the message also gives the shapes, dtypes and layouts.
    strict : bool
        Whether the shapes and dtypes must be the same, even for a scalar.
    group : Group, optional
        The ranks that call, if neither side is a tensor. The default is the world.

    Raises
    ------
    AssertionError
        The same on every rank. It gives the number of elements that differ, and the first of them in
        row-major order, with its global index and both values.

    Examples
    --------
    >>> from hpcparallel.testing import assert_allclose
    >>> whole = np.arange(6.0).reshape(2, 3)
    >>> t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    >>> assert_allclose(t, whole)
    >>> assert_allclose(t, whole.clip(0, 4), verbose=False)
    Traceback (most recent call last):
    AssertionError: Not equal to tolerance rtol=1e-07, atol=0
    Mismatched elements: 1 / 6 (16.7%)
    First mismatch at index (1, 2): actual 5.0, desired 4.0
    Max absolute difference among violations: 1
    """
    __tracebackhide__ = True
    tensors = [side for side in (actual, desired) if isinstance(side, ShardedTensor)]
    ranks = tensors[0].group if tensors else as_group(group)
    with check_collective(ranks.context, _CALL) as agreement:
        if any(tensor.group is not ranks for tensor in tensors) or group not in (None, ranks):
            raise ArgumentError(
                f"The tensors of {_CALL}, and its group=, must be of one group.\n"
                "Make both with the same group=, or pass one through a channel."
            )
        sides = [_as_numbers(actual), _as_numbers(desired)]
        header = f"Not equal to tolerance rtol={float(rtol):g}, atol={float(atol):g}"
        if tensors:
            agreement.update(sides=tuple(map(_describe, sides)), strict=bool(strict))

    def is_close(x: Array, y: Array) -> Any:
        return np.isclose(x, y, rtol=rtol, atol=atol, equal_nan=equal_nan)

    finding = _unlike(sides, strict)
    if tensors and not finding:
        finding = _compare_tensors(sides, ranks, is_close)
    with propagate_errors(ranks.context, _CALL):
        if not tensors and (finding := finding or _compare_arrays(sides, is_close)) and ranks.size > 1:
            finding = f"On rank {ranks.rank}:\n{finding}"
        details = [f" ACTUAL: {_describe(sides[0])}", f" DESIRED: {_describe(sides[1])}"] if verbose else []
        message = finding and "\n".join(filter(None, [header, str(err_msg), finding, *details]))
    if (failing := int(ranks.allreduce(ranks.rank if message else ranks.size, op="min"))) < ranks.size:
        error = AssertionError(ranks.broadcast(message, failing))
        raise mark_shared(as_echo(error, ranks.rank != failing), ranks.context)


def _as_numbers(side: Any) -> Any:
    if isinstance(side, np.ma.MaskedArray):
        raise UnsupportedError(f"{_CALL} would ignore the mask of a masked array. Pass its .filled().")
    if not isinstance(side, ShardedTensor):
        side = blocks.on_host(side)
    if side.dtype.kind not in "biufc" and not is_extended(side.dtype):
        raise UnsupportedError(f"{_CALL} compares numbers, not values of dtype {side.dtype}.")
    return side


def _as_numpy(values: Array) -> Array:
    """Widen the dtypes of ml_dtypes, in which the tolerance itself would be rounded."""
    if not is_extended(values.dtype):
        return values
    return values.astype(complex if "complex" in values.dtype.name else float)


def _describe(side: Any) -> str:
    layout = f", in {side.layout!r}" if isinstance(side, ShardedTensor) else ""
    return f"shape {side.shape}, {side.dtype}{layout}"


def _unlike(sides: list[Any], strict: bool) -> str | None:
    """Return why the two sides can't be compared, if they can't."""
    x, y = sides
    if x.shape != y.shape and (strict or (x.shape and y.shape)):
        return f"(shapes {x.shape}, {y.shape} mismatch)"
    if strict and x.dtype != y.dtype:
        return f"(dtypes {x.dtype}, {y.dtype} mismatch)"
    return None


def _compare_arrays(sides: list[Array], is_close: Callable[[Array, Array], Any]) -> str | None:
    shape = sides[0].shape or sides[1].shape
    found = _Comparison(shape, is_close)
    found.add(*sides)
    return found.first and _summary(found.first, found.count, found.largest, shape)


def _compare_tensors(sides: list[Any], group: Group, is_close: Callable[[Array, Array], Any]) -> str | None:
    """Return the same words on every rank if the sides differ. Collective."""
    shape = sides[0].shape or sides[1].shape
    tensors = [_on_cpu(side, group) for side in sides]
    layout = _finest([tensor for tensor in tensors if tensor.shape == shape], group)
    actuals, desireds = map(versions, tensors)
    found = _Comparison(layout.local_shape(shape, group.rank), is_close)
    for pair in [(each, desireds[0]) for each in actuals] + [(actuals[0], each) for each in desireds[1:]]:
        parts = [_part(tensor, layout) for tensor in pair]
        with propagate_errors(group.context, _CALL):
            if group.rank in layout.mesh.ranks:
                found.add(*parts)
        del parts
    if not group.allreduce(found.count):
        return None

    first = found.first
    if first and (region := layout.place(shape).region_of(group.rank)):
        place = [int(indices_at(runs, np.array(at))) for runs, at in zip(region, first.place, strict=True)]
        first = first._replace(place=place)
    firsts, counts, largest = zip(
        *allgather_json(group.context, [first, found.count, repr(found.largest)]), strict=True
    )
    lines = [_summary(_Mismatch(*min(filter(None, firsts))), sum(counts), max(map(float, largest)), shape)]
    for name, copies in ("actual", actuals), ("desired", desireds):
        if len(copies) > 1:
            lines.append(f"The replicas of {name} differ from each other.")
    return "\n".join(lines)


def _on_cpu(side: Any, group: Group) -> ShardedTensor:
    """Return a side as a tensor on the CPU. An array becomes one that is replicated. Collective."""
    if not isinstance(side, ShardedTensor):
        return from_local(side, Layout(group.mesh("x")), shape=side.shape, group=group)
    return side.to("cpu") if group.allreduce(side.device != "cpu", op="max") else side


def _finest(tensors: list[ShardedTensor], group: Group) -> Layout:
    """Return the layout to compare in: that with the smallest shards, each on one rank. Collective."""
    sizes = group.allreduce([tensor.local.size for tensor in tensors], op="max")
    return without_replicas(tensors[int(sizes.argmin())])


def _part(tensor: ShardedTensor, layout: Layout) -> Array:
    """Return what this rank compares of a tensor. Collective."""
    if not tensor.shape:
        return np.asarray(tensor.gather())
    return np.asarray((tensor if tensor.layout == layout else tensor.redistribute(layout)).local)


def _summary(first: _Mismatch, count: int, largest: float, shape: Shape) -> str:
    size = math.prod(shape)
    return (
        f"Mismatched elements: {count} / {size} ({100 * count / size:.3g}%)\n"
        f"First mismatch at index {tuple(first.place)}: actual {first.actual}, desired {first.desired}"
    ) + (f"\nMax absolute difference among violations: {largest:.8g}" if largest else "")
