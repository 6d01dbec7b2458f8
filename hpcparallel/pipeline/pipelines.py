"""`Pipeline`, which declares the stages, and sets up a run of them."""

import contextlib
import json
import numbers
import os
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import xxhash

from ..comm import Group, as_group, propagate_errors
from ..errors import ArgumentError, PipelineError
from ..layout import Layout
from ..layout.shapes import whole_number
from ..storage.filesystem.paths import PathLike, as_path
from ..storage.formats.hdf5.compression import compression_of
from . import workdir
from .checkpoints import Checkpoints
from .manifests import StageReport, plain_params
from .runs import PipelineRun
from .signals import stopping_on_signals
from .state import Stage, State

Function = TypeVar("Function", bound=Callable[[State], Any])


class Pipeline:
    """Stages that run in order, with a checkpoint after each, and resume on any number of ranks.

    Not collective, until `run`.

    Parameters
    ----------
    workdir : str or os.PathLike
        The folder for the checkpoints. All ranks must see it.
    params : mapping, optional
        JSON values, paths and small arrays that identify this run. A checkpoint with other params is an
        error.
    every_seconds : float or None, default 900
        A stage with several steps also checkpoints between them, once this long has passed. 0 means after
        every step, and None never.
    keep : int, default 2
        How many of the newest checkpoints are kept.
    compression : optional
        As in `save`.
    quiet : bool, default False
        Whether to turn off the progress bar and the log lines.
    group : Group, optional
        The ranks that run the pipeline. The default is `world()`.

    Attributes
    ----------
    workdir : str
        The folder for the checkpoints.
    params : mapping
        The params, read-only.
    reports : list of StageReport
        What each stage has done, over all runs so far. `run` fills it.

    Examples
    --------
    >>> pipe = hp.Pipeline("work", quiet=True)
    >>> @pipe.stage
    ... def start(state):
    ...     return {"u": hp.zeros((4,), hp.Layout(world.mesh("x"), "x"))}
    >>> @pipe.stage(steps=3)
    ... def grow(state):
    ...     return {"u": state["u"] + state.step}
    >>> pipe.run()["u"].gather()
    array([3., 3., 3., 3.])
    """

    def __init__(
        self,
        workdir: PathLike,
        *,
        params: Mapping[str, Any] | None = None,
        every_seconds: float | None = 900,
        keep: int = 2,
        compression: Any = None,
        quiet: bool = False,
        group: Group | None = None,
    ) -> None:
        if every_seconds is not None and not (isinstance(every_seconds, numbers.Real) and every_seconds >= 0):
            raise ArgumentError(f"every_seconds must be None or a number from 0 up, not {every_seconds!r}.")
        compression_of(compression)
        self.workdir = as_path(workdir)
        self._plain_params = plain_params({} if params is None else params)
        self.params: Mapping[str, Any] = types.MappingProxyType(dict(params or {}))
        self.reports: list[StageReport] = []
        """For each stage, its `name`, and the `steps`, `seconds` and `bytes_moved` of all runs so far."""
        self._every_seconds, self._keep = every_seconds, whole_number(keep, "keep", 1)
        self._compression, self._quiet, self._group = compression, quiet, group
        self._stages: list[Stage] = []
        self._is_stopping = False

    @overload
    def stage(
        self,
        function: Function,
        /,
        *,
        name: str | None = None,
        layouts: Mapping[str, Layout] | None = None,
        steps: int = 1,
    ) -> Function: ...

    @overload
    def stage(
        self, /, *, name: str | None = None, layouts: Mapping[str, Layout] | None = None, steps: int = 1
    ) -> Callable[[Function], Function]: ...

    def stage(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        layouts: Mapping[str, Layout] | None = None,
        steps: int = 1,
    ) -> Any:
        """Add a stage. This is usually used as a decorator.

        Not collective, but every rank must add the same stages.

        Parameters
        ----------
        function : callable, optional
            It takes the `State`, and returns None or a dict to merge into it.
        name : str, optional
            The stage's name. The default is the function's.
        layouts : mapping of str to Layout, optional
            The layouts in which the function finds these tensors of the state. This is how a restart
            spreads them over more ranks.
        steps : int, default 1
            How many times the function is called.

        Returns
        -------
        callable
            `function` itself, or a decorator if no function is given.
        """
        if function is None:
            return lambda function: self.stage(function, name=name, layouts=layouts, steps=steps)
        name = getattr(function, "__name__", None) if name is None else name
        if not callable(function) or not isinstance(name, str):
            raise ArgumentError(f"A stage is a function with a name, or with name=, unlike {function!r}.")
        if any(stage.name == name for stage in self._stages):
            raise PipelineError(f"There is already a stage named {name!r}. Give this one another name=.")
        layouts = {} if layouts is None else layouts
        if not isinstance(layouts, Mapping) or not all(isinstance(one, Layout) for one in layouts.values()):
            raise ArgumentError(
                f'layouts= gives a Layout for each name, as in {{"u": rows}}, not {layouts!r}.'
            )
        self._stages.append(
            Stage(name, function, dict(sorted(layouts.items())), whole_number(steps, "steps"))
        )
        return function

    def stop(self) -> None:
        """Ask all ranks to finish the current step, checkpoint, and raise `Stopped`.

        Not collective. A call on one rank is enough.
        """
        self._is_stopping = True

    def run(self) -> State:
        """Run the stages, from the newest undamaged checkpoint on.

        Collective. Meanwhile SIGUSR1 and SIGTERM call `stop`, unless the group wraps a communicator of your
        own.

        Returns
        -------
        State
            The state after the last stage.
        """
        group = as_group(self._group)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_is_stopping", False)
            if not group.is_guest:
                stack.enter_context(stopping_on_signals(self.stop))
            self._agree(group)
            stack.enter_context(workdir.claimed(self.workdir, group.context))
            checkpoints = Checkpoints(
                self.workdir, group, self._stages, self._plain_params, self._keep, self._compression
            )
            run = PipelineRun(group, checkpoints, self._every_seconds, lambda: self._is_stopping, self._quiet)
            state, self.reports = run.resume(self._stages, self.params)
            for stage, report in zip(self._stages, self.reports, strict=True):
                run.complete(stage, report)
        return state

    def _agree(self, group: Group) -> None:
        with propagate_errors(group.context, "Pipeline.run") as agreement:
            if not self._stages:
                raise PipelineError("The pipeline has no stages. Add some with @pipe.stage.")
            for stage in self._stages:
                for layout in stage.layouts.values():
                    group.context.check_layout(layout)
            params = json.dumps(self._plain_params, sort_keys=True)
            agreement.update(
                workdir=os.path.normpath(self.workdir),
                keep=self._keep,
                params=params if len(params) < 500 else xxhash.xxh3_64_hexdigest(params.encode()),
                stages=tuple((stage.name, stage.steps, *stage.layouts.items()) for stage in self._stages),
            )
