"""Names the parameters that an optimizer's state only numbers, by their order in a file of `torch.save`.

A state dict lists the parameters as `model.parameters()` does, and an optimizer's groups usually keep that
order. The shapes must bear this out, but they can't prove it, since many parameters have one shape.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping

from ...layout import Shape
from ..formats import format_of
from ..formats.pytorch import TorchSaveFormat
from .source_files import SourceFiles
from .training_names import NUMBERED_STATE, SHAPED_STATE, OptimizerParameters, state_key


def name_parameters(sources: SourceFiles, known: OptimizerParameters) -> Iterator[str]:
    """Add `param_names` to the metadata wherever the order gives them, and yield a warning for each."""
    if len(sources.paths) > 1 or not isinstance(format_of(sources.paths[0]), TorchSaveFormat):
        return
    states: dict[str, dict[int, Shape]] = defaultdict(dict)
    tensors: dict[object, tuple[str, Shape]] = {}
    for name, shards in sources.tensors.items():
        shape, offset = shards.shapes[0], shards.offsets[0]
        if not (numbered := NUMBERED_STATE.fullmatch(name)):
            # Tied tensors lie in one place, and are one parameter, under the first name.
            tensors.setdefault(name if offset < 0 else (offset, shape), (name, shape))
        elif state_key(name) in SHAPED_STATE:
            states[numbered[1] + "param_groups"][int(numbered[2])] = shape
    for key, shapes in states.items():
        groups = known.unnamed_groups(key)
        if names := groups and _paired(groups, shapes, list(tensors.values())):
            sources.metadata.update({f"{group}.param_names": json.dumps(own) for group, own in names.items()})
            yield (
                f"{key} has no param_names, so each group's parameters are taken to be in the model's order, "
                "which their shapes fit. If the optimizer had another order, its state is cut wrongly."
            )


def _paired(
    groups: Mapping[str, list[int]], shapes: Mapping[int, Shape], tensors: list[tuple[str, Shape]]
) -> dict[str, list[str]] | None:
    """Return each group's names, if each has exactly the tensors of some shapes, in their order.

    All matrices must be among them. A few parameters, in any order, would fit too easily.
    """
    names, taken = {}, set[Shape | None]()
    for group, numbers in groups.items():
        wanted = [shapes.get(number) for number in numbers]
        kinds = set(wanted)
        found = [(name, shape) for name, shape in tensors if shape in kinds]
        if kinds & taken or [shape for _, shape in found] != wanted:
            return None
        names[group], taken = [name for name, _ in found], taken | kinds
    return names if all(shape in taken for _, shape in tensors if len(shape) == 2) else None
