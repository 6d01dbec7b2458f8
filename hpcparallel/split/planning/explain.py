"""Describes a schedule, or a plan for streaming, as text."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ...layout.intervals import length
from ...layout.planner.costs import show_bytes
from ..areas import Area
from ..rules import SUM, Rule, Statistic, Unknown
from .bands import StreamPlan
from .passes import ModelPass
from .schedule import Schedule, Usage
from .settings import Settings

_MAX_RANKS_LISTED = 16


def explain(schedule: Schedule) -> str:
    usages = {rank: schedule.usage(rank) for rank in _listed(schedule.settings)}
    cut = [at for at, piece in enumerate(schedule.pieces) if piece.rules[0] not in schedule.cuts.shared]
    lines = _heading(schedule, _count(len(cut), "piece"))
    if len(passes := [step for step in schedule.passes if not step.is_shared]) > 1:
        rows = [(number, *row) for number, row in enumerate(_passes(schedule, passes), 1)]
        lines += [
            "",
            f"{len(passes)} passes, in memory:",
            *_table(("pass", "ends at", "recomputes", "stores"), rows),
        ]
    for number, piece in enumerate(cut, 1):
        lines += [
            "",
            *_piece(schedule, piece, number, {rank: usage[piece] for rank, usage in usages.items()}),
        ]
    return "\n".join([*lines, *_totals(usages, schedule.unknown)])


def explain_stream(stream: StreamPlan, scratch: str) -> str:
    """Describe a plan whose scratch files go in the folder `scratch`."""
    passes = [bands for bands in stream.passes if not bands.step.is_shared]
    if len(stream.passes) == 1:
        (_, tiling, typical), *_ = passes
        if tiling.size == 1:
            return explain(typical)
        return f"{_grid(tiling.shape)} bands, one after another. The middle one:\n{explain(typical)}"
    first, steps = passes[0].typical, [bands.step for bands in passes]
    rows = [
        (number, _grid(bands.tiling.shape), *row, show_bytes(bands.memory))
        for number, (bands, row) in enumerate(zip(passes, _passes(first, steps), strict=True), 1)
    ]
    spills = f"{_count(len(stream.spilled), 'tensor')} to scratch files in {scratch}"
    spills += f", at most {show_bytes(stream.scratch_bytes)} at once over all ranks"
    lines = [
        f"{_count(len(passes), 'pass', 'passes')} in bands, one after another. "
        f"It spills {spills if stream.spilled else 'nothing'}, and recomputes what else a later pass needs.",
        *_heading(first, _count(sum(len(bands.typical.pieces) for bands in passes), "piece")),
        "",
        *_table(("pass", "bands", "ends at", "recomputes", "spills", "memory"), rows),
    ]
    usages = {
        rank: [
            usage._replace(received=bands.tiling.size * usage.received)
            for bands in stream.passes
            for usage in bands.typical.usage(rank)
        ]
        for rank in _listed(stream.settings)
    }
    return "\n".join([*lines, *_totals(usages, None)])


def describe_unknown(rule: Rule) -> str:
    return f"The memory that {rule.node} takes is not known, as {rule.obstacle}."


def describe_change(schedule: Schedule, rule: Rule) -> str:
    was, dim = schedule.cuts.changes[rule], schedule.cuts.dims[rule]
    lost = "be cut as the mode asks" if was is None else f"keep its input's cut along dimension {was}"
    now = f"Its result is cut along dimension {dim}"
    if dim is None:
        now = f"It runs whole on rank {schedule.settings.fastest}"
    return f"{rule.node} can't {lost}, as {rule.obstacle}. {now}."


def _listed(settings: Settings) -> list[int]:
    ranks = settings.ranks
    return list(ranks) if len(ranks) <= _MAX_RANKS_LISTED else sorted({0, 1, settings.fastest, ranks[-1]})


def _heading(schedule: Schedule, pieces: str) -> list[str]:
    settings, cuts = schedule.settings, schedule.cuts
    picked = ", picked by auto" if settings.mode == "auto" else ""
    lines = [f"mode {cuts.mode}{picked}, on {_count(len(settings.rates), 'rank')}, in {pieces}"]
    for role, names in (("input", cuts.trace.inputs), ("output", cuts.trace.graph.outputs)):
        lines += [f'{role} "{name}": {_tensor(schedule, name)}' for name in names]
    origins = dict.fromkeys(rule.node.origin for rule in cuts.rules if isinstance(rule, Statistic))
    if counts := Counter(node.op for node in origins):
        lines.append(f"statistics across the cut: {', '.join(f'{n} {op}' for op, n in counts.items())}")
    return [*lines, "", "layout changes:" if cuts.changes else "layout changes: none", *_changes(schedule)]


def _passes(schedule: Schedule, passes: Sequence[ModelPass]) -> Iterator[tuple[str, str, str]]:
    """Yield each pass's last operator, how many of the model's operators it repeats, and what it stores."""
    cuts, seen = schedule.cuts, set[Rule]()
    read = {name for step in passes for name in step.inputs} - cuts.replicated
    for step in passes:
        repeated = {rule.node.origin for rule in seen.intersection(step.rules)}
        nbytes = sum(cuts.values[name].nbytes for name in read.intersection(step.outputs))
        seen.update(step.rules)
        yield (
            str(step.rules[-1].node),
            _count(len(repeated), "operator") if repeated else "-",
            show_bytes(nbytes) if nbytes else "-",
        )


def _totals(usages: Mapping[int, Sequence[Usage]], unknown: Rule | None) -> list[str]:
    totals = [
        (
            rank,
            show_bytes(sum(usage.received for usage in each)),
            show_bytes(sum(usage.weights for usage in each)),
            "unknown" if unknown else show_bytes(max((usage.memory for usage in each), default=0)),
        )
        for rank, each in usages.items()
    ]
    caveat = ["", describe_unknown(unknown)] if unknown else []
    return [*caveat, "", "in all:", *_table(("rank", "traffic", "weights", "peak memory"), totals)]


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


def _piece(schedule: Schedule, piece: int, number: int, usages: dict[int, Usage]) -> Iterator[str]:
    rules, cuts = schedule.pieces[piece].rules, schedule.cuts
    last, dim = rules[-1], cuts.dims[rules[-1]]
    how = {None: "not cut", SUM: "cut along its input channels, then summed"}.get(
        dim, f"cut along dimension {dim}"
    )
    convolutions = _count(sum(rule.is_convolution for rule in rules), "convolution")
    size = f"{_count(len({rule.node.origin for rule in rules}), 'operator')}, {convolutions}"
    yield f"piece {number}: {schedule.pieces[piece]} ({size}), {how}"
    name, along = max(
        schedule.pieces[piece].reads, key=lambda read: cuts.values[read[0]].nbytes, default=("", None)
    )
    is_unknown = any(type(rule) in (Rule, Unknown) for rule in rules)
    rows = []
    for rank, usage in usages.items():
        reads, overlap = schedule.needs(piece, rank).get((name, along)), "-"
        if reads and along is not None and cuts.stored[name] == along:
            overlap = str(_overlap(schedule, piece, name, along, rank))
        computed, tiling = _spans(schedule.targets(piece, rank).get(last), dim), schedule.tiling(piece, rank)
        sizes = *map(show_bytes, usage[:2]), "unknown" if is_unknown else show_bytes(usage.memory)
        rows.append(
            (rank, computed, _spans(reads, along), overlap, tiling.size and _grid(tiling.shape), *sizes)
        )
    yield from _table(
        ("rank", "rows", "input rows", "overlap", "tiles", "traffic", "weights", "memory"), rows
    )


def _overlap(schedule: Schedule, piece: int, name: str, dim: int, rank: int) -> int:
    """Return how many rows of a tensor a rank fetches."""
    is_fetched = (name, dim) in schedule.fetches(piece)
    halo = is_fetched and schedule.halo(piece, name, dim, schedule.placements(name))
    return length(area[dim]) if halo and (area := halo.lacking.area(rank)) else 0


def _spans(area: Area | None, dim: int | None) -> str:
    if area is None:
        return "none"
    return "all" if dim is None else ",".join(f"{start}:{stop}" for start, stop in area[dim])


def _table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [list(map(str, row)) for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _grid(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
