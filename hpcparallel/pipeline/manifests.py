"""What a checkpoint says about itself: whose it is, and how far the work had come."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from ..dtypes import Array
from ..errors import CorruptionError, PipelineError, StorageError, UnknownNameError
from ..storage.formats import read_whole
from .state import Stage

VERSION = 1
DATASET = "#manifest"


@dataclass
class StageReport:
    """What a stage has done, over all runs. `bytes_moved` is what ranks received from each other in it."""

    name: str
    steps: int = 0
    seconds: float = 0.0
    bytes_moved: int = 0


@dataclass
class Manifest:
    params: dict[str, Any]
    stages: list[StageReport]
    values: dict[str, Any]
    ranks: int

    def to_json(self) -> dict[str, Any]:
        return {"format": VERSION, **vars(self), "stages": [asdict(stage) for stage in self.stages]}

    def to_array(self) -> Array:
        return np.frombuffer(json.dumps(self.to_json()).encode(), np.uint8)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        stages = [StageReport(**stage) for stage in fields["stages"]]
        return cls(fields["params"], stages, fields["values"], fields["ranks"])

    @classmethod
    def read(cls, path: str) -> Self:
        try:
            fields = json.loads(read_whole(path, DATASET).tobytes())
        except UnknownNameError as error:
            raise CorruptionError(f"{path} is not a checkpoint: it has no {DATASET}.") from error
        if fields["format"] > VERSION:
            raise StorageError(
                f"{path} is a checkpoint of format {fields['format']}, but this release reads up to "
                f"{VERSION}.\nUpgrade hpcparallel."
            )
        return cls.from_json(fields)

    @property
    def position(self) -> int:
        """The last stage that had made a step."""
        return max((at for at, stage in enumerate(self.stages) if stage.steps), default=0)

    def describe(self, is_stepped: bool = False) -> str:
        stage = self.stages[self.position]
        step = f"step {stage.steps:,} of " if is_stepped or stage.steps > 1 else ""
        return f"after {step}{stage.name}"

    def require_match(self, params: Mapping[str, Any], stages: Sequence[Stage], folder: str) -> None:
        """Raise unless the checkpoint is of this very pipeline."""
        problems = [
            f"{name} was {_shown(self.params, name)} and is now {_shown(params, name)}"
            for name in sorted(self.params.keys() | params.keys())
            if _shown(self.params, name) != _shown(params, name)
            and not (name in params and name in self.params and params[name] == self.params[name])
        ]
        what = "other params"
        if (saved := [stage.name for stage in self.stages]) != (names := [stage.name for stage in stages]):
            what, problems = "other stages", [f"they were {saved} and are now {names}"]
        elif not problems:
            what = "more steps"
            problems = [
                f"{done.name} has made {done.steps}, and is now to make {stage.steps}"
                for done, stage in zip(self.stages, stages, strict=True)
                if done.steps > stage.steps
            ]
        if problems:
            raise PipelineError(
                f"The checkpoints in {folder} are of a run with {what}: {'; '.join(problems)}.\n"
                "Use another work directory, or delete this one to start again."
            )

    def lengthened(self, stages: Sequence[Stage]) -> Stage | None:
        """A stage that now has more steps, although later ones have already built on its result."""
        earlier = zip(self.stages[: self.position], stages, strict=False)
        return next((stage for done, stage in earlier if done.steps < stage.steps), None)


def _shown(params: Mapping[str, Any], name: str) -> str:
    return json.dumps(params[name], sort_keys=True, ensure_ascii=False) if name in params else "absent"


def plain_params(params: Any) -> dict[str, Any]:
    """Params as they come back from a checkpoint."""
    if not isinstance(params, Mapping):
        raise PipelineError(f"params must be a dict, not a {type(params).__name__}.")
    try:
        return dict(json.loads(json.dumps(dict(params), default=_plain)))
    except (TypeError, ValueError) as error:
        raise PipelineError(f"params are JSON values, paths and arrays, but {error}.") from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "gG":
        return value.tolist()
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"one is a {type(value).__name__}")
