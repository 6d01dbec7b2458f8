"""Describes a schedule as text."""

from collections.abc import Iterator, Sequence

from ...layout.intervals import Intervals, length
from ...layout.planner.costs import show_bytes
from ..rules import SUM, Rule, Unknown
from .schedule import Schedule, Usage, lacking

_MAX_RANKS_LISTED = 16


def explain(schedule: Schedule) -> str:
    settings, cuts = schedule.settings, schedule.cuts
    ranks = settings.ranks
    listed = list(ranks) if len(ranks) <= _MAX_RANKS_LISTED else sorted({0, 1, settings.fastest, ranks[-1]})
    usages = {rank: schedule.usage(rank) for rank in listed}
    picked = ", picked by auto" if settings.mode == "auto" else ""
    pieces = _count(len(schedule.pieces), "piece")
    lines = [f"mode {cuts.mode}{picked}, on {_count(len(ranks), 'rank')}, in {pieces}"]
    for role, names in (("input", cuts.trace.inputs), ("output", cuts.trace.graph.outputs)):
        lines += [f'{role} "{name}": {_tensor(schedule, name)}' for name in names]
    lines += ["", "layout changes:" if cuts.changes else "layout changes: none", *_changes(schedule)]
    for piece in range(len(schedule.pieces)):
        lines += ["", *_piece(schedule, piece, {rank: usage[piece] for rank, usage in usages.items()})]
    totals = [
        (
            rank,
            show_bytes(sum(usage.received for usage in each)),
            show_bytes(sum(usage.weights for usage in each)),
            show_bytes(max((usage.memory for usage in each), default=0)),
        )
        for rank, each in usages.items()
    ]
    lines += ["", "in all:", *_table(("rank", "traffic", "weights", "peak memory"), totals)]
    return "\n".join(lines)


def describe_change(schedule: Schedule, rule: Rule) -> str:
    was, dim = schedule.cuts.changes[rule], schedule.cuts.dims[rule]
    lost = "be cut as the mode asks" if was is None else f"keep its input's cut along dimension {was}"
    now = f"Its result is cut along dimension {dim}"
    if dim is None:
        now = f"It runs whole on rank {schedule.settings.fastest}"
    return f"{rule.node} can't {lost}, as {rule.obstacle}. {now}."


def _changes(schedule: Schedule) -> Iterator[str]:
    unknown = [rule for rule in schedule.cuts.changes if isinstance(rule, Unknown)]
    for rule in schedule.cuts.changes:
        if rule not in unknown[1:]:
            yield f"  {describe_change(schedule, rule)}"
    if unknown[1:]:
        yield f"  So it is with {_count(len(unknown) - 1, 'more operator')} after that."


def _tensor(schedule: Schedule, name: str) -> str:
    value = schedule.values.get(name)
    return (
        f"{f'{value.dtype} {value.shape}' if value else 'shape not yet known'} in {schedule.layout(name)!r}"
    )


def _piece(schedule: Schedule, piece: int, usages: dict[int, Usage]) -> Iterator[str]:
    rules, cuts = schedule.pieces[piece].rules, schedule.cuts
    last, dim = rules[-1], cuts.dims[rules[-1]]
    how = {None: "not cut", SUM: "cut along its input channels, then summed"}.get(
        dim, f"cut along dimension {dim}"
    )
    convolutions = _count(sum(rule.is_convolution for rule in rules), "convolution")
    size = f"{_count(len(rules), 'operator')}, {convolutions}"
    yield f"piece {piece + 1}: {schedule.pieces[piece]} ({size}), {how}"
    needs = schedule.needs(piece)
    (name, along), needed = max(
        needs.items(), key=lambda item: cuts.values[item[0][0]].nbytes, default=(("", None), ())
    )
    rows = []
    for rank, usage in usages.items():
        reads, overlap = needed[rank] if needed else (), "-"
        if reads and along is not None and cuts.stored[name] == along:
            overlap = str(length(lacking(schedule.placements(name), rank, along, reads)))
        computed = _spans(schedule.targets(piece, rank)[last], dim)
        sizes = map(show_bytes, usage)
        rows.append((rank, computed, _spans(reads, along), overlap, len(schedule.tiles(piece, rank)), *sizes))
    yield from _table(
        ("rank", "rows", "input rows", "overlap", "tiles", "traffic", "weights", "memory"), rows
    )


def _spans(spans: Intervals, dim: int | None) -> str:
    if spans and dim is None:
        return "all"
    return ",".join(f"{start}:{stop}" for start, stop in spans) or "none"


def _table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [list(map(str, row)) for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
