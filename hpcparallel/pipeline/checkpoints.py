"""Writes a state to a work directory, and finds the newest undamaged one there."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ..comm import Group, allgather_ints, broadcast_json, propagate_errors
from ..errors import CorruptionError, PipelineError
from ..storage import save
from . import workdir
from .decoding import Decoder, check_values
from .encoding import Encoded
from .manifests import DATASET, Manifest, StageReport
from .state import Stage


class Checkpoints:
    """The checkpoints of a work directory that the job has claimed.

    The constructor and all methods are collective.
    """

    def __init__(
        self,
        folder: str,
        group: Group,
        stages: Sequence[Stage],
        params: dict[str, Any],
        keep: int,
        compression: Any,
    ) -> None:
        self._group, self._context, self._stages = group, group.context, stages
        self._params, self._keep, self._compression = params, keep, compression
        with propagate_errors(self._context, "Pipeline.run"):
            # Use the full path, because a stage may change the current directory.
            found = (
                [os.path.realpath(folder), workdir.checkpoint_numbers(folder)] if group.rank == 0 else None
            )
        self._usable: list[int]
        self._folder, self._usable = broadcast_json(self._context, found)
        self._useless: list[int] = []
        self._has_warned_of_overlap = False
        self._next = max(self._usable, default=0) + 1

    def restore(self) -> tuple[Manifest, dict[str, Any]] | None:
        """Return the manifest and values of the newest checkpoint that can be resumed, or None."""
        has_first, damage, lengthened = 1 in self._usable, None, None
        while self._usable:
            path = workdir.checkpoint_path(self._folder, self._usable[-1])
            try:
                manifest = self._read_manifest(path)
                if (longer := manifest.lengthened(self._stages)) is None:
                    return manifest, Decoder(manifest, path, self._group, self._stages).values()
                lengthened = longer
            except CorruptionError as error:
                damage = str(error).partition("\n")[0]
                self._warn(f"{damage} Falling back to what came before that checkpoint.")
            self._useless.append(self._usable.pop())
        if damage and not has_first:
            with propagate_errors(self._context, "Pipeline.run"):
                raise CorruptionError(
                    f"No checkpoint in {self._folder} is left to go on from. {damage}\n"
                    "Restore one from a backup, or delete the directory to start again."
                )
        if lengthened:
            self._warn(
                f"Stage {lengthened.name!r} has more steps than before, but its checkpoints have made way "
                "for those of later stages, so the pipeline starts again. A larger keep= avoids this."
            )
        return None

    def _read_manifest(self, path: str) -> Manifest:
        fields = None
        with propagate_errors(self._context, "Pipeline.run"):
            if self._context.rank == 0:
                manifest = Manifest.read(path)
                check_values(manifest, path)
                manifest.require_match(self._params, self._stages, self._folder)
                fields = manifest.to_json()
        return Manifest.from_json(broadcast_json(self._context, fields))

    def encode(self, state: Mapping[str, Any]) -> Encoded:
        """Encode a state.

        Raise unless a checkpoint can hold every value, and all ranks have the same ones.
        """
        context = self._context
        with propagate_errors(context, "checkpoint"):
            encoded = Encoded(state, self._group, self._stages)
            mine = {name: encoded.fingerprint(name) for name in encoded.trees}
        first = broadcast_json(context, mine)
        with propagate_errors(context, "checkpoint"):
            if differing := [name for name in first | mine if first.get(name) != mine.get(name)]:
                raise PipelineError(
                    f"{', '.join(f'state[{name!r}]' for name in differing)} differs between rank 0 and rank "
                    f"{context.rank}, but a checkpoint holds one copy.\n"
                    "Make it equal on all ranks, with allreduce or broadcast, or make it a ShardedTensor.",
                )
            places = None if self._has_warned_of_overlap else encoded.overlap()
        if (found := allgather_ints(context, bool(places))).any():
            self._has_warned_of_overlap = True
            a, b = broadcast_json(context, places, int(found.argmax()))
            self._warn(
                f"In the state, {a} and {b} share memory, but a resumed job gets them apart: "
                "a change in place would then reach only one. Keep a .copy() of one of them."
            )
        return encoded

    def write(self, state: Mapping[str, Any], reports: list[StageReport]) -> str:
        """Write a checkpoint, and return its path. Old ones are removed only once the new one is durable."""
        encoded, path = self.encode(state), workdir.checkpoint_path(self._folder, self._next)
        encoded.add_parts()
        values = {name: encoded.trees[name] for name in state}
        # Rank 0's manifest is used, because the ranks may differ in the order of a dict and in their devices.
        own = Manifest(self._params, reports, values, self._context.size, encoded.shared).to_json()
        manifest = Manifest.from_json(broadcast_json(self._context, own))
        datasets = encoded.datasets | {DATASET: manifest.to_array()}
        save(path, datasets, compression=self._compression, group=self._group)
        self._usable.append(self._next)
        self._next += 1
        old, self._usable = self._usable[: -self._keep], self._usable[-self._keep :]
        with propagate_errors(self._context, "checkpoint"):
            if self._context.rank == 0:
                workdir.remove_checkpoints(self._folder, self._useless + old)
        self._useless = []
        return path

    def _warn(self, message: str) -> None:
        with propagate_errors(self._context, "a warning"):  # a filter may turn the warning into an error
            if self._context.rank == 0:
                warnings.warn(message, stacklevel=1)
