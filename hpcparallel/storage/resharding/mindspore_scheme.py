"""Reads MindSpore's JSON strategy files, which take the place of rules."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from ...errors import ArgumentError, LayoutError, UnsupportedError
from ...layout import Blocks, Layout, Mesh, Shape, mindspore
from ...layout.propagation import axes_of
from ...layout.shapes import whole_number
from ..filesystem.json_io import read_json
from ..messages import listing
from .path_patterns import check_size
from .schemes import Scheme

RANK = "rank"

_STAGE_PREFIX = re.compile(r"([0-9]{1,9})-(.+)", re.DOTALL)


class MindSporeScheme(Scheme):
    """A strategy. All stages have equally many devices, numbered in order. Unlisted tensors are replicas."""

    may_omit_replicas = True  # MindSpore's save_checkpoint omits them with remove_redundancy.

    def __init__(self, path: str) -> None:
        self.path = path
        items = read_json(path).get("parallel_layout_item")
        if not isinstance(items, dict) or not items:
            raise ArgumentError(
                f"{path} is not a MindSpore strategy: it has no parallel_layout_item entries."
            )
        is_merged = all(map(_STAGE_PREFIX.fullmatch, items))
        self._layouts: dict[str, dict[int, Layout]] = {}
        for key, item in items.items():
            stage, name = key.split("-", 1) if is_merged else (0, key)
            try:
                self._layouts.setdefault(name, {})[int(stage)] = _read_item(item)
            except (LayoutError, UnsupportedError) as error:
                raise type(error)(f"In {path}, for {key!r}: {error}") from None
        stages = {stage for layouts in self._layouts.values() for stage in layouts}
        sizes = {layout.mesh.size for layouts in self._layouts.values() for layout in layouts.values()}
        self._stage_count, self._devices = len(stages), max(sizes)
        if max(stages) >= len(stages):
            raise ArgumentError(
                f"{path} has stages {sorted(stages)}, with some missing. Merge all stages' files."
            )
        if any(self._devices % size for size in sizes):
            raise LayoutError(f"The device matrices in {path} are for different counts: {sorted(sizes)}.")
        check_size([self._stage_count, self._devices])
        self.mesh = Mesh({RANK: self._stage_count * self._devices})

    def learn(self, tensors: Collection[str], is_source: bool) -> None:
        if not any(name in self._layouts for name in tensors):
            raise ArgumentError(
                f"{self.path} lists none of the checkpoint's tensors:{listing(tensors)}\n"
                f"It has names such as {next(iter(self._layouts))!r}."
            )

    def lists(self, name: str) -> bool:
        return name in self._layouts

    def submesh_at(self, name: str, position: int) -> int:
        return position // self._devices

    def submeshes_of(self, name: str) -> Sequence[int]:
        return sorted(self._layouts.get(name) or range(self._stage_count))

    def outline(self, name: str, submesh: int) -> Layout:
        listed = self._layouts.get(name, {})
        own = listed.get(submesh) or next(iter(listed.values()), Layout(Mesh({})))
        ranks = range(submesh * self._devices, (submesh + 1) * self._devices)
        return Layout(Mesh({"copy": len(ranks) // own.mesh.size} | own.mesh.axes, ranks=ranks), *own.cuts)

    def layout(self, name: str, submesh: int, shape: Shape) -> Layout:
        layout = self.outline(name, submesh)
        for dim, (cut, extent) in enumerate(zip(layout.cuts, shape, strict=False)):
            if cut and cut.is_plain and extent % (parts := layout.mesh.size_along(cut.axes)):
                raise LayoutError(
                    f"MindSpore's shards are equal, but dimension {dim} of shape {shape} doesn't divide by "
                    f"the {parts} that {self.path} asks for."
                )
        return layout


def _read_item(item: Any) -> Layout:
    if not isinstance(item, dict) or not {"dev_matrix", "tensor_map"} <= item.keys():
        raise LayoutError("An entry needs a dev_matrix and a tensor_map.")
    check_size(item["dev_matrix"] if isinstance(item["dev_matrix"], list) else ())
    layout = mindspore.layout(item["dev_matrix"], item["tensor_map"])
    field, step, size = (
        whole_number(item.get(key, 0), key, -1)
        for key in ("field", "opt_weight_shard_step", "opt_weight_shard_size")
    )
    if field and layout.cuts:
        raise UnsupportedError(f"Tables that are cut by field can't be converted, and field is {field}.")
    if step and size:  # MindSpore turns this off if either is 0.
        layout = _optimizer_sharded(layout, size, step)
    if sizes := item.get("param_split_shape"):
        if not (cut := layout.cut(0)):
            raise LayoutError("param_split_shape gives the shards of dimension 0, which isn't cut.")
        layout = Layout(layout.mesh, Blocks(cut.axes, sizes=sizes), *layout.cuts[1:])
    return layout


def _optimizer_sharded(layout: Layout, size: int, step: int) -> Layout:
    """Cut each piece of dimension 0 further, among groups of `size` replicas that are nearest in rank."""
    mesh, used = layout.mesh, axes_of(*layout.cuts)
    spare = [axis for axis, extent in mesh.axes.items() if axis not in used and extent > 1]
    replicas = mesh.size_along(spare)
    stride = math.prod(mesh.shape[mesh.names.index(spare[0]) + 1 :]) if len(spare) == 1 else step
    if stride != step:
        raise LayoutError(f"opt_weight_shard_step is {step}, but the replicas are {stride} ranks apart.")
    wanted = replicas if size == -1 or size % replicas == 0 else size
    axes: list[tuple[str, int]] = []
    sharing: list[str] = []
    long_axes = [axis for axis in reversed(mesh.names) if axis in used or axis in spare]
    for is_spare, run in itertools.groupby(long_axes, spare.__contains__):
        neighbours = [(axis, mesh.axes[axis]) for axis in run]
        if is_spare:  # Adjacent unused axes act as one axis.
            name, extent = neighbours[0][0], math.prod(extent for _, extent in neighbours)
            taken = min(extent, wanted)
            if extent % taken or wanted % taken:
                raise LayoutError(
                    f"opt_weight_shard_size is {size}, which doesn't fit the {replicas} replicas."
                )
            sharing.insert(0, f"{name} optimizer")
            neighbours, wanted = [(sharing[0], taken), (name, extent // taken)], wanted // taken
        axes += neighbours
    rows = [*axes_of(layout.cut(0)), *sharing]
    return Layout(Mesh(dict(reversed(axes))), rows or None, *layout.cuts[1:])
