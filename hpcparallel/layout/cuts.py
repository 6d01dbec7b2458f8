"""Ways to cut one dimension into pieces."""

import bisect
import itertools
import json
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..dtypes import Array
from ..errors import LayoutError
from .limits import MAX_INDEX, spend
from .mesh import Immutable, plain_names
from .runs import Run, Runs, interval, size_of, strided
from .shapes import Shape, digits_of, is_list, whole_number

Axes: TypeAlias = str | Sequence[str]


class Pieces(ABC):
    """A cut applied to a dimension of known extent. Pieces are numbered row-major over its axes."""

    count: int

    @abstractmethod
    def runs(self, piece: int) -> Runs:
        """Return the indices of one piece."""

    @abstractmethod
    def touching(self, run: Run) -> Iterator[range]:
        """Yield the ranges of pieces that may share indices with `run`, without looking at the others."""

    def owners(self, indices: Array) -> Array:
        """Return the piece that has each of the int64 `indices`. Pieces that overlap have no answer."""
        raise NotImplementedError

    def largest(self) -> int:
        return size_of(self.runs(0))

    def count_meeting(self, start: int, stop: int) -> int | None:
        """Return how many pieces have indices in [start, stop), or None if no formula gives that."""
        return None

    def filled(self) -> tuple[int, Callable[[int], int]]:
        """Return how many pieces may have indices, and a function that gives the n-th of them."""
        return self.count, int


class Cut(Immutable, ABC):
    """A way in which mesh axes divide one dimension."""

    axes: tuple[str, ...]

    @abstractmethod
    def apply(self, shape: Shape, dim: int, parts: tuple[int, ...]) -> Pieces:
        """Internal: cut dimension `dim` of `shape` over mesh axes of sizes `parts`."""

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """Internal: return the constructor's arguments, other than the axes."""

    def check_parts(self, count: int) -> None:
        """Internal: raise unless the cut can make `count` pieces."""

    @property
    def is_plain(self) -> bool:
        """Internal: whether this is `Blocks` without any option."""
        return isinstance(self, Blocks) and not self.options()

    def __repr__(self) -> str:
        axes = json.dumps(self.axes[0] if len(self.axes) == 1 else self.axes, ensure_ascii=False)
        options = "".join(f", {name}={value}" for name, value in self.options().items())
        return f"{type(self).__name__}({axes}{options})"

    def _check_total(self, sizes: Sequence[int], shape: Shape, dim: int, otherwise: str = "") -> None:
        if sum(sizes) != shape[dim]:
            raise LayoutError(
                f"{self!r} covers {sum(sizes)} indices, but dimension {dim} of shape {shape} has "
                f"{shape[dim]}.\nMake the sizes add up to {shape[dim]}{otherwise}."
            )


class Blocks(Cut):
    """A cut of a dimension into one contiguous block for each position on a mesh axis.

    Needs no MPI. By default the blocks are those of `numpy.array_split`.

    Parameters
    ----------
    axis : str or sequence of str
        The mesh axis, or several axes with the outermost first.
    sizes : iterable of int, optional
        The extent of each block. Sizes may be 0, and must add up to the dimension's extent. They can't be
        combined with `weights` or `align`.
    weights : iterable of float, optional
        The relative size of each block.
    align : int, default 1
        Every border between two blocks is a multiple of this.

    Attributes
    ----------
    axes : tuple of str
        The mesh axes.
    sizes, weights : tuple or None
        As given.
    align : int
        As given.

    Examples
    --------
    >>> layout = hp.Layout(hp.Mesh({"x": 2}), hp.Blocks("x", weights=[3, 1]))
    >>> [layout.local_shape(8, rank) for rank in range(2)]
    [(6,), (2,)]
    """

    sizes: tuple[int, ...] | None
    weights: tuple[float, ...] | None
    align: int

    def __init__(
        self,
        axis: Axes,
        *,
        sizes: Iterable[int] | None = None,
        weights: Iterable[float] | None = None,
        align: int = 1,
    ) -> None:
        self._freeze(
            axes=axis_names(axis),
            sizes=None if sizes is None else _sizes(sizes),
            weights=None if weights is None else _weights(weights),
            align=whole_number(align, "align", 1),
        )
        if sizes is not None and (weights is not None or align != 1):
            raise LayoutError(f"{self!r} gives sizes, which leave nothing for weights or align to decide.")

    def options(self) -> dict[str, Any]:
        lists = {"sizes": self.sizes, "weights": self.weights}
        given: dict[str, Any] = {name: list(value) for name, value in lists.items() if value is not None}
        return given | ({"align": self.align} if self.align != 1 else {})

    def check_parts(self, count: int) -> None:
        for name, listed in (("sizes", self.sizes), ("weights", self.weights)):
            if listed is not None and len(listed) != count:
                raise LayoutError(
                    f"{self!r} has {len(listed)} {name}, but the mesh has {count} positions there.\n"
                    f"Give {count} {name}, one for each position."
                )

    def apply(self, shape: Shape, dim: int, parts: tuple[int, ...]) -> Pieces:
        if self.sizes is not None:
            self._check_total(self.sizes, shape, dim, ", or give weights= instead")
            return _Listed(shape[dim], self.sizes)
        if self.weights is not None:
            units = _apportion(-(-shape[dim] // self.align), self.weights)
            return _Listed(shape[dim], [count * self.align for count in units])
        return _Even(shape[dim], parts, self.align)


class Cyclic(Cut):
    """A block-cyclic cut: blocks of equal size go to the positions on a mesh axis in turn.

    Needs no MPI.

    Parameters
    ----------
    axis : str or sequence of str
        The mesh axis, or several axes with the outermost first.
    block : int, default 1
        The number of indices in a block.

    Attributes
    ----------
    axes : tuple of str
        The mesh axes.
    block : int
        As given.

    Examples
    --------
    >>> layout = hp.Layout(hp.Mesh({"x": 2}), hp.Cyclic("x", block=2))
    >>> np.arange(8)[layout.index(8, 1)]
    array([2, 3, 6, 7])
    """

    block: int

    def __init__(self, axis: Axes, *, block: int = 1) -> None:
        self._freeze(axes=axis_names(axis), block=whole_number(block, "block", 1))

    def options(self) -> dict[str, Any]:
        return {"block": self.block}

    def apply(self, shape: Shape, dim: int, parts: tuple[int, ...]) -> Pieces:
        return _Dealt(shape[dim], math.prod(parts), self.block)


class Segments(Cut):
    """A cut of a dimension that consists of segments, each of which is cut into blocks on its own.

    Needs no MPI. A fused QKV weight is cut like this.

    Parameters
    ----------
    axis : str or sequence of str
        The mesh axis, or several axes with the outermost first.
    sizes : iterable of int
        The extent of each segment. They must add up to the dimension's extent.
    align : int, default 1
        Every border within a segment is a multiple of this, counted from the segment's start.

    Attributes
    ----------
    axes : tuple of str
        The mesh axes.
    sizes : tuple of int
        As given.
    align : int
        As given.

    Examples
    --------
    >>> layout = hp.Layout(hp.Mesh({"x": 2}), hp.Segments("x", [4, 2, 2]))
    >>> np.arange(8)[layout.index(8, 0)]
    array([0, 1, 4, 6])
    """

    sizes: tuple[int, ...]
    align: int

    def __init__(self, axis: Axes, sizes: Iterable[int], *, align: int = 1) -> None:
        self._freeze(axes=axis_names(axis), sizes=_sizes(sizes), align=whole_number(align, "align", 1))

    def options(self) -> dict[str, Any]:
        return {"sizes": list(self.sizes)} | ({"align": self.align} if self.align != 1 else {})

    def apply(self, shape: Shape, dim: int, parts: tuple[int, ...]) -> Pieces:
        self._check_total(self.sizes, shape, dim)
        return _Segmented(self.sizes, parts, self.align)


def axis_names(axis: Any) -> tuple[str, ...]:
    names = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not names or not all(isinstance(name, str) for name in names):
        raise LayoutError(f'A mesh axis is a name such as "x", or a tuple of names, not {axis!r}.')
    return plain_names(names)


def whole_dimension(extent: int) -> Pieces:
    return _Even(extent, (), 1)


def _sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    if not is_list(sizes):
        raise LayoutError(f"sizes must be a list of integers, not {sizes!r}.")
    listed = tuple(sizes.tolist() if isinstance(sizes, np.ndarray) else sizes)
    # A quick check, as there may be a size for each of many ranks.
    if set(map(type, listed)) != {int} or min(listed) < 0:
        listed = tuple(whole_number(size, "Each of the sizes") for size in listed)
    if max(listed, default=0) > MAX_INDEX:
        raise LayoutError(f"Each of the sizes must be below 2**63, not {max(listed)}.")
    return listed


def _weights(weights: Iterable[Any]) -> tuple[float, ...]:
    listed = list(weights) if is_list(weights) else []
    numeric = all(isinstance(weight, numbers.Real) and not isinstance(weight, bool) for weight in listed)
    if not (numeric and all(0 <= weight < math.inf for weight in listed) and any(listed)):
        raise LayoutError(f"weights must be finite numbers, none negative and not all 0, not {weights!r}.")
    return tuple(int(weight) if int(weight) == weight else float(weight) for weight in listed)


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Divide `total` in proportion to `weights`, by the method of largest remainders.

    Earlier pieces win a tie, so equal weights give the blocks of `array_split`.
    """
    ratios = [weight.as_integer_ratio() for weight in weights]
    common = max(below for _, below in ratios)  # the denominators are powers of 2
    scaled = [above * (common // below) for above, below in ratios]
    whole = sum(scaled)
    shares = [divmod(total * weight, whole) for weight in scaled]
    counts = [count for count, _ in shares]
    by_remainder = sorted(range(len(shares)), key=lambda piece: -shares[piece][1])
    for piece in by_remainder[: total - sum(counts)]:
        counts[piece] += 1
    return counts


class _Contiguous(Pieces):
    extent: int

    @abstractmethod
    def owner(self, index: int) -> int: ...

    def touching(self, run: Run) -> Iterator[range]:
        spanned = self.between(run.start, run.stop)
        if run.repeats == 1 or run.repeats >= len(spanned):
            yield spanned
        else:
            yield from (self.between(start, start + run.length) for start in run.starts())

    def between(self, start: int, stop: int) -> range:
        start, stop = max(start, 0), min(stop, self.extent)
        return range(self.owner(start), self.owner(stop - 1) + 1) if start < stop else range(0)


class _Even(_Contiguous):
    """The pieces that `array_split` makes over each axis in turn, in units of `align`."""

    def __init__(self, extent: int, parts: tuple[int, ...], align: int) -> None:
        self.extent, self.parts, self.align = extent, parts, align
        self.units = -(-extent // align)
        self.count = math.prod(parts)

    def runs(self, piece: int) -> Runs:
        start, units = 0, self.units
        for digit, part in zip(digits_of(piece, self.parts), self.parts, strict=True):
            small, larger = divmod(units, part)
            start += digit * small + min(digit, larger)
            units = small + (digit < larger)
        return interval(start * self.align, min((start + units) * self.align, self.extent))

    def owner(self, index: int) -> int:
        piece, unit, units = 0, index // self.align, self.units
        for part in self.parts:
            small, larger = divmod(units, part)
            digit = unit // (small + 1) if unit < larger * (small + 1) else (unit - larger) // small
            unit -= digit * small + min(digit, larger)
            units = small + (digit < larger)
            piece = piece * part + digit
        return piece

    def owners(self, indices: Array) -> Any:
        return _even_owners(indices // min(self.align, self.extent), self.units, self.parts)

    def count_meeting(self, start: int, stop: int) -> int:
        # Either no piece is empty, or none has more than one unit.
        return min(len(self.between(start, stop)), (stop - 1) // self.align - start // self.align + 1)

    def filled(self) -> tuple[int, Callable[[int], int]]:
        if self.units >= self.count:
            return super().filled()
        return self.units, lambda unit: self.owner(unit * self.align)


def _even_owners(unit: Array, units: Any, parts: tuple[int, ...]) -> Any:
    """Do what `_Even.owner` does, for an array of units. Each may have its own count of `units`."""
    pieces: Any = 0
    for level, part in enumerate(parts, 1):
        small, larger = np.divmod(units, part)
        # The first quotient is right among the larger pieces and the second after them. Each is too low
        # elsewhere.
        digit = np.maximum(unit // (small + 1), (unit - larger) // np.maximum(small, 1))
        pieces = pieces * part + digit
        if level < len(parts):
            unit, units = unit - digit * small - np.minimum(digit, larger), small + (digit < larger)
    return pieces


class _Listed(_Contiguous):
    """Contiguous pieces whose sizes are given."""

    def __init__(self, extent: int, sizes: Sequence[int]) -> None:
        self.extent, self.count = extent, len(sizes)
        self.borders = [min(border, extent) for border in itertools.accumulate(sizes, initial=0)]

    def runs(self, piece: int) -> Runs:
        return interval(self.borders[piece], self.borders[piece + 1])

    def owner(self, index: int) -> int:
        return bisect.bisect_right(self.borders, index) - 1

    def owners(self, indices: Array) -> Array:
        return np.searchsorted(np.asarray(self.borders, like=indices), indices, "right") - 1

    def largest(self) -> int:
        return max(stop - start for start, stop in itertools.pairwise(self.borders))


class _Dealt(Pieces):
    """The pieces of a `Cyclic` cut."""

    def __init__(self, extent: int, count: int, block: int) -> None:
        self.extent, self.count, self.block = extent, count, block

    def runs(self, piece: int) -> Runs:
        start, period = piece * self.block, self.count * self.block
        whole = max(0, (self.extent - start - self.block) // period + 1)
        return strided(start, self.block, period, whole) + interval(start + whole * period, self.extent)

    def owners(self, indices: Array) -> Any:
        return indices // min(self.block, self.extent) % self.count

    def touching(self, run: Run) -> Iterator[range]:
        period = self.count * self.block
        phases = run.starts()[: period // math.gcd(period, run.stride)]
        if len(phases) >= self.count:
            yield range(self.count)
            return
        for start in phases:
            first = start // self.block % self.count
            stop = first + min(self.count, (start + run.length - 1) // self.block - start // self.block + 1)
            yield range(first, min(stop, self.count))
            yield range(max(0, stop - self.count))

    def count_meeting(self, start: int, stop: int) -> int:
        return min(self.count, (stop - 1) // self.block - start // self.block + 1)

    def filled(self) -> tuple[int, Callable[[int], int]]:
        return min(self.count, -(-self.extent // self.block)), int


class _Segmented(Pieces):
    """The pieces of a `Segments` cut."""

    def __init__(self, sizes: Sequence[int], parts: tuple[int, ...], align: int) -> None:
        starts = itertools.accumulate(sizes, initial=0)
        self.segments = [
            (start, _Even(size, parts, align)) for start, size in zip(starts, sizes, strict=False)
        ]
        self.count, self._parts = math.prod(parts), parts

    def runs(self, piece: int) -> Runs:
        spend(len(self.segments) * (3 + len(self._parts)))
        return tuple(
            run._replace(start=start + run.start)
            for start, pieces in self.segments
            for run in pieces.runs(piece)
        )

    def owners(self, indices: Array) -> Any:
        starts, units = np.array([(at, each.units) for at, each in self.segments], like=indices).T
        at, align = np.searchsorted(starts, indices, "right") - 1, min(self.segments[0][1].align, MAX_INDEX)
        return _even_owners((indices - starts[at]) // align, units[at], self._parts)

    def touching(self, run: Run) -> Iterator[range]:
        for start, pieces in self.segments:
            yield from pieces.touching(run._replace(start=run.start - start))

    def filled(self) -> tuple[int, Callable[[int], int]]:
        # The longest segment has indices in every piece in which a shorter one has any.
        return max(
            (pieces.filled() for _, pieces in self.segments), key=lambda each: each[0], default=(0, int)
        )
