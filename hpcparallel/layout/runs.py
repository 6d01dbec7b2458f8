"""Sets of indices along one dimension, stored as strided runs and never as arrays."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..dtypes import Array
from .limits import counted, spend


class Run(NamedTuple):
    """`repeats` intervals of `length` indices, `stride` apart. Intervals never touch."""

    start: int
    length: int
    stride: int
    repeats: int

    @property
    def size(self) -> int:
        return self.length * self.repeats

    @property
    def stop(self) -> int:
        return self.start + (self.repeats - 1) * self.stride + self.length

    def starts(self) -> range:
        return range(self.start, self.stop, self.stride)


Runs: TypeAlias = tuple[Run, ...]
"""Runs in ascending order, each ending before the next starts."""

Region: TypeAlias = tuple[Runs, ...]
"""A product of index sets, one for each dimension."""


def strided(start: int, length: int, stride: int, repeats: int) -> Runs:
    """Make a run in its simplest form: none if it is empty, one interval if it has no gaps."""
    if length <= 0 or repeats <= 0:
        return ()
    if repeats == 1 or stride == length:
        return (Run(start, length * repeats, length * repeats, 1),)
    return (Run(start, length, stride, repeats),)


def interval(start: int, stop: int) -> Runs:
    return (Run(start, stop - start, stop - start, 1),) if stop > start else ()


def size_of(runs: Runs) -> int:
    return sum(run.length * run.repeats for run in runs)


def indices_of(runs: Runs) -> Array:
    """Return the indices as an array. Planning never needs this."""
    parts = [
        (run.start + run.stride * np.arange(run.repeats)[:, None] + np.arange(run.length)).ravel()
        for run in runs
    ]
    return np.concatenate(parts) if parts else np.empty(0, np.intp)


def indices_at(runs: Runs, places: Any) -> Any:
    """Return `indices_of(runs)[places]` without listing all the indices.

    `places` is an array of NumPy or CuPy.
    """
    indices, passed, reached = places + runs[0].start, 0, runs[0].start
    for run in runs:  # add the gaps that come before each place
        if run.start > reached:
            indices += (places >= passed) * (run.start - reached)
        if run.repeats > 1:
            indices += ((places - passed) // run.length).clip(0, run.repeats - 1) * (run.stride - run.length)
        passed, reached = passed + run.size, run.stop
    return indices


def slice_of(runs: Runs) -> slice | None:
    """Return the same indices as a slice, or None if no slice can express them."""
    if not runs:
        return slice(0, 0)
    if size_of(runs) == runs[-1].stop - runs[0].start:
        return slice(runs[0].start, runs[-1].stop)
    steps = {run.stride for run in runs if run.repeats > 1}
    steps |= {after.start - before.stop + 1 for before, after in itertools.pairwise(runs)}
    if len(steps) == 1 and all(run.length == 1 for run in runs):
        return slice(runs[0].start, runs[-1].stop, steps.pop())
    return None


def clip(run: Run, low: int, high: int) -> Runs:
    """Return the part of `run` in [low, high): its whole intervals, and a partial one at each end."""
    start, length, stride, repeats = run
    if repeats == 1:
        return interval(max(start, low), min(start + length, high))
    first = max(0, (low - start - length) // stride + 1)
    last = min(repeats - 1, (high - 1 - start) // stride)
    if first > last or low >= high:
        return ()
    head: Runs = ()
    tail: Runs = ()
    if (at := start + first * stride) < low:
        head = interval(low, min(at + length, high))
        first += 1
    if first <= last and (at := start + last * stride) + length > high:
        tail = interval(at, high)
        last -= 1
    return head + strided(start + first * stride, length, stride, last - first + 1) + tail


def overlap(a: Run, b: Run) -> Iterator[Run]:
    """Yield the indices that both runs have, as runs that step evenly through each of the two.

    The results may interleave.
    """
    if a.repeats == 1 or b.repeats == 1:
        solid, other = (a, b) if a.repeats == 1 else (b, a)
        yield from clip(other, solid.start, solid.stop)
        return
    coarse, fine = (a, b) if a.stride >= b.stride else (b, a)
    for part in clip(coarse, fine.start, fine.stop):
        yield from _overlap_within(part, fine)


def _overlap_within(coarse: Run, fine: Run) -> Iterator[Run]:
    """Yield the overlap of two runs, where `coarse` lies within the span of `fine`.

    The pattern repeats with the least common multiple of the strides, so one period describes all.
    """
    period = math.lcm(coarse.stride, fine.stride)
    per_period = period // coarse.stride
    periods = coarse.repeats // per_period
    starts = coarse.starts()
    if periods > 1 + coarse.length // fine.stride:
        for start in counted(starts[:per_period], 3):
            for part in clip(fine, start, start + coarse.length):
                for at in part.starts():
                    yield Run(at, part.length, period, periods)
        starts = starts[periods * per_period :]
    for start in counted(starts, 3):
        yield from clip(fine, start, start + coarse.length)


def shared_size(a: Runs, b: Runs) -> int:
    """Count the indices that both have, in a time that doesn't grow with the period of their pattern."""
    total = i = j = 0
    while i < len(a) and j < len(b):
        spend(2)
        for part in clip(a[i], b[j].start, b[j].stop):
            if b[j].repeats == 1:
                total += part.size
            else:
                total += _count_below(b[j], part, part.length) - _count_below(b[j], part, 0)
        i, j = (i + 1, j) if a[i].stop <= b[j].stop else (i, j + 1)
    return total


def _count_below(run: Run, points: Run, shift: int) -> int:
    """Return the sum over x of the number of indices of `run` below x.

    x is `shift` plus each start of `points`, and must lie within the span of `run`.
    """
    # Index y of the run's span is in it if (y + stride) // stride exceeds (y + stride - length) // stride.
    first = points.start + shift - run.start + run.stride

    def quotients_below(start: int) -> int:
        plain, weighted, squared = _floor_sums(points.stride, start, run.stride, points.repeats)
        return start * plain + points.stride * weighted - run.stride * (squared + plain) // 2

    return quotients_below(first) - quotients_below(first - run.length)


def _floor_sums(a: int, b: int, m: int, n: int) -> tuple[int, int, int]:
    """Return the sums of q, i * q and q * q for i below n, where q = (a * i + b) // m.

    This takes as many steps as Euclid's algorithm.
    """
    spend(3)
    (slope, a), (level, b) = divmod(a, m), divmod(b, m)
    plain = weighted = squared = 0
    if top := (a * (n - 1) + b) // m:  # count the same lattice points by rows instead of columns
        f, g, h = _floor_sums(m, m - b - 1, a, top)
        plain = top * (n - 1) - f
        weighted = (top * n * (n - 1) - h - f) // 2
        squared = top * (top + 1) * (n - 1) - 2 * (g + f) - plain
    linear, square = n * (n - 1) // 2, n * (n - 1) * (2 * n - 1) // 6
    line, line_weighted = slope * linear + level * n, slope * square + level * linear
    return (
        plain + line,
        weighted + line_weighted,
        squared + slope * (2 * weighted + line_weighted) + level * (2 * plain + line),
    )
