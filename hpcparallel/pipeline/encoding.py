"""Encodes a state as JSON and named datasets, and keeps every type. See docs/file-format.md."""

import json
import urllib.parse
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from .. import dtypes
from ..comm import Group
from ..device import blocks
from ..device.torch_tensors import is_torch_tensor
from ..dtypes import Array
from ..errors import PipelineError, UnsupportedError
from ..layout import layout as layouts
from ..random import Generator
from ..storage.checksums import digest_of
from ..tensor import HaloTensor, ShardedTensor
from .memory import order_of, sharing_memory
from .parts import parts_of
from .state import Stage

MAX_DEPTH = 64

_MAX_INLINE = 1024


class Encoded:
    """An encoded state. `trees` has the JSON of each value, which refers to the `datasets` by name."""

    def __init__(self, state: Mapping[str, Any], group: Group, stages: Sequence[Stage]) -> None:
        self.datasets: dict[str, Any] = {}
        self.trees: dict[str, Any] = {}
        self._group, self._stages = group, stages
        self._tensor_trees: dict[int, dict[str, Any]] = {}
        self._places: dict[int, list[str]] = defaultdict(list)
        self._blocks: dict[str, Any] = {}
        self._torch_views: dict[object, str] = {}
        if unnamed := [name for name in state if type(name) is not str]:
            raise PipelineError(f"The names in a state are strings, unlike {unnamed[0]!r}.")
        for name in sorted(state):
            try:
                self.trees[name] = self._encode(state[name], quoted(name))
            except UnsupportedError as error:
                raise PipelineError(f"A checkpoint can't hold state[{name!r}]: {error}") from None

    @property
    def shared(self) -> list[list[str]]:
        """The places of each list, dict or array that occurs in several. A stage may change it in place."""
        return [places for places in self._places.values() if len(places) > 1]

    def overlap(self) -> tuple[str, str] | None:
        """Return the places of two distinct values that share memory on this rank, or None."""
        return sharing_memory(self._blocks)

    def add_parts(self) -> None:
        """Add the parts of tensors that differ between ranks.

        Collective, once all ranks have the same trees.
        """
        trees = {tree["tensor"]: tree for tree in self._tensor_trees.values()}
        for name, parts in parts_of({name: self.datasets[name] for name in trees}, self._group).items():
            for kind, part in parts.items():
                trees[name][kind] = f"{name}#{kind}"
                self.datasets[f"{name}#{kind}"] = part

    def fingerprint(self, name: str) -> str:
        """Return a hash of a value, which is equal on all ranks that hold the same value."""
        return xxhash.xxh3_64_hexdigest(json.dumps(self._comparable(self.trees[name])).encode())

    def _comparable(self, tree: Any) -> Any:
        match tree:
            case list(items) | {"tuple": items}:
                return [self._comparable(item) for item in items]
            case {"dict": pairs}:
                return sorted(json.dumps(self._comparable(pair)) for pair in pairs)
            case {"small": fields} | {"scalar": fields}:
                return digest_of(from_inline(*fields))
            case {"array": name}:
                return digest_of(blocks.on_host(self.datasets[name]))
            case {"tensor": name}:
                return [name, tree["shape"], tree["layout"], str(self.datasets[name].dtype)]
        return tree

    def _encode(self, value: Any, path: str) -> Any:
        if path.count("/") > MAX_DEPTH:
            raise UnsupportedError(f"it is nested more than {MAX_DEPTH} deep, or contains itself.")
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in (list, dict, OrderedDict, Counter, Generator) or blocks.is_block(value):
            self._places[id(value)].append(path)
            if kind is np.ndarray:
                self._blocks[self._places[id(value)][0]] = value
        if kind in (list, tuple):
            items = [self._encode(item, f"{path}/{at}") for at, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind is dict:
            return self._encode_dict(value, path)
        if kind is OrderedDict:  # A module's state_dict is one, with the layers' versions in an attribute.
            return {
                **self._encode_dict(value, path),
                "ordered": self._encode(vars(value), f"{path}/#attributes"),
            }
        if kind is Counter:  # MultiStepLR keeps its milestones in one.
            return {**self._encode_dict(value, path), "counter": True}
        if is_torch_tensor(value):
            return self._encode_torch(value, path)
        if kind is Generator:
            return self._encode_generator(value)
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind is bytes:
            return {"bytes": value.hex()}
        if isinstance(value, ShardedTensor):
            return self._encode_tensor(value, path)
        # These go in the JSON, because a history may have thousands, and each dataset costs several
        # collective calls.
        if isinstance(value, np.generic):
            return {"scalar": _inline(np.asarray(value))}
        if kind is np.ndarray or (blocks.is_block(value) and not isinstance(value, np.ndarray)):
            return self._encode_array(value, path)
        if isinstance(value, np.random.Generator):
            raise UnsupportedError(
                "a Generator of NumPy's would not come back as it was.\n"
                "Keep its bit_generator.state, or use hp.random.default_rng."
            )
        raise UnsupportedError(
            f"a {kind.__name__} would not come back as it was.\n"
            "Use ShardedTensors, arrays, numbers, strings and None, in plain lists, tuples and dicts."
        )

    def _encode_dict(self, value: dict[Any, Any], path: str) -> dict[str, Any]:
        pairs = [(key, item, f"{path}/{quoted(key)}") for key, item in value.items()]
        return {"dict": [[self._encode(key, f"{at}#"), self._encode(item, at)] for key, item, at in pairs]}

    def _encode_array(self, value: Any, path: str) -> dict[str, Any]:
        if type(value) is np.ndarray and "/" in path and value.nbytes <= _MAX_INLINE:
            return {"small": _inline(value), **_order(value)}
        self.datasets[path] = block = blocks.as_block(value)
        dtypes.movable(block.dtype)
        return {"array": path, "device": _device_kind(block), **_order(block)}

    def _encode_torch(self, tensor: Any, path: str) -> dict[str, Any]:
        if tensor.requires_grad or type(tensor).__name__ != "Tensor":
            raise UnsupportedError(
                "a Parameter, or a torch tensor that needs a gradient, would not come back as it was.\n"
                "Keep the model's state_dict(), or the tensor's detach()."
            )
        # A state_dict has tied weights twice. Loading it ties them again, so that needs no warning.
        block, view = blocks.as_block(tensor), (tensor.data_ptr(), tensor.shape, tensor.stride())
        self._blocks[self._torch_views.setdefault(view, path)] = block
        return {**self._encode_array(block, path), "library": "torch"}

    def _encode_generator(self, generator: Generator) -> dict[str, Any]:
        if generator._group not in (None, self._group):
            raise UnsupportedError(
                "the generator belongs to another group than the pipeline's.\nKeep its bit_generator.state."
            )
        pairs = [list(pair) for pair in generator.bit_generator.state.items()]
        return {"dict": pairs, "generator": "world" if generator._group is None else "pipeline"}

    def _encode_tensor(self, tensor: ShardedTensor, path: str) -> dict[str, Any]:
        if tensor.group is not self._group:
            raise UnsupportedError("the tensor belongs to another group than the pipeline's.")
        # One tensor under two names must come back as one, since a stage may change it in place.
        if tree := self._tensor_trees.get(id(tensor)):
            naming = (
                [s.name, name]
                for s in self._stages
                for name, one in s.layouts.items()
                if one == tensor.layout
            )
            tree["declared"] = next(naming, None)
            return tree
        self.datasets[path], self._blocks[path] = tensor, tensor.local
        tree = self._tensor_trees[id(tensor)] = {"tensor": path, "shape": tensor.shape}
        tree.update(layout=layouts.to_json(tensor.layout), device=_device_kind(tensor.local))
        if isinstance(tensor, HaloTensor):
            tree["halo"] = [tensor.halo, tensor.boundary, self._encode(tensor._cval, f"{path}/cval")]
        return tree


def quoted(key: Any) -> str:
    """Return a dataset name for a key, which has no slash and is unique to that key.

    Only the names that we make up contain a #.
    """
    text = urllib.parse.quote(key if type(key) is str else repr(key), safe=" ", errors="surrogatepass")
    return text if type(key) is str and text.strip(".") else f"#{text}"


def _order(block: Any) -> dict[str, Any]:
    return {"order": order} if (order := order_of(block)) else {}


def _inline(array: Array) -> list[Any]:
    return [dtypes.to_json(dtypes.movable(array.dtype)), array.shape, array.tobytes().hex()]


def from_inline(dtype: Any, shape: list[int], digits: str) -> Array:
    return np.frombuffer(bytearray.fromhex(digits), dtypes.from_json(dtype)).reshape(shape)


def _device_kind(block: Any) -> str:
    """Return a block's device without its number, which may be another one after a restart."""
    return blocks.device_of(block).partition(":")[0]
