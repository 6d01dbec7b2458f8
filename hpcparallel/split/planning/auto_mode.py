"""Makes the schedule for an input, and picks the mode for `auto`."""

import math
from collections.abc import Iterable, Iterator, Sequence

from ...layout.intervals import length
from .costs import IN_MEMORY
from .cut_dims import CutDims
from .domain import Domain
from .passes import ModelPass, plan_passes
from .schedule import Schedule
from .settings import Settings
from .tracing import Trace

# A mode is rejected if its busiest rank has this many times the work of the busiest rank in another mode.
_UNEVEN = 1.2
# A mode that saves memory is rejected if it takes this many times as long as another mode that fits.
_SLOWER = 1.5
# The estimates of memory can't tell two modes apart within this factor.
_AS_SMALL = 1.1

# Where memory is short, storing a tensor is made dearer by these factors in turn, so that fewer are stored.
# That ends once the work has grown this many times.
_SCARCITIES = (4, 16, math.inf)
_MOST_RECOMPUTING = 8


def cuts_for(trace: Trace, settings: Settings) -> Iterator[CutDims]:
    """Return the cuts of the chosen mode, or for `auto` those of every mode. An earlier one wins a tie."""
    modes = ("N", "H", "W", "COUT", "CIN") if settings.mode == "auto" else (settings.mode,)
    return (CutDims(trace, mode, settings) for mode in modes)


def schedule_for(trace: Trace, settings: Settings) -> Schedule:
    schedules = [_fitted(cuts, settings) for cuts in cuts_for(trace, settings)]
    if len(schedules) == 1:
        return schedules[0]
    room = max(settings.memory, min(schedule.peak_memory for schedule in schedules))
    fitting = [schedule for schedule in schedules if schedule.peak_memory <= room]
    fitting = [fitting[at] for at in evenest([[schedule] for schedule in fitting])]
    limit = _SLOWER * min(schedule.time for schedule in fitting)
    sizes = {each: each.peak_memory + _traffic(each) for each in fitting if each.time <= limit}
    small = (schedule for schedule, size in sizes.items() if size <= _AS_SMALL * min(sizes.values()))
    return min(small, key=lambda schedule: schedule.time)


def evenest(plans: Sequence[Sequence[Schedule]]) -> list[int]:
    """Return the positions of the plans whose busiest rank has not much more work than in the best one."""
    work = [_busiest(schedules) for schedules in plans]
    return [at for at, own in enumerate(work) if own <= _UNEVEN * min(work)]


def _fitted(cuts: CutDims, settings: Settings) -> Schedule:
    """Return the quickest schedule that fits in memory, or else the smallest."""
    domain, passes = Domain(cuts, settings), plan_passes(cuts, IN_MEMORY)
    best, limit = Schedule(cuts, settings, passes, domain), _MOST_RECOMPUTING * _work(passes)
    ends = [name for name in (*cuts.trace.inputs, *cuts.trace.graph.outputs) if name in cuts.stored]
    if (
        len(passes) < 2
        or sum(domain.typical_bytes(name) for name in ends if name in cuts.values) > settings.memory
    ):
        return best
    for scarcity in _SCARCITIES:
        if best.peak_memory <= settings.memory:
            break
        tried, passes = passes, plan_passes(cuts, IN_MEMORY._replace(written=scarcity * IN_MEMORY.written))
        if passes != tried and _work(passes) <= limit:
            best = min(best, Schedule(cuts, settings, passes, domain), key=lambda each: each.peak_memory)
    return best


def _work(passes: Iterable[ModelPass]) -> float:
    return sum(rule.work for step in passes for rule in step.rules)


def _traffic(schedule: Schedule) -> int:
    return max(sum(usage.received for usage in schedule.usage(rank)) for rank in schedule.settings.samples)


def _busiest(schedules: Iterable[Schedule]) -> float:
    """Return the part of the work that is waited for, if each operator waits for its slowest rank."""
    waited = total = 0.0
    for schedule in schedules:
        for rule, area in schedule.domain.rules.items():
            dim, work = schedule.cuts.dims[rule], rule.work * rule.fraction(area)
            rows = 1 if dim is None else length(area[dim])
            waited, total = waited + work * schedule.settings.slowest(rows) / rows, total + work
    return waited / max(total, 1)
