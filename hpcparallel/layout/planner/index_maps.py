"""Index maps, which say from which source index each target index takes its value."""

import bisect
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..limits import counted, spend
from ..runs import Region, Run, Runs, interval, overlap, shared_size, strided
from ..shapes import Shape
from .transfer import LazySpans, LocalIndexer, Product, Span, Spans


class IndexMap(ABC):
    """A relation between the indices of a source tensor and those of a target."""

    @abstractmethod
    def match(self, source: Region, target: Region) -> Product:
        """Return the elements that the target region takes from the source region."""

    @abstractmethod
    def sources_of(self, target: Region) -> Region:
        """Return a region that includes every source index that `target` needs.

        Its runs may come in any order.
        """

    @abstractmethod
    def targets_of(self, source: Region) -> Region:
        """Return a region that includes every target index that needs `source`.

        Its runs may come in any order.
        """

    def source_shape(self, local_shape: Shape) -> Shape:
        """Return the shape in which transfers address a source shard."""
        return local_shape

    def target_shape(self, local_shape: Shape) -> Shape:
        """Return the shape in which transfers address a target shard."""
        return local_shape


class AffineRange(NamedTuple):
    """A range of `length` index pairs.

    For each t, target index `target + t * target_step` takes source index `source + t * source_step`.
    """

    length: int
    source: int
    target: int
    source_step: int = 1
    target_step: int = 1


class IdentityMap(IndexMap):
    """The map in which each index takes the value of the same index."""

    def match(self, source: Region, target: Region) -> Product:
        return tuple(_in_both(held, wanted) for held, wanted in zip(source, target, strict=True))

    def sources_of(self, target: Region) -> Region:
        return target

    def targets_of(self, source: Region) -> Region:
        return source


class PiecewiseAffineMap(IndexMap):
    """A map with a list of affine ranges for each dimension: slices, shifts, reversals and repeats.

    A target index that is in no range is left as it is.
    """

    def __init__(self, dims: Sequence[Sequence[AffineRange]]) -> None:
        self.dims = dims

    def match(self, source: Region, target: Region) -> Product:
        return tuple(
            tuple(
                span
                for part in ranges
                for span in _spans(
                    _along(held, part.source, part.source_step, part.length),
                    _along(wanted, part.target, part.target_step, part.length),
                )
            )
            for ranges, held, wanted in zip(self.dims, source, target, strict=True)
        )

    def transposed(self) -> "PiecewiseAffineMap":
        """Return the map of the same index pairs, from the target to the source."""
        return PiecewiseAffineMap(
            [[AffineRange(n, t, s, dt, ds) for n, s, t, ds, dt in dim] for dim in self.dims]
        )

    def sources_of(self, target: Region) -> Region:
        return self.transposed().targets_of(target)

    def targets_of(self, source: Region) -> Region:
        return tuple(
            tuple(
                run
                for part in ranges
                for local_run in _along(held, part.source, part.source_step, part.length)
                for run in _image(local_run.run, part.target, part.target_step)
            )
            for ranges, held in zip(self.dims, source, strict=True)
        )


class _LocalRun(NamedTuple):
    """A run, and where its indices lie in a shard."""

    run: Run
    walk: LocalIndexer

    def local(self, index: int) -> int:
        repeat, within = divmod(index - self.run.start, self.run.stride)
        return self.walk.start + repeat * self.walk.jump + within * self.walk.step

    def follow(self, part: Run) -> LocalIndexer:
        start = self.local(part.start)
        jump = self.local(part.start + part.stride) - start if part.repeats > 1 else 0
        return LocalIndexer(start, jump, self.walk.step)


def _local_runs(runs: Runs) -> list[_LocalRun]:
    starts = itertools.accumulate((run.size for run in runs), initial=0)
    return [
        _LocalRun(run, LocalIndexer(start, run.length, 1)) for run, start in zip(runs, starts, strict=False)
    ]


def _in_both(source: Runs, target: Runs) -> Spans:
    spend(4 + 2 * (len(source) + len(target)))
    if all(any(run.repeats > 1 for run in runs) for runs in (source, target)):
        return LazySpans(shared_size(source, target), _common_spans, source, target)
    return tuple(_common_spans(source, target))


def _common_spans(source: Runs, target: Runs) -> Iterator[Span]:
    return _spans(_local_runs(source), _local_runs(target))


def _spans(sources: list[_LocalRun], targets: list[_LocalRun]) -> Iterator[Span]:
    """Yield the intersection of two lists of local runs, each of which is sorted by start."""
    reach = list(itertools.accumulate((local_run.run.stop for local_run in targets), max))
    for source in sources:
        for position in range(bisect.bisect_right(reach, source.run.start), len(targets)):
            target = targets[position]
            if target.run.start >= source.run.stop:
                break
            for part in counted(overlap(source.run, target.run), 4):
                yield Span(part.repeats, part.length, source.follow(part), target.follow(part))


@functools.lru_cache(maxsize=16)  # from one peer to the next, most dimensions stay the same
def _along(runs: Runs, start: int, step: int, length: int) -> list[_LocalRun]:
    """Return the values of t below `length` for which index `start + t * step` is in `runs`."""
    if length <= 0:
        return []
    if step == 0:
        held = [
            local_run for local_run in _local_runs(runs) if any(overlap(local_run.run, Run(start, 1, 1, 1)))
        ]
        return [
            _LocalRun(Run(0, length, length, 1), LocalIndexer(local_run.local(start), 0, 0))
            for local_run in held
        ]
    (visited,) = strided(min(start, start + (length - 1) * step), 1, abs(step), length)
    sign = 1 if step > 0 else -1
    found = []
    for local_run in _local_runs(runs):
        for part in overlap(local_run.run, visited):
            first = part.start if step > 0 else part.stop - 1
            at, jump = local_run.local(first), sign * local_run.follow(part).jump
            (run,) = strided((first - start) // step, part.length, part.stride // abs(step), part.repeats)
            # Single indices that come at consecutive t have merged into one interval.
            found.append(_LocalRun(run, LocalIndexer(at, jump, jump if run.repeats < part.repeats else sign)))
    return sorted(found)


def _image(run: Run, start: int, step: int) -> Runs:
    """Return runs that include `start + t * step` for each t in `run`."""
    low, high = sorted((start + run.start * step, start + (run.stop - 1) * step))
    return (run._replace(start=low),) if abs(step) == 1 else interval(low, high + 1)
