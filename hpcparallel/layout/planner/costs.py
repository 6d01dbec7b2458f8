"""What a plan costs over the whole job."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ...errors import ArgumentError, LayoutError
from ..limits import counted, spend, step_budget
from ..mesh import Mesh, same_members
from ..placement import Grid, Placement
from ..runs import Runs, shared_size, size_of
from ..shapes import whole_number
from .index_maps import IdentityMap
from .move import DEFAULT_MAX_BUFFER, Move, Summation
from .transpose import TransposedMove

# A total visits ranks until it has taken this many steps, and then scales up what it has.
_WORK_LIMIT = 1_700_000
_MAX_SAMPLE = 10_000

_Figures: TypeAlias = tuple[int, int, bool]
"""A count of elements, a count of messages, and whether both are exact."""


@dataclass(frozen=True)
class Costs:
    """What a plan costs over the whole job, as `Plan.costs` returns it.

    Needs no MPI.

    Attributes
    ----------
    traffic : int
        The bytes that pass between ranks.
    messages : int
        The number of transfers between two ranks.
    peak_memory : int
        A bound on the bytes that one rank holds: its shards, any intermediate sum, and the buffer.
    calls : tuple of str
        The MPI calls that run the plan, in order.
    gathered_traffic, gathered_peak_memory : int
        The same figures if every target rank gathered the whole tensor and then sliced it.
    exact : bool
        False if `traffic` and `messages` are scaled up from a sample of the ranks.
    """

    traffic: int
    messages: int
    peak_memory: int
    calls: tuple[str, ...]
    gathered_traffic: int
    gathered_peak_memory: int
    exact: bool

    def __str__(self) -> str:
        about = "" if self.exact else "about "
        return (
            f"traffic      {about}{show_bytes(self.traffic)}"
            f" (gather-then-slice: {show_bytes(self.gathered_traffic)})\n"
            f"messages     {about}{self.messages:,}\n"
            f"peak memory  {show_bytes(self.peak_memory)} a rank at most"
            f" (gather-then-slice: {show_bytes(self.gathered_peak_memory)})\n"
            f"MPI calls    {'; then '.join(self.calls) or 'none: every rank has what it needs'}"
        )


def costs_of(steps: Sequence[Move], result: Placement, itemsize: int, max_buffer: int) -> Costs:
    traffic = messages = 0
    calls, exact = [], True
    for step in steps:
        elements, transfers, is_counted = _count(step)
        traffic, messages, exact = traffic + elements, messages + transfers, exact and is_counted
        if (call := step.call(itemsize, max_buffer)) and step.collective:
            calls.append(f"{call.name} among {step.collective.submeshes.size} ranks (as {call.value})")
        elif transfers:
            calls.append("Isend and Irecv")
    source = steps[0].source
    size = math.prod(source.shape)
    shards = source.largest() + result.largest()
    between = sum(step.target.largest() for step in steps[:-1])
    buffer = min(max_buffer, shards * itemsize) if traffic else 0
    held = _held_already(steps[0], result.mesh)
    return Costs(
        traffic=traffic * itemsize,
        messages=messages,
        peak_memory=(shards + between) * itemsize + buffer,
        calls=tuple(calls),
        gathered_traffic=(size * result.mesh.size * _addends(steps[0]) - held) * itemsize,
        gathered_peak_memory=(shards + size) * itemsize,
        exact=exact,
    )


def _held_already(step: Move, mesh: Mesh) -> int:
    """Return how many elements of the source the ranks of `mesh` hold."""
    if isinstance(step.source, Grid) and same_members(step.source.mesh, mesh):
        return math.prod(step.source.shape) * step.source.copies(())

    def measure(rank: int) -> _Figures:
        return 0 if mesh.position(rank) is None else math.prod(step.source.local_shape(rank)), 0, True

    filled = min(step.source.filled_ranks(), (mesh.size, mesh.ranks.__getitem__), key=lambda each: each[0])
    return _total(*filled, measure, step.steps_a_peer // 2, _WORK_LIMIT // 6)[0]


def _addends(step: Move) -> int:
    return step.collective.submeshes.size if isinstance(step, Summation) else 1


def _count(step: Move) -> tuple[int, int, bool]:
    if isinstance(step, TransposedMove):
        return _count(step.original)

    def by_transfers(rank: int) -> _Figures:
        sizes = [transfer.size for transfer in step.receives(rank)]
        return sum(sizes), len(sizes), True

    ranks, each = step.target.filled_ranks(), step.steps_a_peer
    if isinstance(step, Summation):
        elements, transfers, exact = _total(
            *ranks, lambda rank: (*step.traffic_of_line(rank), True), each // 2, _WORK_LIMIT // 4
        )
        return elements // _addends(step), transfers // _addends(step), exact
    measure: Callable[[int], _Figures] = by_transfers
    if type(step) is Move and isinstance(step.source, Grid) and isinstance(step.index_map, IdentityMap):
        measure = _by_dimensions(step.source, step.target)
    elements, transfers, exact = _total(*ranks, measure, each, _WORK_LIMIT)
    if isinstance(step.target, Grid):  # a scaled-up sample may exceed all that the ranks hold
        elements = min(elements, math.prod(step.target.shape) * step.target.copies(()))
    return elements, transfers, exact


def _by_dimensions(source: Grid, target: Placement) -> Callable[[int], _Figures]:
    """Return a function that counts a rank's traffic without listing its senders.

    That works because the senders are a product of the pieces of each dimension.
    """
    count_sharing = functools.cache(source.count_sharing)

    @functools.cache
    def count_held(dim: int, piece: int, runs: Runs) -> int:
        spend(4)
        return shared_size(source.pieces[dim].runs(piece), runs)

    def measure(rank: int) -> _Figures:
        region, own = target.region_of(rank) or (), source.cell(rank)
        senders, wanted, kept, exact = 1, 1, int(own is not None), True
        for dim, runs in enumerate(region):
            count, is_counted = count_sharing(dim, runs)
            senders, wanted, exact = senders * count, wanted * size_of(runs), exact and is_counted
            if own and kept:
                kept *= count_held(dim, own[dim], runs)
        return wanted - kept, senders - (kept > 0), exact

    return measure


def _total(
    count: int, rank_at: Callable[[int], int], measure: Callable[[int], _Figures], each: int, steps: int
) -> _Figures:
    """Add up `measure` over `count` ranks, or scale it up from as many as `steps` allow.

    Each rank costs at least `each` steps.
    """
    rows, visits = [], count if count * each <= steps else min(count, _MAX_SAMPLE)
    try:
        with step_budget(steps):
            for place in counted(random.Random(0).sample(range(count), visits), each):
                rows.append(measure(rank_at(place)))
    except LayoutError:  # the steps have run out
        if not rows:
            raise
    elements, transfers = (sum(row[at] for row in rows) * count // max(1, len(rows)) for at in (0, 1))
    return elements, transfers, len(rows) == count and all(row[2] for row in rows)


def check_max_buffer(max_buffer: int | None, itemsize: int) -> int:
    """Return `max_buffer` or its default, and raise if it can't hold one element."""
    if max_buffer is None:
        return max(DEFAULT_MAX_BUFFER, itemsize)
    if (nbytes := whole_number(max_buffer, "max_buffer, in bytes,", least=None)) < itemsize:
        raise ArgumentError(
            f"max_buffer={nbytes} can't hold one element of {itemsize} bytes.\n"
            f"Give at least {itemsize} bytes, or leave it out for {show_bytes(DEFAULT_MAX_BUFFER)}."
        )
    return nbytes


def show_bytes(nbytes: float) -> str:
    """Format a size for people to read, such as "1.5 MiB"."""
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{nbytes / 1024**power:.4g} {units[power]}"
