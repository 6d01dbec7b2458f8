"""Divides the output of a spatially local model into bands, which run one after another."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .auto_mode import cuts_for, evenest, peak_memory
from .cut_dims import CutDims
from .schedule import Domain, Schedule, search_pieces
from .settings import CHANNEL_MODES, Settings
from .tracing import Trace

# The bytes of a band's inputs and outputs on one rank, at first. Bands are then made larger for as long as
# that saves enough overlap.
_FIRST_BYTES = 32 << 20
_WORTHWHILE = 0.95


class Bands(NamedTuple):
    """A division into `number` bands.

    `typical` is the schedule of the middle band, whose pieces all bands use.
    """

    number: int
    typical: Schedule
    time: float
    memory: int

    def schedules(self) -> Iterator[Schedule]:
        cuts, settings, pieces = self.typical.cuts, self.typical.settings, self.typical.pieces
        return (
            Schedule(cuts, settings, Domain(cuts, band, self.number), pieces) for band in range(self.number)
        )


def bands_for(whole: Schedule) -> Bands | None:
    """Return the bands to run in place of `whole`, or None if no bands are as good."""
    bands = _best(whole.cuts.trace, whole.settings)
    # A classifier is local along its batch, but `auto` cuts a few large images by their rows.
    if bands and not whole.domain.is_local and peak_memory(whole) <= max(whole.settings.memory, bands.memory):
        return None
    return bands


def _best(trace: Trace, settings: Settings) -> Bands | None:
    """Return the best bands, or None unless some rows of each output need only some rows of the inputs."""
    computed = {name for rule in trace.rules for name in rule.node.writes}
    if not computed.issuperset(trace.graph.outputs):
        return None
    found = {
        (bands := _sized(cuts, settings)).typical: bands
        for cuts in cuts_for(trace, settings)
        if cuts.mode not in CHANNEL_MODES and Domain(cuts).is_local
    }
    if not found:
        return None
    least = min(bands.memory for bands in found.values())
    room = max(least, min(settings.memory, 2 * least + settings.tile_budget))
    # Of the candidates that fit, take the first, because the outermost dimension is the quickest to read.
    return found[evenest([schedule for schedule, bands in found.items() if bands.memory <= room])[0]]


def _sized(cuts: CutDims, settings: Settings) -> Bands:
    trace = cuts.trace
    most = max(cuts.values[name].extent(cuts.stored[name]) for name in trace.graph.outputs)
    nbytes = sum(cuts.values[name].nbytes for name in (*trace.inputs, *trace.graph.outputs))
    bands = _measured(cuts, settings, min(most, math.ceil(nbytes / _FIRST_BYTES / len(settings.rates))))
    while bands.memory > settings.memory and bands.number < most:
        bands = _measured(cuts, settings, min(most, 2 * bands.number))
    while bands.number > 1:
        fewer = _measured(cuts, settings, bands.number // 2)
        if fewer.memory > settings.memory or fewer.time > _WORTHWHILE * bands.time:
            break
        bands = fewer
    return bands


def _measured(cuts: CutDims, settings: Settings, number: int) -> Bands:
    domain = Domain(cuts, number // 2, number)
    search = search_pieces(cuts, settings, domain)
    schedule = Schedule(cuts, settings, domain, search.pieces)
    return Bands(number, schedule, number * search.time, peak_memory(schedule))
