"""A checkpoint's manifest, which says which run it belongs to, and how far that run had come."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from ..dtypes import Array
from ..errors import CorruptionError, PipelineError, UnknownNameError, UnsupportedError
from ..layout.mesh import line_of
from ..storage.batching.batches import BATCH_BYTES
from ..storage.batching.tiles import whole_box
from ..storage.formats import open_tensor
from ..storage.loading import batches_of
from ..storage.messages import too_new
from .state import Stage

VERSION = 1
DATASET = "#manifest"


@dataclass
class StageReport:
    """What a stage has done over all runs, as `Pipeline.reports` lists it.

    Not collective.

    Attributes
    ----------
    name : str
        The stage's name.
    steps : int
        The steps that it has made.
    seconds : float
        The time that they took.
    bytes_moved : int
        The bytes that the ranks received from each other in them.
    """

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
    shared: list[list[str]]

    def to_json(self) -> dict[str, Any]:
        return {"format": VERSION, **vars(self), "stages": [asdict(stage) for stage in self.stages]}

    def to_array(self) -> Array:
        return np.frombuffer(json.dumps(self.to_json()).encode(), np.uint8)

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        match {"shared": []} | fields:
            case {
                "params": dict(params),
                "stages": [_, *_] as stages,
                "values": dict(values),
                "ranks": int(ranks),
                "shared": list(shared),
            }:
                return cls(params, list(map(_report, stages)), values, ranks, shared)
        raise ValueError("it lacks the params, stages, values or ranks")

    @classmethod
    def read(cls, path: str) -> Self:
        text = _read_text(path)
        try:
            fields = json.loads(text)
            if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
                raise ValueError("it names no format")
            if fields["format"] <= VERSION:
                return cls.from_json(fields)
        except (ValueError, RecursionError) as error:
            raise CorruptionError(f"The manifest of {path} is damaged: {error}.") from error
        raise too_new(f"The checkpoint {path}", fields["format"], VERSION)

    @property
    def position(self) -> int:
        """The index of the last stage that had made a step."""
        return max((at for at, stage in enumerate(self.stages) if stage.steps), default=0)

    def describe(self, is_stepped: bool = False) -> str:
        stage = self.stages[self.position]
        step = f"step {stage.steps:,} of " if is_stepped or stage.steps > 1 else ""
        return f"after {step}{stage.name}"

    def require_match(self, params: Mapping[str, Any], stages: Sequence[Stage], folder: str) -> None:
        """Raise unless the checkpoint belongs to this pipeline, with these params and stages."""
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
        """Return a stage that now has more steps although later stages have used its result, or None."""
        earlier = zip(self.stages[: self.position], stages, strict=False)
        return next((stage for done, stage in earlier if done.steps < stage.steps), None)


def _read_text(path: str) -> bytearray:
    """Read a manifest's text.

    It is read in pieces, so that a huge dataset of something else is refused early.
    """
    try:
        stored = open_tensor(path, DATASET)
    except (UnknownNameError, UnsupportedError) as error:
        raise CorruptionError(f"{path} is not a checkpoint: it has no {DATASET} of bytes.") from error
    text = bytearray()
    with stored:
        if stored.dtype != np.uint8 or len(stored.shape) != 1:
            raise CorruptionError(f"{path} is not a checkpoint: it has no {DATASET} of bytes.")
        batches = batches_of(stored, whole_box(stored.shape), BATCH_BYTES, line_of([0]))
        for number in batches.numbers(0):
            if not (piece := stored.read(batches.box(number), np.empty(batches.largest(), np.uint8))).all():
                raise CorruptionError(f"The manifest of {path} is damaged: it is not text.")
            text += piece.data
    return text


def _report(fields: Any) -> StageReport:
    match fields:
        case {
            "name": str(name),
            "steps": int(steps),
            "seconds": int() | float() as seconds,
            "bytes_moved": int(moved),
        } if steps >= 0:
            return StageReport(name, steps, seconds, moved)
    raise ValueError("a stage lacks its name, steps, seconds or bytes_moved")


def _shown(params: Mapping[str, Any], name: str) -> str:
    return json.dumps(params[name], sort_keys=True, ensure_ascii=False) if name in params else "absent"


def plain_params(params: Any) -> dict[str, Any]:
    """Return the params as plain JSON values, which is how they come back from a checkpoint."""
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
