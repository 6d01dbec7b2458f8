"""Runs a schedule: for each piece, a rank fetches the rows that it lacks, and computes its tiles."""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from ... import dtypes
from ...comm import Group, broadcast_json, check_collective, prepare, propagate_errors, run_move
from ...device import recycling
from ...dtypes import Array
from ...errors import UnsupportedError
from ...layout.boxes import contains, intersection, part_of, shape_of, slices_within
from ...layout.placement import Box, Placement
from ..graph.sessions import SessionConfig
from ..planning.schedule import Schedule
from ..planning.settings import CHANNEL_MODES
from ..planning.tiling import Targets
from ..rules import SUM, Rule, Statistic
from .programs import Programs

LocalBlocks: TypeAlias = list[tuple[Placement, Array]]
"""A tensor, or a band of one, as placements with this rank's block of each."""

States: TypeAlias = dict[Statistic, Array]
"""What this rank has gathered so far for each statistic."""

_Parts: TypeAlias = list[tuple[Box, Array]]


class Runner:
    """The sessions for one list of pieces, which can run the schedule of any band of a file."""

    def __init__(self, group: Group, config: SessionConfig, schedule: Schedule) -> None:
        self._group, self._context, self.schedule = group, group.context, schedule
        self._cuts, self._values = schedule.cuts, schedule.values
        self._programs = [Programs(config, schedule.cuts, piece) for piece in schedule.pieces]

    def keep_weights(self) -> None:
        """Load the weights that this rank needs, and in the channel modes drop the rest. Not collective."""
        weights, needed = self._values.graph.weights, dict[str, dict[Box, None]]()
        for piece in range(len(self.schedule.pieces)):
            for name, boxes in self.schedule.weights(piece, self._context.rank).items():
                needed.setdefault(name, {}).update(dict.fromkeys(boxes))
        rules = (rule for piece in self.schedule.pieces for rule in piece.rules)
        read = {name for rule in rules for name in rule.node.reads} & weights.values.keys()
        if self._cuts.mode not in CHANNEL_MODES:
            read = {name for name in read if list(needed.get(name, ())) == [weights.values[name].box()]}
        weights.keep({name: list(needed.get(name, ())) for name in read})

    def run(
        self,
        schedule: Schedule,
        stored: dict[str, LocalBlocks],
        progress: Callable[[float], None] | None = None,
        states: States | None = None,
    ) -> None:
        """Run all pieces, and add the outputs to `stored`.

        Collective. `progress` is called with each further fraction of the work that is done. With `states`,
        statistics are added to those, and are left for `combine`.
        """
        rank, pending = self._context.rank, {} if states is None else states
        works = [schedule.estimate(piece, rank).work + 1 for piece in range(len(schedule.pieces))]
        for piece, (_, reads, exports, releases) in enumerate(schedule.pieces):
            tensors = [name for rule in exports if not isinstance(rule, Statistic) for name in exports[rule]]
            with propagate_errors(self._context, "SplitModel"):
                held = {read: _own_parts(stored[read[0]], rank) for read in reads}
                for name, dim in schedule.fetches(piece):
                    held[name, dim] += self._fetch(schedule, piece, name, dim, stored[name])
                results = {name: self._allocate(schedule, piece, name) for name in tensors}
                pending |= {
                    rule: rule.start()
                    for rule in exports
                    if isinstance(rule, Statistic) and rule not in pending
                }
                for targets in (tiling := schedule.tiling(piece, rank)):
                    self._compute(piece, targets, held, results, pending)
                    if progress:
                        progress(works[piece] / sum(works) / tiling.size)
            del held
            for name in releases:
                stored.pop(name, None)
            stored.update({name: self._finish(schedule, piece, name, results.pop(name)) for name in tensors})
            if states is None:
                stored.update(self.combine(pending))
                pending.clear()

    def combine(self, states: States) -> dict[str, LocalBlocks]:
        """Return the statistics of all ranks' states. Collective."""
        results: dict[str, Array] = {}
        for rule, state in states.items():
            outputs = rule.finish(state, lambda array, op: self._group.allreduce(array, op=op))
            results |= dict(zip(rule.node.writes, outputs, strict=True))
        return {name: [(self.schedule.placements(name)[0], result)] for name, result in results.items()}

    def _fetch(
        self, schedule: Schedule, piece: int, name: str, dim: int | None, tensor: LocalBlocks
    ) -> _Parts:
        context = self._context
        if not (halo := schedule.halo(piece, name, dim, tuple(placement for placement, _ in tensor))):
            return []
        block = np.empty(halo.lacking.local_shape(context.rank), self._values[name].dtype)
        for move, (_, source) in zip(halo.moves, tensor, strict=True):
            run_move(context, move, source, block)
        return list(_boxes_in(halo.lacking, context.rank, block))

    def _allocate(self, schedule: Schedule, piece: int, name: str) -> list[tuple[Box | None, Array]]:
        if name not in self._values:
            return []
        value, rank = self._values[name], self._context.rank
        if self._cuts.dims[self._cuts.writers[name]] == SUM:
            return [(value.box(), np.zeros(value.shape, value.dtype))]
        return [
            (placement.box_of(rank), recycling.empty(placement.local_shape(rank), value.dtype))
            for placement in schedule.outputs(piece, name, rank)
        ]

    def _compute(
        self,
        piece: int,
        targets: Targets,
        held: dict[tuple[str, int | None], _Parts],
        results: dict[str, list[tuple[Box | None, Array]]],
        states: States,
    ) -> None:
        program, session = self._programs[piece].get(targets)
        feeds = {local: _assemble(held[name, dim], box) for local, (name, dim, box) in program.reads.items()}
        for (rule, name, box), result in zip(
            program.writes, session.run(feeds | program.tables), strict=True
        ):
            if isinstance(rule, Statistic):
                rule.add(states[rule], box or (), result)
                continue
            _check_result(rule, result, box)
            if box is None:
                results[name].append((None, np.array(result)))
                continue
            own, block = next((own, b) for own, b in results[name] if own is not None and contains(own, box))
            if self._cuts.dims[rule] == SUM:
                block[slices_within(own, box)] += result
            else:
                block[slices_within(own, box)] = result

    def _finish(
        self, schedule: Schedule, piece: int, name: str, parts: list[tuple[Box | None, Array]]
    ) -> LocalBlocks:
        context, rule, blocks = self._context, self._cuts.writers[name], [block for _, block in parts]
        if name not in self._values:
            told = [(block.shape, dtypes.to_json(block.dtype)) for block in blocks]
            ((shape, dtype),) = broadcast_json(context, told, schedule.settings.fastest)
            placement = schedule.settings.layout(None).place(tuple(shape))
            with check_collective(context, "SplitModel"):
                absent = np.empty(placement.local_shape(context.rank), dtypes.from_json(dtype))
            return [(placement, blocks[0] if blocks else absent)]
        if self._cuts.dims[rule] == SUM:
            with check_collective(context, "SplitModel") as agreement:
                share = np.empty(schedule.placements(name)[0].local_shape(context.rank), blocks[0].dtype)
                agreement.then(
                    prepare(
                        context, schedule.summation(rule.output, schedule.layout(name)), blocks[0], share
                    ).run
                )
            blocks = [share]
        return list(zip(schedule.outputs(piece, name, context.rank), blocks, strict=True))


def _own_parts(tensor: LocalBlocks, rank: int) -> _Parts:
    return [(box, block) for placement, block in tensor if (box := placement.box_of(rank)) is not None]


def _boxes_in(placement: Placement, rank: int, block: Array) -> Iterator[tuple[Box, Array]]:
    """Yield the boxes that a rank's block holds, in a placement whose runs are plain intervals."""
    if (region := placement.region_of(rank)) is None:
        return
    spans = [[(run.start, run.stop) for run in runs] for runs in region]
    places = [
        itertools.pairwise(itertools.accumulate((run.size for run in runs), initial=0)) for runs in region
    ]
    whole = tuple((0, extent) for extent in block.shape)
    for box, place in zip(itertools.product(*spans), itertools.product(*places), strict=True):
        yield box, part_of(block, whole, place)


def _assemble(parts: _Parts, box: Box) -> Array:
    for own, block in parts:
        if contains(own, box):
            return np.asarray(part_of(block, own, box), order="C")
    joined = np.empty(shape_of(box), parts[0][1].dtype)
    for own, block in parts:
        if shared := intersection(own, box):
            joined[slices_within(box, shared)] = block[slices_within(own, shared)]
    return joined


def _check_result(rule: Rule, result: object, box: Box | None) -> None:
    if not isinstance(result, np.ndarray) or (box is not None and result.shape != shape_of(box)):
        expected = "a tensor" if box is None else f"shape {shape_of(box)}"
        raise UnsupportedError(
            f"{rule.node} should give {expected}, but ONNX Runtime made {getattr(result, 'shape', result)}.\n"
            "This version of it departs from the ONNX standard there, in a way that hpcparallel doesn't know."
        )
