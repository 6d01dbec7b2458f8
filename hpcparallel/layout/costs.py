"""What a plan costs over the whole job."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..errors import ArgumentError
from .mapping import Identity
from .moves import DEFAULT_MAX_BUFFER, Move, Summation
from .placement import Grid, Placement
from .runs import Runs
from .shapes import whole_number

# Totals visit ranks until this much work is done, then scale up. Looking at a rank counts as 2.
_WORK_LIMIT = 250_000

_Measure: TypeAlias = Callable[[int], tuple[list[int], int]]
"""Gives a rank's figures, and the work that they took."""


@dataclass(frozen=True)
class Costs:
    """Sizes are in bytes. Unless `exact`, traffic and messages are scaled up from a sample of ranks."""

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
        elements, transfers, counted = _count(step)
        traffic, messages, exact = traffic + elements, messages + transfers, exact and counted
        if (call := step.call(itemsize, max_buffer)) and step.collective:
            calls.append(f"{call.name} among {step.collective.lines.length} ranks (as {call.value})")
        elif transfers:
            calls.append("Isend and Irecv")
    source = steps[0].source
    size = math.prod(source.shape)
    shards = source.largest() + result.largest()
    between = sum(step.target.largest() for step in steps[:-1])
    buffer = min(max_buffer, shards * itemsize) if traffic else 0
    held, _ = _total(result.mesh.ranks, lambda rank: ([math.prod(source.local_shape(rank))], 8))
    return Costs(
        traffic=traffic * itemsize,
        messages=messages,
        peak_memory=(shards + between) * itemsize + buffer,
        calls=tuple(calls),
        gathered_traffic=(size * result.mesh.size * _addends(steps[0]) - held[0]) * itemsize,
        gathered_peak_memory=(shards + size) * itemsize,
        exact=exact,
    )


def _addends(step: Move) -> int:
    return step.collective.lines.length if isinstance(step, Summation) else 1


def _count(step: Move) -> tuple[int, int, bool]:
    def by_transfers(rank: int) -> tuple[list[int], int]:
        sizes = [transfer.size for transfer in step.receives(rank)]
        return [sum(sizes), len(sizes)], 2 + 3 * len(sizes)

    measure: _Measure = by_transfers
    if type(step) is Move and isinstance(step.source, Grid) and isinstance(step.mapping, Identity):
        measure = _by_dimensions(step.source, step.target)
    (elements, transfers), exact = _total(step.target.mesh.ranks, measure)
    return elements, transfers, exact


def _by_dimensions(source: Grid, target: Placement) -> _Measure:
    """A rank's senders are a product of pieces, so they can be counted without being listed."""
    known: dict[tuple[int, Runs], dict[int, int]] = {}

    def measure(rank: int) -> tuple[list[int], int]:
        dims, effort = [], 2
        for dim, runs in enumerate(target.region_of(rank) or ()):
            if (dim, runs) not in known:
                known[dim, runs] = source.shares(dim, runs)
                effort += len(known[dim, runs]) // 2
            dims.append(known[dim, runs])
        own = source.cell(rank)
        kept = (
            0 if own is None else math.prod(dim.get(piece, 0) for dim, piece in zip(dims, own, strict=True))
        )
        wanted = math.prod(target.local_shape(rank))
        return [wanted - kept, math.prod(map(len, dims)) - (kept > 0)], effort

    return measure


def _total(ranks: Sequence[int], measure: _Measure) -> tuple[list[int], bool]:
    """Add up figures over ranks, or over a sample of them if that is too much work."""
    rows, work = [], 0
    for rank in random.Random(0).sample(ranks, min(len(ranks), _WORK_LIMIT // 2)):
        figures, effort = measure(rank)
        rows.append(figures)
        if (work := work + effort) > _WORK_LIMIT:
            break
    totals = [sum(column) * len(ranks) // len(rows) for column in zip(*rows, strict=True)]
    return totals, len(rows) == len(ranks)


def check_max_buffer(max_buffer: int | None, itemsize: int) -> int:
    if max_buffer is None:
        return max(DEFAULT_MAX_BUFFER, itemsize)
    if (nbytes := whole_number(max_buffer, "max_buffer, in bytes,", least=None)) < itemsize:
        raise ArgumentError(
            f"max_buffer={nbytes} can't hold one element of {itemsize} bytes.\n"
            f"Give at least {itemsize} bytes, or leave it out for {show_bytes(DEFAULT_MAX_BUFFER)}."
        )
    return nbytes


def show_bytes(nbytes: float) -> str:
    """A size for people to read, such as "1.5 MiB"."""
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{nbytes / 1024**power:.4g} {units[power]}"
