"""Divides each pass of a model into bands, which run one after another, so that files can be streamed."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .auto_mode import cuts_for, evenest
from .costs import BytePrices, doubled
from .cut_dims import CutDims
from .domain import Domain, is_local, whole_targets
from .passes import ModelPass, plan_passes
from .receptive_field import receptive_field
from .schedule import Schedule
from .settings import CHANNEL_MODES, Settings
from .tiling import Targets, Tiling

# The bytes of a band's inputs and outputs on one rank, at first. Bands are then made larger for as long as
# that saves enough overlap.
_FIRST_BYTES = 32 << 20
_WORTHWHILE = 0.95

# Whole rows are the quickest to read and write. So a band is cut across its rows only if that saves this
# factor in work.
_WORTH_CROSSING = 1.5


class Bands(NamedTuple):
    """The bands of a pass. `typical` is the schedule of the middle one, whose pieces all bands use."""

    step: ModelPass
    tiling: Tiling
    typical: Schedule

    @property
    def time(self) -> float:
        return self.tiling.size * self.typical.time

    @property
    def work(self) -> float:
        """A rank's work in all bands, with their overlap."""
        typical = self.typical
        return (
            0
            if self.step.is_shared
            else self.tiling.size * _share_work(typical.cuts, typical.settings, self.step, self.tiling)
        )

    @property
    def memory(self) -> int:
        return self.typical.peak_memory

    def schedules(self) -> Iterator[tuple[Targets, Schedule]]:
        cuts, settings = self.typical.cuts, self.typical.settings
        for targets in self.tiling:
            domain = Domain(cuts, settings, (self.step, targets))
            yield targets, Schedule(cuts, settings, [self.step], domain, self.typical)


class StreamPlan:
    """The bands of every pass of a model."""

    def __init__(self, cuts: CutDims, settings: Settings, passes: Sequence[ModelPass]) -> None:
        self.cuts, self.settings = cuts, settings
        self.passes = [_sized(cuts, settings, step) for step in passes]
        self.time = sum(bands.time for bands in self.passes)
        self.peak_memory = max(bands.memory for bands in self.passes)
        read = {name for step in passes for name in step.inputs}
        self.spilled = [
            name for step in passes for name in step.outputs if name in read and name not in cuts.replicated
        ]
        """The tensors that wait in scratch files for a later pass."""

    @property
    def scratch_bytes(self) -> int:
        """The most bytes that the ranks together have in scratch files."""
        held = most = 0
        for step, *_ in self.passes:
            made, freed = (
                sum(self.cuts.values[name].nbytes for name in self.spilled if name in names)
                for names in (step.outputs, step.releases)
            )
            most, held = max(most, held + made), held + made - freed
        return most


def stream_for(whole: Schedule, prices: BytePrices) -> StreamPlan | None:
    """Return the bands to run in place of `whole`, or None if no bands are as good."""
    has_one_pass = len(whole.passes) == 1 and not whole.cuts.replicated.difference(whole.cuts.trace.inputs)
    if has_one_pass and is_local(whole.cuts, whole.passes[0]):
        return _best(whole, prices)
    least = sum(rule.work for rule in whole.cuts.rules) / len(whole.settings.rates)
    if whole.peak_memory <= whole.settings.memory and whole.time <= _WORTH_CROSSING * least:
        return None  # no bands could be enough quicker, and searching for them takes time
    if not (stream := _best(whole, prices)):
        return None
    # A classifier is local along its batch, but `auto` cuts a few large images by their rows.
    fits = whole.peak_memory <= max(whole.settings.memory, stream.peak_memory)
    return None if fits and whole.time <= _WORTH_CROSSING * stream.time else stream


def _best(whole: Schedule, prices: BytePrices) -> StreamPlan | None:
    """Return the best bands, or None unless in each pass some rows need only some rows of the inputs."""
    trace, settings = whole.cuts.trace, whole.settings
    if any(name not in whole.cuts.writers or trace.values.is_constant(name) for name in trace.graph.outputs):
        return None
    found = []
    for cuts in cuts_for(trace, settings):
        passes = plan_passes(cuts, prices)
        if cuts.mode not in CHANNEL_MODES and all(is_local(cuts, step) for step in passes):
            found.append(StreamPlan(cuts, settings, passes))
    if not found:
        return None
    least = min(stream.peak_memory for stream in found)
    room = max(least, min(settings.memory, 2 * least + settings.tile_budget))
    found = [stream for stream in found if stream.peak_memory <= room]
    found = [found[at] for at in evenest([[bands.typical for bands in stream.passes] for stream in found])]
    works = [sum(bands.work for bands in stream.passes) for stream in found]
    # Take the first that is about as quick as any, because the outermost dimension is the quickest to read.
    return next(
        stream for stream, work in zip(found, works, strict=True) if work <= _WORTH_CROSSING * min(works)
    )


def _sized(cuts: CutDims, settings: Settings, step: ModelPass) -> Bands:
    if step.is_shared:
        return _measured(cuts, settings, step, (1,))
    targets = whole_targets(cuts, step)
    most = max(rule.extent(cuts.dims[rule]) for rule in targets)
    nbytes = sum(cuts.values[name].nbytes for name in (*step.inputs, *step.outputs))
    first = min(most, math.ceil(nbytes / _FIRST_BYTES / len(settings.rates)))
    grids: list[tuple[int, ...]] = [(first >> shift,) for shift in reversed(range(first.bit_length()))]
    start = len(grids) - 1
    while grids[-1][0] < most:
        grids.append((min(most, 2 * grids[-1][0]),))
    rows = _searched(cuts, settings, step, grids, start)
    least = sum(rule.work for rule in step.rules) / len(settings.rates)
    if rows.memory <= settings.memory and (rows.tiling.size == 1 or rows.work <= _WORTH_CROSSING * least):
        return rows
    grids = list(_crossed(cuts, settings, step))
    start = min(
        range(len(grids)),
        key=lambda at: abs(math.log(math.prod(grids[at]) * _FIRST_BYTES * len(settings.rates) / nbytes)),
    )
    boxes = _searched(cuts, settings, step, grids, start)
    if max(rows.memory, boxes.memory) > settings.memory:
        return min(rows, boxes, key=lambda bands: bands.memory)
    return boxes if boxes.time < _WORTHWHILE * rows.time else rows


def _searched(
    cuts: CutDims, settings: Settings, step: ModelPass, grids: Sequence[Sequence[int]], at: int
) -> Bands:
    """Return the best of ever finer grids, starting from one of them."""
    bands = _measured(cuts, settings, step, grids[at])
    if bands.memory > settings.memory:
        for grid in grids[at + 1 :]:
            bands = min(bands, _measured(cuts, settings, step, grid), key=lambda each: each.memory)
            if bands.memory <= settings.memory:
                break
        return bands
    for grid in reversed(grids[:at]):
        fewer = _measured(cuts, settings, step, grid)
        if fewer.memory > settings.memory or fewer.time > _WORTHWHILE * bands.time:
            break
        bands = fewer
    return bands


def _crossed(cuts: CutDims, settings: Settings, step: ModelPass) -> Iterator[tuple[int, ...]]:
    """Yield ever finer grids. Each is halved where that adds the least overlap, for as long as it helps."""
    targets, grid = whole_targets(cuts, step), (1,) * (1 + len(cuts.crossings))
    work = _share_work(cuts, settings, step, Tiling(cuts, step.rules, targets, grid))
    while True:
        yield grid
        finer = [doubled(grid, at) for at in range(len(grid))]
        works = [_share_work(cuts, settings, step, Tiling(cuts, step.rules, targets, each)) for each in finer]
        if min(works) >= 0.9 * work:
            return
        grid, work = next(pair for pair in zip(finer, works, strict=True) if pair[1] <= 1.05 * min(works))


def _share_work(cuts: CutDims, settings: Settings, step: ModelPass, tiling: Tiling) -> float:
    """Return the work of the largest share of the middle band, with its overlap."""
    shares = {}
    for rule, area in tiling.middle.items():
        (dim,) = rule.whole(cuts.dims[rule])
        shares[rule] = {**area, dim: settings.typical_share(area[dim])}
    return receptive_field(cuts, step.rules, shares).work


def _measured(cuts: CutDims, settings: Settings, step: ModelPass, grid: Sequence[int]) -> Bands:
    tiling = Tiling(cuts, step.rules, whole_targets(cuts, step), grid, ranks=len(settings.rates))
    return Bands(
        step, tiling, Schedule(cuts, settings, [step], Domain(cuts, settings, (step, tiling.middle)))
    )
