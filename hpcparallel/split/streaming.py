"""Runs a model from files to files, as `hpcparallel infer` does."""

from collections.abc import Callable, Sequence

from ..comm import propagate_errors
from ..errors import ArgumentError, also_a
from ..layout import Layout
from ..layout.planner.costs import show_bytes
from ..report import Progress
from ..tensor import ShardedTensor
from .model import SplitModel
from .planning.auto_mode import peak_memory
from .planning.bands import Bands, bands_for
from .planning.explain import describe_change, explain
from .planning.schedule import Schedule
from .runtime.files import InputFile, OutputFiles, TensorPath, check_paths
from .runtime.runner import LocalBlocks, Runner


class FileInference:
    """A planned run of `model` on files. Making one is collective.

    A spatially local model reads, computes and writes one band at a time. Any other is run all at once.
    """

    def __init__(
        self,
        model: SplitModel,
        sources: Sequence[TensorPath],
        targets: Sequence[TensorPath],
        *,
        adapt: bool = False,
    ) -> None:
        self._executor, self._group, self._targets = model._executor, model.group, targets
        graph, context = self._executor.graph, model.group.context
        with propagate_errors(context, "infer") as agreement:
            check_paths(graph, sources, targets)
            specs = zip(graph.inputs, sources, strict=True)
            self._inputs = {spec.name: InputFile(spec, place, adapt) for spec, place in specs}
            agreement.update(inputs=tuple(file.value for file in self._inputs.values()))
        everywhere = Layout(model.group.mesh("x"))
        known = {
            name: self._load(name, everywhere).local
            if self._executor.decides_shapes(name, file.value)
            else file.value
            for name, file in self._inputs.items()
        }
        with propagate_errors(context, "infer"):
            whole = self._executor.schedule(known)
            self._bands = bands_for(whole)
            self.schedule = self._bands.typical if self._bands else whole

    def explain(self) -> str:
        """Describe the plan. Not collective."""
        if self._bands and self._bands.number > 1:
            return f"{self._bands.number} bands, one after another. The middle one:\n{explain(self.schedule)}"
        return explain(self.schedule)

    def run(self) -> None:
        """Read the inputs, run the model and write the outputs. Collective."""
        group, names = self._group, self._executor.graph.outputs
        with propagate_errors(group.context, "infer"):
            self._require_room()
        shows = group.rank == self.schedule.settings.fastest
        with Progress("infer", 1000, show=shows) as bar, OutputFiles(names, self._targets, group) as outputs:
            done, number = 0.0, self._bands.number if self._bands else 1

            def advance(fraction: float) -> None:
                nonlocal done
                done += fraction / number
                bar.advance(round(done * bar.total) - bar.done)

            # This finds a bad path before the work starts.
            outputs.start(list(map(self.schedule.values.get, names)))
            if self._bands:
                self._run_bands(self._bands, outputs, advance)
            else:
                tensors = {name: self._load(name, self.schedule.layout(name)) for name in self._inputs}
                outputs.write(self._executor.run(tensors, advance))

    def _run_bands(self, bands: Bands, outputs: OutputFiles, advance: Callable[[float], None]) -> None:
        group = self._group
        runner = Runner(group.context, self._executor.config, bands.typical)
        with propagate_errors(group.context, "infer"):
            runner.keep_weights()
        for schedule in bands.schedules():
            stored: dict[str, LocalBlocks] = {
                name: [(each, self._inputs[name].read(each, group)) for each in schedule.placements(name)]
                for name in schedule.cuts.trace.inputs
            }
            runner.run(schedule, stored, advance)
            for output, name in enumerate(self._executor.graph.outputs):
                outputs.write_band(output, stored[name])
            stored.clear()

    def _load(self, name: str, layout: Layout) -> ShardedTensor:
        file = self._inputs[name]
        block = file.read(layout.place(file.value.shape), self._group)
        return ShardedTensor(block, file.value.shape, layout, self._group)

    def _require_room(self) -> None:
        schedule = self.schedule
        if (needed := peak_memory(schedule)) <= schedule.settings.memory:
            return
        why = "Even the thinnest band is too large." if self._bands else _why_not_local(schedule)
        raise also_a(
            ArgumentError,
            MemoryError,
            f"The input won't fit in memory: a rank would need about {show_bytes(needed)}, and may use "
            f"{show_bytes(schedule.settings.memory)}.\n{why}\n"
            "Use more nodes, another --mode or a smaller input. If there is more room, give --memory.",
        )


def _why_not_local(schedule: Schedule) -> str:
    if schedule.cuts.changes:
        change = describe_change(schedule, next(iter(schedule.cuts.changes)))
        return f"It can't be streamed, as the model is not spatially local: {change}"
    return f"It can't be streamed, as in mode {schedule.cuts.mode} the outputs need all of an input."
