"""One run of a pipeline: the steps, and what the ranks agree on between them."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..comm import Group, allreduce_ints, propagate_errors
from ..comm.messaging.channel import undelivered_within, write_off_undelivered
from ..errors import SECONDS_TO_SHARE_A_FAILURE, PipelineError, Stopped
from ..layout.planner.costs import show_bytes
from ..report import Progress, log
from ..tensor import ShardedTensor
from .checkpoints import Checkpoints
from .manifests import StageReport
from .signals import stopping_on_failure
from .state import Stage, State


class PipelineRun:
    """One run of a pipeline. All methods are collective, and `resume` must be called first."""

    def __init__(
        self,
        group: Group,
        checkpoints: Checkpoints,
        every_seconds: float | None,
        is_stopping: Callable[[], bool],
        quiet: bool,
    ) -> None:
        self._context, self._checkpoints, self._is_stopping = group.context, checkpoints, is_stopping
        self._every_seconds = float("inf") if every_seconds is None else every_seconds
        self._speaks = group.rank == 0 and not quiet
        self._undelivered_before = undelivered_within(group.context)

    def resume(self, stages: Sequence[Stage], params: Mapping[str, Any]) -> tuple[State, list[StageReport]]:
        self._state, self._reports = State({}, params), [StageReport(stage.name) for stage in stages]
        if restored := self._checkpoints.restore():
            manifest, values = restored
            self._state.update(values)
            self._state.step, self._reports = manifest.stages[manifest.position].steps - 1, manifest.stages
            self._log(f"resuming {manifest.describe(stages[manifest.position].steps > 1)}")
            if manifest.ranks < self._context.size:
                self._point_out_idle_ranks(manifest.ranks)
        self._last_checkpoint = time.monotonic()
        return self._state, self._reports

    def _point_out_idle_ranks(self, ranks_before: int) -> None:
        for name, value in self._state.items():
            if isinstance(value, ShardedTensor) and value.layout.mesh.size == ranks_before:
                self._log(
                    f"{name} stays on {ranks_before} of {self._context.size} ranks; layouts= would spread it"
                )

    def complete(self, stage: Stage, report: StageReport) -> None:
        """Make the steps that the stage has left."""
        if report.steps == stage.steps:
            return
        self._log(f"{stage.name}: starting")
        with Progress(stage.name, stage.steps, done=report.steps, show=self._speaks) as progress:
            while report.steps < stage.steps:
                is_first, absent = report.steps == 0, stage.layouts.keys() - self._state.keys()
                is_due = self._step(stage, report)
                progress.advance()
                if is_first and (unknown := sorted(absent - self._state.keys())) and self._context.rank == 0:
                    warnings.warn(
                        f"layouts= of {stage.name!r} names {unknown}, not in the state.", stacklevel=1
                    )
                if is_due or report.steps == stage.steps:
                    self._checkpoint(stage, report)
                elif is_first:
                    # Report a bad value now, not at the first checkpoint.
                    self._checkpoints.encode(self._state)
        self._log(f"{stage.name}: done in {report.seconds:.2f} s, moving {show_bytes(report.bytes_moved)}")

    def _step(self, stage: Stage, report: StageReport) -> bool:
        """Run one step, and return whether any rank wants a checkpoint."""
        context, state = self._context, self._state
        start, received = time.monotonic(), context.bytes_received
        with (
            stopping_on_failure(context, f"step {report.steps + 1:,} of {stage.name}", self._speaks),
            propagate_errors(context, f"the end of a step of {stage.name}", SECONDS_TO_SHARE_A_FAILURE),
        ):
            state.step = report.steps
            stage.arrange(state)
            stage.advance(state)
        now = time.monotonic()
        wants = self._is_stopping() or now - self._last_checkpoint >= self._every_seconds
        wanting, moved = allreduce_ints(
            context, np.array([wants, context.bytes_received - received])
        ).tolist()
        report.steps += 1
        report.seconds += now - start
        report.bytes_moved += moved
        return bool(wanting)

    def _checkpoint(self, stage: Stage, report: StageReport) -> None:
        context = self._context
        (undelivered,) = allreduce_ints(
            context, np.array([undelivered_within(context) - self._undelivered_before])
        )
        with propagate_errors(context, "checkpoint"):
            if undelivered > 0:
                write_off_undelivered(context)
                raise PipelineError(
                    f"Stage {stage.name!r} left {undelivered} undelivered values in a channel, which a "
                    "checkpoint would lose.\nHave the consumers take all that a step puts, within that step."
                )
        path = self._checkpoints.write(self._state, self._reports)
        self._last_checkpoint = time.monotonic()
        if allreduce_ints(context, np.array([int(self._is_stopping())]))[0]:
            message = f"stopped after step {report.steps:,} of {stage.steps:,} of {stage.name}; saved {path}"
            self._log(message)
            write_off_undelivered(context)  # the next run repeats any put that came before the pipeline
            raise Stopped(message)

    def _log(self, message: str) -> None:
        if self._speaks:
            log(message)
