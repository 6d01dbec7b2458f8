"""Restores the values of a checkpoint, as the next stage would have found them without a stop."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..comm import Group, propagate_errors
from ..device.torch_tensors import tensor_of
from ..errors import CorruptionError, Error, UnknownNameError
from ..layout import Layout, Mesh, Shape
from ..layout import layout as layouts
from ..layout.layout import slabs
from ..layout.mesh import line_of
from ..layout.shapes import as_shape
from ..random import default_rng
from ..storage import load
from ..storage.loading import first_that_fits
from ..tensor import ShardedTensor
from . import parts
from .encoding import MAX_DEPTH, from_inline, quoted
from .manifests import Manifest
from .memory import in_order
from .state import Stage

_MALFORMED = (Error, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class ValueWalker:
    """A walk through a manifest's values that loads no datasets.

    It counts in how many places each tensor occurs.
    """

    _group: Any = None

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self.places = manifest, Counter[str]()
        self._same = {place: group[0] for group in manifest.shared for place in group}
        self._made: dict[str, Any] = {}

    def values(self) -> dict[str, Any]:
        return {name: self._decode(tree, quoted(name)) for name, tree in self._manifest.values.items()}

    def _decode(self, tree: Any, place: str) -> Any:
        if place.count("/") > MAX_DEPTH:
            raise ValueError(f"its values are nested more than {MAX_DEPTH} deep")
        if (first := self._same.get(place)) is None:
            return self._new(tree, place)
        if first not in self._made:
            self._made[first] = self._new(tree, place)
        return self._made[first]

    def _new(self, tree: Any, place: str) -> Any:
        match tree:
            case None | bool() | int() | float() | str():
                return tree
            case list():
                return [self._decode(item, f"{place}/{at}") for at, item in enumerate(tree)]
            case {"tuple": list(items)}:
                return tuple(self._new(items, place))
            case {"dict": list(pairs), "generator": str(home)}:
                generator = default_rng(0, group=self._group if home == "pipeline" else None)
                generator.bit_generator.state = dict(pairs)
                return generator
            case {"dict": list(pairs), "ordered": attributes}:
                ordered = OrderedDict(self._new({"dict": pairs}, place))
                vars(ordered).update(self._decode(attributes, f"{place}/#attributes"))
                return ordered
            case {"dict": list(pairs), "counter": True}:
                return Counter(self._new({"dict": pairs}, place))
            case {"library": "torch", **array}:
                return self._torch_tensor(self._new(array, place))
            case {"dict": list(pairs)}:
                # No key is ever quoted as ##, so this place can't be that of a value.
                keyed = ((self._decode(key, f"{place}/##"), item) for key, item in pairs)
                return {key: self._decode(item, f"{place}/{quoted(key)}") for key, item in keyed}
            case {"complex": [real, imag]}:
                return complex(real, imag)
            case {"bytes": digits}:
                return bytes.fromhex(digits)
            case {"scalar": fields}:
                return from_inline(*fields)[()]
            case {"small": fields}:
                return in_order(from_inline(*fields), tree.get("order"))
            case {"array": str(), "device": str()}:
                return self._array(tree)
            case {"tensor": str(), "shape": list(), "layout": dict(), "device": str()}:
                return self._tensor(tree, place)
        raise ValueError(f"what it has at {place!r} is no kind of value")

    def _array(self, tree: dict[str, Any]) -> Any:
        return None

    def _torch_tensor(self, array: Any) -> Any:
        return None

    def _tensor(self, tree: dict[str, Any], place: str) -> Any:
        layouts.from_json(tree["layout"])
        as_shape(tree["shape"])
        if "halo" in tree:
            _, _, cval = tree["halo"]
            self._new(cval, place)
        self.places[tree["tensor"]] += 1
        return tree["tensor"]


def check_values(manifest: Manifest, path: str) -> None:
    try:
        ValueWalker(manifest).values()
    except _MALFORMED as error:
        raise CorruptionError(f"The manifest of {path} is damaged: {error}") from error


class Decoder(ValueWalker):
    """A walk that loads the values of one checkpoint. `values` is collective."""

    def __init__(self, manifest: Manifest, path: str, group: Group, stages: Sequence[Stage]) -> None:
        super().__init__(manifest)
        self._path, self._group, self._stages = path, group, stages
        self._has_other_ranks = manifest.ranks != group.size
        self._tensors: dict[str, ShardedTensor] = {}
        # Count the places without `shared`, so that a tensor in a list that has two names counts twice.
        (outline := ValueWalker(replace(manifest, shared=[]))).values()
        self.places = outline.places
        # A finished pipeline returns its state as the last stage left it.
        rows = zip(stages, manifest.stages, strict=True)
        last = stages[-1].layouts if self._has_other_ranks else {}
        wanted = next((stage.layouts for stage, done in rows if done.steps < stage.steps), last)
        self._wanted = {quoted(name): layout for name, layout in wanted.items()}

    def values(self) -> dict[str, Any]:
        try:
            return super().values()
        except UnknownNameError as error:
            with propagate_errors(self._group.context, "Pipeline.run"):
                raise CorruptionError(str(error)) from error

    def _load(self, name: str, layout: Layout, device: str = "cpu") -> ShardedTensor:
        return load(self._path, name, layout, group=self._group, device=device)

    def _array(self, tree: dict[str, Any]) -> Any:
        array = self._load(tree["array"], Layout(line_of(range(self._group.size))), tree["device"]).local
        with propagate_errors(self._group.context, "Pipeline.run"):
            return in_order(array, tree.get("order"))

    def _torch_tensor(self, array: Any) -> Any:
        with propagate_errors(self._group.context, "Pipeline.run"):
            return tensor_of(array)

    def _tensor(self, tree: dict[str, Any], place: str) -> ShardedTensor:
        if tree["tensor"] not in self._tensors:
            self._tensors[tree["tensor"]] = self._new_tensor(tree, place)
        return self._tensors[tree["tensor"]]

    def _new_tensor(self, tree: dict[str, Any], place: str) -> ShardedTensor:
        saved = layouts.from_json(tree["layout"])
        layout = self._layout(tree, saved, self._wanted.get(place), tuple(tree["shape"]))
        own = tree if layout == saved else {}

        def load_part(kind: str, layout: Layout) -> ShardedTensor:
            return self._load(tree[kind], layout)

        if "addends" in own:
            tensor = parts.from_addends(load_part, layout, tree["device"])
        else:
            tensor = self._load(tree["tensor"], layout, tree["device"])
        if "order" in own:
            tensor = parts.reordered(load_part, tensor)
        if "halo" not in tree:
            return tensor
        halo, boundary, cval = tree["halo"]
        padded = tensor.with_halo(halo, boundary=boundary, cval=self._new(cval, place))
        if "ghosts" in own:
            parts.restore_ghosts(load_part, padded)
        return padded

    def _layout(self, tree: dict[str, Any], saved: Layout, wanted: Layout | None, shape: Shape) -> Layout:
        """Pick the layout to load a tensor in.

        Loading straight into the next stage's layout saves a move, but must give the same result as that
        move.
        """
        candidates, is_shared = [wanted, saved], self.places[tree["tensor"]] > 1
        if not self._has_other_ranks and (is_shared or saved.partial):
            candidates = [saved]
        elif is_shared and "declared" in tree:
            # A stage that redistributes one name of a tensor separates it from the other names. After a
            # restart, that must happen at the same stages as without one.
            declared = [
                ([stage.name, name], one) for stage in self._stages for name, one in stage.layouts.items()
            ]
            candidates = [*(one for names, one in declared if names == tree["declared"]), saved]
            if any(one == slabs(range(self._group.size), len(shape)) for _, one in declared):
                candidates.append(Layout(Mesh({"resumed": self._group.size}), *["resumed"] * bool(shape)))
        return first_that_fits(candidates, shape, self._group)
