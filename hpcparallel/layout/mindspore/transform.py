"""Works out one rank's gathers and slices between two evenly cut layouts.

Write an element's row-major position, and a rank's place in `dev_list`, as mixed-radix numbers. An even
cut then ties one digit of the first to one digit of the second. A gather undoes a tie, and a slice makes one.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...errors import LayoutError
from ..layout import Layout
from ..mesh import distinct_ranks
from ..shapes import Shape, c_strides, reshaped, whole_number
from .layouts import even_layout
from .passes import Operator, fuse_operators


class _Tie(NamedTuple):
    """A digit of the element's position that is tied to a digit of the rank's place.

    A rank holds the elements for which `position // element_stride` equals `place // rank_stride`, modulo
    `size`.
    """

    element_stride: int
    rank_stride: int
    size: int
    dim: int

    def digit(self, place: int) -> int:
        return place // self.rank_stride % self.size

    def clashes(self, other: "_Tie") -> bool:
        """Return whether the two share part of a digit, of the elements or of the ranks."""
        return any(
            self[side] % (other[side] * other.size) and other[side] % (self[side] * self.size)
            for side in (0, 1)
        )


def transform_operators(
    src: Sequence[Any], dst: Sequence[Any], dev_list: Iterable[int], rank: int, *, fuse: bool = True
) -> list[Operator]:
    """Return the MindSpore operators that take one rank's shard from one layout to another.

    Needs no MPI. Both layouts must cut their shapes into equal blocks.

    Parameters
    ----------
    src, dst : sequence
        Each is `[dev_matrix, tensor_map, shape]`.
    dev_list : iterable of int
        The ranks of both layouts. They may be any distinct ranks, in any order.
    rank : int
        The rank whose steps are wanted.
    fuse : bool, default True
        If False, each AllConcat is written as an AllGather, a Split and a Concat.

    Returns
    -------
    list of (str, list of int)
        Reshape, AllConcat and StridedSlice steps, each as a name and its integers.

    Examples
    --------
    >>> src, dst = [[2], [0, -1], [4, 6]], [[2], [-1, 0], [4, 6]]
    >>> hp.mindspore.transform_operators(src, dst, [0, 1], 1)
    [('AllConcat', [0, 1, 0]), ('StridedSlice', [0, 3, 4, 6, 1, 1])]
    """
    ranks = distinct_ranks(dev_list)
    (source, shape), (target, new_shape) = even_layout(src, ranks), even_layout(dst, ranks)
    reshaped(shape, new_shape)
    place = source.mesh.position(whole_number(rank, "rank"))
    if place is None:
        raise LayoutError(f"Rank {rank} is not in dev_list {list(ranks)}.\nAsk for one of those ranks.")
    strides = c_strides(shape) + c_strides(new_shape)
    held, wanted = _refined(_ties(source, shape), _ties(target, new_shape), strides)
    start = source.local_shape(shape, rank)
    shard = _Shard(start, held, place)
    for gathers, slices in _rounds(held, wanted):
        for tie in sorted(gathers):
            shard.gather(tie)
        for tie in sorted(slices, reverse=True):
            shard.slice(tie)
    shard.reshape(target.local_shape(new_shape, rank))
    unfused = list(_spelled_out(shard.operators, ranks))
    return fuse_operators(unfused, start) if fuse else unfused


def _ties(layout: Layout, shape: Shape) -> list[_Tie]:
    mesh, ties = layout.mesh, []
    rank_strides = dict(zip(mesh.names, c_strides(mesh.shape), strict=True))
    for dim, cut in enumerate(layout.cuts):
        stride = math.prod(shape[dim:])
        for axis in cut.axes if cut else ():
            stride //= mesh.axes[axis]
            ties.append(_Tie(stride, rank_strides[axis], mesh.axes[axis], dim))
    return [tie for tie in ties if tie.size > 1 and 0 not in shape]


def _refined(held: list[_Tie], wanted: list[_Tie], strides: Shape) -> tuple[list[_Tie], list[_Tie]]:
    """Split the digits of each side where a digit of the other side or a dimension begins or ends.

    More of them then match.
    """
    dimensions = [_Tie(stride, 1, 1, 0) for stride in strides]
    while True:
        finer = (
            [part for tie in held for part in _split(tie, wanted + dimensions)],
            [part for tie in wanted for part in _split(tie, held + dimensions)],
        )
        if finer == (held, wanted):
            return finer
        held, wanted = finer


def _split(tie: _Tie, others: list[_Tie]) -> list[_Tie]:
    for other, side in itertools.product(others, (0, 1)):
        for border in (other[side], other[side] * other.size):
            if border % tie[side] == 0 and 1 < (inner := math.gcd(border // tie[side], tie.size)) < tie.size:
                outer = _Tie(tie.element_stride * inner, tie.rank_stride * inner, tie.size // inner, tie.dim)
                return [outer, tie._replace(size=inner)]
    return [tie]


def _rounds(held: list[_Tie], wanted: list[_Tie]) -> Iterator[tuple[list[_Tie], list[_Tie]]]:
    """Yield, for each round, the ties to undo and the ties to make.

    The round that leaves the smallest shard is taken first.
    """
    shared = {tie[:3] for tie in held} & {tie[:3] for tie in wanted}
    held, wanted = ([tie for tie in ties if tie[:3] not in shared] for ties in (held, wanted))

    def round_for(goal: _Tie) -> tuple[float, int, list[_Tie], list[_Tie]]:
        gathers = [tie for tie in held if tie.clashes(goal)]
        slices = [tie for tie in wanted if all(old in gathers for old in held if old.clashes(tie))]
        growth = math.prod(tie.size for tie in gathers)
        return growth / math.prod(tie.size for tie in slices) if gathers else 0, growth, gathers, slices

    while wanted:
        *_, gathers, slices = min(map(round_for, wanted))
        yield gathers, slices
        held = [tie for tie in held if tie not in gathers]
        wanted = [tie for tie in wanted if tie not in slices]
    yield held, []


class _Shard:
    """One rank's shard, which records the steps that change it.

    A gather's group is given as places in `dev_list`.
    """

    def __init__(self, shape: Shape, ties: list[_Tie], place: int) -> None:
        self.shape, self.ties, self.place = list(shape), list(ties), place
        self.operators: list[Operator] = []

    def reshape(self, shape: Sequence[int]) -> None:
        if list(shape) != self.shape:
            self.shape = list(shape)
            self.operators.append(("Reshape", list(shape)))

    def gather(self, tie: _Tie) -> None:
        self.ties.remove(tie)
        axis = self._axis_for(tie, 1)
        group = [self.place]
        if self._last_is("AllConcat") and self.operators[-1][1][-1] == axis:
            group = self.operators.pop()[1][:-1]
        shifts = [(digit - tie.digit(self.place)) * tie.rank_stride for digit in range(tie.size)]
        self.operators.append(("AllConcat", [place + shift for shift in shifts for place in group] + [axis]))
        self.shape[axis] *= tie.size

    def slice(self, tie: _Tie) -> None:
        axis, ndim = self._axis_for(tie, tie.size), len(self.shape)
        if not self._last_is("StridedSlice"):
            self.operators.append(("StridedSlice", [0] * ndim + self.shape + [1] * ndim))
        bounds = self.operators[-1][1]
        self.shape[axis] //= tie.size
        bounds[axis] += tie.digit(self.place) * self.shape[axis]
        bounds[ndim + axis] = bounds[axis] + self.shape[axis]
        self.ties.append(tie)

    def _last_is(self, name: str) -> bool:
        return bool(self.operators) and self.operators[-1][0] == name

    def _axis_for(self, tie: _Tie, present: int) -> int:
        """Return the axis whose leading digit is the tie's, and reshape if there is none.

        The shard has `present` values of that digit.
        """
        below = math.prod(other.size for other in self.ties if other.element_stride < tie.element_stride)
        block = tie.element_stride // below * present
        for axis in sorted(range(len(self.shape)), key=lambda axis: axis != tie.dim):
            if math.prod(self.shape[axis:]) == block and self.shape[axis] % present == 0:
                return axis
        self.reshape([math.prod(self.shape) // block, block])
        return 1


def _spelled_out(operators: list[Operator], ranks: Sequence[int]) -> Iterator[Operator]:
    """Yield the operators with each AllConcat unfused, and with ranks in place of their places."""
    for name, ints in operators:
        if name == "AllConcat":
            *group, axis = ints
            yield "AllGather", [ranks[place] for place in group] + [0]
            yield "Split", [0, len(group)]
            yield "Concat", [axis]
        else:
            yield name, ints
