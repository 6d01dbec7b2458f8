"""Makes the schedule for an input, and picks the mode for `auto`."""

from collections.abc import Iterator

from ...layout.intervals import length
from .cut_dims import CutDims
from .schedule import Domain, Schedule, search_pieces
from .settings import Settings
from .tracing import Trace

# A mode is rejected if its busiest rank has this many times the work of the busiest rank in another mode.
_UNEVEN = 1.2
# A mode that saves memory is rejected if it takes this many times as long as another mode that fits.
_SLOWER = 1.5


def cuts_for(trace: Trace, settings: Settings) -> Iterator[CutDims]:
    """Return the cuts of the chosen mode, or for `auto` those of every mode. An earlier one wins a tie."""
    modes = ("N", "H", "W", "COUT", "CIN") if settings.mode == "auto" else (settings.mode,)
    return (CutDims(trace, mode, len(settings.rates)) for mode in modes)


def schedule_for(trace: Trace, settings: Settings) -> Schedule:
    times: dict[Schedule, float] = {}
    for cuts in cuts_for(trace, settings):
        search = search_pieces(cuts, settings, domain := Domain(cuts))
        times[Schedule(cuts, settings, domain, search.pieces)] = search.time
    if len(times) == 1:
        return next(iter(times))
    memory = {schedule: peak_memory(schedule) for schedule in times}
    room = max(settings.memory, min(memory.values()))
    fitting = evenest([schedule for schedule in times if memory[schedule] <= room])
    limit = _SLOWER * min(map(times.__getitem__, fitting))
    quick = (schedule for schedule in fitting if times[schedule] <= limit)
    return min(quick, key=lambda schedule: memory[schedule] + _traffic(schedule))


def evenest(schedules: list[Schedule]) -> list[Schedule]:
    """Return the schedules whose busiest rank has not much more work than in the best of them."""
    work = [_busiest(schedule) for schedule in schedules]
    return [schedule for schedule, own in zip(schedules, work, strict=True) if own <= _UNEVEN * min(work)]


def peak_memory(schedule: Schedule) -> int:
    return max((usage.memory for rank in _samples(schedule) for usage in schedule.usage(rank)), default=0)


def _traffic(schedule: Schedule) -> int:
    return max(sum(usage.received for usage in schedule.usage(rank)) for rank in _samples(schedule))


def _samples(schedule: Schedule) -> set[int]:
    """Return two typical ranks: the one with the largest share, and one with two neighbours."""
    return {schedule.settings.fastest, min(1, len(schedule.settings.rates) - 1)}


def _busiest(schedule: Schedule) -> float:
    """Return the time that the operators take if each waits for its slowest rank, not counting overlap."""
    rates, total = schedule.settings.rates, 0.0
    for rule, rows in schedule.domain.rules.items():
        slowest = max(length(share) / rate for share, rate in zip(schedule.shares(rows), rates, strict=True))
        total += rule.work * slowest / max(length(rows), 1)
    return total
