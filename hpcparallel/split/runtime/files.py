"""A model's inputs and outputs as tensors in files."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

from ... import storage
from ...comm import Group
from ...dtypes import Array
from ...errors import ArgumentError
from ...layout import Layout
from ...layout.boxes import shape_of
from ...layout.mesh import line_of
from ...layout.placement import Box
from ...storage.creating import create_several
from ...tensor import ShardedTensor
from ..graph.nodes import Graph, InputSpec
from ..value_info import ValueInfo
from .arguments import check_input

TensorPath: TypeAlias = tuple[str | os.PathLike[str], str | None]
"""A file, and the name of a tensor in it."""


class InputFile:
    """An input in a file.

    With `adapt`, it is converted to the model's dtype, and gets the leading dimensions of size 1 that the
    file lacks.
    """

    def __init__(self, spec: InputSpec, place: TensorPath, adapt: bool) -> None:
        self._place, info = place, storage.info(*place)
        self._added = max(len(spec.shape or ()) - len(info.shape), 0) if adapt else 0
        is_convertible = adapt and info.dtype.kind in "biuf"
        dtype = spec.dtype if is_convertible or info.dtype.newbyteorder("=") == spec.dtype else info.dtype
        self.value = ValueInfo((1,) * self._added + info.shape, dtype)
        try:
            check_input(spec, self.value)
        except ArgumentError as error:
            hint = (
                "" if adapt else " To convert a file as it is read, and add leading dimensions, use --adapt."
            )
            is_curable = dtype != spec.dtype or len(info.shape) < len(spec.shape or ())
            error.args = (f"{os.fspath(place[0])} can't be used. {error}{hint * is_curable}",)
            raise

    def read(self, box: Box, layout: Layout, group: Group) -> Any:
        """Read a box of the tensor into a layout of that box, and return this rank's block. Collective."""
        shape, added = layout.local_shape(shape_of(box), group.rank), self._added
        if any(layout.cuts[:added]):  # a dimension that the file lacks has one row, and so one rank has all
            holders = filter(layout.place(shape_of(box)).box_of, layout.mesh.ranks)
            layout = Layout(line_of([next(holders, 0)]))
        region, layout = (
            tuple(slice(*span) for span in box[added:]),
            Layout(layout.mesh, *layout.cuts[added:]),
        )
        tensor = storage.load(*self._place, layout, region=region, dtype=self.value.dtype, group=group)
        return tensor.local.reshape(shape)


class OutputFiles(contextlib.ExitStack):
    """The files of a model's outputs.

    Each appears when the `with` block ends without an error. All methods are collective.
    """

    def __init__(self, names: Sequence[str], places: Sequence[TensorPath], group: Group) -> None:
        super().__init__()
        self._group, self._names = group, _datasets(names, places)
        self._files: dict[int, storage.TensorFile] = {}

    def start(self, values: Sequence[ValueInfo | None]) -> None:
        """Create the files in which every output has a known shape."""
        for path, names in self._names.items():
            tensors = [(name, *value, None) for output, name in names.items() if (value := values[output])]
            if len(tensors) == len(names) and self._files.keys().isdisjoint(names):
                files = create_several(path, tensors, self._group)
                self.enter_context(files[0])
                self._files.update(zip(names, files, strict=True))

    def write(self, tensors: Sequence[ShardedTensor]) -> None:
        self.start([ValueInfo(tensor.shape, tensor.dtype) for tensor in tensors])
        for output, tensor in enumerate(tensors):
            self._files[output].write(tensor)

    def write_box(self, output: int, box: Box, layout: Layout, block: Array) -> None:
        """Write a box of an output, given this rank's block in a layout of that box."""
        # An empty block may have another shape.
        shard = block.reshape(layout.local_shape(shape_of(box), self._group.rank))
        tensor = ShardedTensor(shard, shape_of(box), layout, self._group)
        self._files[output].write(tensor, at=[start for start, _ in box])


def check_paths(graph: Graph, sources: Sequence[TensorPath], targets: Sequence[TensorPath]) -> None:
    names = [spec.name for spec in graph.inputs]
    if (len(sources), len(targets)) != (len(names), len(graph.outputs)):
        raise ArgumentError(
            f"The model has inputs {names} and outputs {graph.outputs}, but the command names "
            f"{len(sources) + len(targets)}.\nName one tensor for each input, and then one for each output."
        )
    read = {os.path.realpath(path): "an input" for path, _ in sources}
    read |= {os.path.realpath(path): "the model" for path in graph.source.files}
    for path, datasets in _datasets(graph.outputs, targets).items():
        if path in read:
            raise ArgumentError(
                f"An output replaces its whole file, but {path} also holds {read[path]}.\n"
                "Write to another file."
            )
        if len({name.strip("/") for name in datasets.values()}) < len(datasets):
            raise ArgumentError(
                f"The outputs in {path} are named {list(datasets.values())}.\nGive each a name of its own."
            )


def _datasets(names: Sequence[str], places: Sequence[TensorPath]) -> dict[str, dict[int, str]]:
    """Return, for each file, the dataset name of each output's number. The default is the model's name."""
    files: dict[str, dict[int, str]] = {}
    for output, (path, name) in enumerate(places):
        files.setdefault(os.path.realpath(path), {})[output] = name or names[output]
    return files
