"""Runs a model from files to files, as `hpcparallel infer` does."""

import contextlib
import math
import os
from collections.abc import Callable, Sequence

from ..comm import propagate_errors
from ..errors import ArgumentError, also_a
from ..layout import Layout
from ..layout.intervals import length
from ..layout.placement import Box, Placement
from ..layout.planner.costs import show_bytes
from ..report import Progress
from ..storage.batching.tiles import whole_box
from ..storage.filesystem.paths import PathLike, as_path
from ..tensor import ShardedTensor
from .areas import boxes_of
from .model import SplitModel
from .planning.bands import Bands, StreamPlan, stream_for
from .planning.costs import ON_DISK
from .planning.explain import describe_change, explain, explain_stream
from .planning.placements import Shares
from .planning.schedule import Schedule
from .runtime.files import InputFile, OutputFiles, TensorPath, check_paths
from .runtime.runner import LocalBlocks, Runner, States
from .runtime.spills import Spill, require_space


class FileInference:
    """A planned run of `model` on files. Making one is collective.

    A spatially local model reads, computes and writes one band at a time. One with statistics across the cut
    does so in several passes, unless it fits in memory. Any other is run all at once.

    Scratch files go in the folder `scratch`, by default that of the first output. With `recompute`, only what
    can't be computed again is spilled.
    """

    def __init__(
        self,
        model: SplitModel,
        sources: Sequence[TensorPath],
        targets: Sequence[TensorPath],
        *,
        adapt: bool = False,
        scratch: PathLike | None = None,
        recompute: bool = False,
    ) -> None:
        self._executor, self._group, self._targets = model._executor, model.group, targets
        graph, context = self._executor.graph, model.group.context
        with propagate_errors(context, "infer") as agreement:
            check_paths(graph, sources, targets)
            specs = zip(graph.inputs, sources, strict=True)
            self._inputs = {spec.name: InputFile(spec, place, adapt) for spec, place in specs}
            self._has_own_scratch = scratch is not None
            self._scratch = (
                os.path.dirname(os.path.realpath(targets[0][0])) if scratch is None else as_path(scratch)
            )
            agreement.update(inputs=tuple(file.value for file in self._inputs.values()), recompute=recompute)
        everywhere = Layout(model.group.mesh("x"))
        known = {
            name: self._load(name, everywhere).local
            if self._executor.decides_shapes(name, file.value)
            else file.value
            for name, file in self._inputs.items()
        }
        with propagate_errors(context, "infer"):
            self._whole = self._executor.schedule(known)
            self._stream = stream_for(
                self._whole, ON_DISK._replace(written=math.inf) if recompute else ON_DISK
            )

    def explain(self) -> str:
        """Describe the plan. Not collective."""
        return explain_stream(self._stream, self._scratch) if self._stream else explain(self._whole)

    def run(self) -> None:
        """Read the inputs, run the model and write the outputs. Collective."""
        group, names, whole = self._group, self._executor.graph.outputs, self._whole
        with propagate_errors(group.context, "infer"):
            self._require_memory()
        shows = group.rank == whole.settings.fastest
        with Progress("infer", 1000, show=shows) as bar, OutputFiles(names, self._targets, group) as outputs:
            done = 0.0

            def advance(time: float) -> None:
                nonlocal done
                done += time / (self._stream or whole).time
                bar.advance(round(done * bar.total) - bar.done)

            # This finds a bad path before the work starts.
            outputs.start(list(map(whole.values.get, names)))
            if self._stream:
                self._run_passes(self._stream, outputs, advance)
            else:
                tensors = {name: self._load(name, whole.layout(name)) for name in self._inputs}
                outputs.write(self._executor.run(tensors, lambda part: advance(part * whole.time)))

    def _run_passes(self, stream: StreamPlan, outputs: OutputFiles, advance: Callable[[float], None]) -> None:
        context, values, rates = self._group.context, stream.cuts.values, stream.settings.rates
        small: dict[str, LocalBlocks] = {}
        with contextlib.ExitStack() as stack:
            with propagate_errors(context, "infer"):
                if stream.spilled:  # the ranks of a node share any folder, and all ranks share the outputs'
                    sharers = context.node.ranks if self._has_own_scratch else stream.settings.ranks
                    part = sum(rates[rank] for rank in sharers) / sum(rates)
                    require_space(self._scratch, int(stream.scratch_bytes * part))
            spills: dict[str, Spill] = {}
            for bands in stream.passes:
                with propagate_errors(context, "infer"):
                    for name in set(stream.spilled).intersection(bands.step.outputs):
                        spills[name] = Spill(context, self._scratch, values[name])
                        stack.callback(spills[name].close)
                self._run_pass(bands, small, spills, outputs, advance)
                for name in bands.step.releases:
                    small.pop(name, None)
                    if name in spills:
                        spills.pop(name).close()

    def _run_pass(
        self,
        bands: Bands,
        small: dict[str, LocalBlocks],
        spills: dict[str, Spill],
        outputs: OutputFiles,
        advance: Callable[[float], None],
    ) -> None:
        """Run the bands of a pass. Add what every rank then holds to `small`."""
        context, step, typical = self._group.context, bands.step, bands.typical
        cuts, runner = typical.cuts, Runner(self._group, self._executor.config, typical)
        states: States = {}
        with propagate_errors(context, "infer"):
            runner.keep_weights()
        for targets, schedule in bands.schedules():
            stored = {name: small.get(name) or self._read(schedule, name, spills) for name in step.inputs}
            runner.run(schedule, stored, lambda part: advance(part * typical.time), states)
            made = {name: stored[name] for name in step.outputs if name in stored}
            del stored
            with propagate_errors(context, "infer"):
                for name in filter(spills.__contains__, made):
                    for spans in boxes_of(targets.get(cuts.writers[name])):
                        spills[name].write(cuts.values[name].box(spans), made[name])
            self._write(schedule, made, outputs)
            small |= {name: blocks for name, blocks in made.items() if name in cuts.replicated}
            del made
        small |= (statistics := runner.combine(states))
        self._write(typical, statistics, outputs)

    def _read(self, schedule: Schedule, name: str, spills: dict[str, Spill]) -> LocalBlocks:
        layout, placements = schedule.layout(name), schedule.placements(name)
        if name in spills:
            return [(each, spills[name].read(each)) for each in placements if isinstance(each, Shares)]
        return [(each, self._inputs[name].read(_box(each), layout, self._group)) for each in placements]

    def _write(self, schedule: Schedule, made: dict[str, LocalBlocks], outputs: OutputFiles) -> None:
        for output, name in enumerate(self._executor.graph.outputs):
            for placement, block in made.get(name, ()):
                outputs.write_box(output, _box(placement), schedule.layout(name), block)

    def _load(self, name: str, layout: Layout) -> ShardedTensor:
        file = self._inputs[name]
        block = file.read(file.value.box(), layout, self._group)
        return ShardedTensor(block, file.value.shape, layout, self._group)

    def _require_memory(self) -> None:
        whole = self._whole
        if (needed := (self._stream or whole).peak_memory) <= whole.settings.memory:
            return
        why = _why_too_large(self._stream) if self._stream else _why_not_local(whole)
        estimate = f"{'at least' if whole.unknown else 'about'} {show_bytes(needed)}"
        raise also_a(
            ArgumentError,
            MemoryError,
            f"The input won't fit in memory: a rank would need {estimate}, and may use "
            f"{show_bytes(whole.settings.memory)}.\n{why}\n"
            "Use more nodes, another --mode or a smaller input. If there is more room, give --memory.",
        )


def _box(placement: Placement) -> Box:
    """Return the box that a placement's shards make up."""
    return placement.box if isinstance(placement, Shares) else whole_box(placement.shape)


def _why_too_large(stream: StreamPlan) -> str:
    areas = max(stream.passes, key=lambda bands: bands.memory).typical.domain.rules
    rule = max(areas, key=lambda rule: rule.domain.nbytes * rule.fraction(areas[rule]))
    shape = tuple(length(rule.rows_in(areas[rule], dim)) for dim in range(len(rule.domain.shape)))
    return f"Even the smallest band is too large: in it, {rule.node} works on a tensor of shape {shape}."


def _why_not_local(schedule: Schedule) -> str:
    if schedule.cuts.changes:
        change = describe_change(schedule, next(iter(schedule.cuts.changes)))
        return f"It can't be streamed, as the model is not spatially local: {change}"
    return f"It can't be streamed, as in mode {schedule.cuts.mode} the outputs need all of an input."
