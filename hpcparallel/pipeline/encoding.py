"""A state as JSON beside named datasets, and back, with every type kept. See docs/file-format.md."""

import json
import urllib.parse
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from .. import dtypes
from ..comm import Group
from ..device import blocks
from ..dtypes import Array
from ..errors import PipelineError, UnsupportedError
from ..layout import Layout
from ..layout import layout as layouts
from ..layout.mesh import line_of
from ..storage import load
from ..storage.checksums import digest_of
from ..storage.loading import first_that_fits
from ..tensor import HaloTensor, ShardedTensor

_DEEPEST = 64
_LARGEST_INLINE = 1024


class Encoded:
    """`trees` has JSON for each value of a state, which refers by name to the `datasets`."""

    def __init__(self, state: Mapping[str, Any], group: Group) -> None:
        self.datasets: dict[str, Any] = {}
        self.trees: dict[str, Any] = {}
        self._group = group
        self._tensor_names: dict[int, str] = {}
        if unnamed := [name for name in state if type(name) is not str]:
            raise PipelineError(f"The names in a state are strings, unlike {unnamed[0]!r}.")
        for name in sorted(state):
            try:
                self.trees[name] = self._encode(state[name], _quoted(name))
            except UnsupportedError as error:
                raise PipelineError(f"A checkpoint can't hold state[{name!r}]: {error}") from None

    def fingerprint(self, name: str) -> str:
        """Equal on ranks that hold the same value."""
        return xxhash.xxh3_64_hexdigest(json.dumps(self._comparable(self.trees[name])).encode())

    def _comparable(self, tree: Any) -> Any:
        match tree:
            case list(items) | {"tuple": items}:
                return [self._comparable(item) for item in items]
            case {"dict": pairs}:
                return sorted(json.dumps(self._comparable(pair)) for pair in pairs)
            case {"small": fields} | {"scalar": fields}:
                return digest_of(_from_inline(*fields))
            case {"array": name}:
                return digest_of(blocks.on_host(self.datasets[name]))
            case {"tensor": name}:
                return [name, tree["shape"], tree["layout"], str(self.datasets[name].dtype)]
        return tree

    def _encode(self, value: Any, path: str) -> Any:
        if path.count("/") > _DEEPEST:
            raise UnsupportedError(f"it is nested more than {_DEEPEST} deep, or contains itself.")
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in (list, tuple):
            items = [self._encode(item, f"{path}/{at}") for at, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind is dict:
            pairs = [(key, item, f"{path}/{_quoted(key)}") for key, item in value.items()]
            return {
                "dict": [[self._encode(key, f"{at}#"), self._encode(item, at)] for key, item, at in pairs]
            }
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind is bytes:
            return {"bytes": value.hex()}
        if isinstance(value, ShardedTensor):
            return self._encode_tensor(value, path)
        # A history may have thousands of these, and each dataset costs several collective calls.
        if isinstance(value, np.generic):
            return {"scalar": _inline(np.asarray(value))}
        if kind is np.ndarray and "/" in path and value.nbytes <= _LARGEST_INLINE:
            return {"small": _inline(value)}
        if kind is np.ndarray or (blocks.is_block(value) and not isinstance(value, np.ndarray)):
            self.datasets[path] = block = blocks.as_block(value)
            dtypes.movable(block.dtype)
            return {"array": path, "device": _device_kind(block)}
        raise UnsupportedError(
            f"a {kind.__name__} would not come back as it was.\n"
            "Use ShardedTensors, arrays, numbers, strings and None, in plain lists, tuples and dicts."
        )

    def _encode_tensor(self, tensor: ShardedTensor, path: str) -> dict[str, Any]:
        if tensor.group is not self._group:
            raise UnsupportedError("the tensor belongs to another group than the pipeline's.")
        # One tensor under two names must come back as one, since a stage may change it in place.
        name = self._tensor_names.setdefault(id(tensor), path)
        self.datasets[name] = tensor
        tree = {"tensor": name, "shape": tensor.shape, "layout": layouts.to_json(tensor.layout)}
        tree["device"] = _device_kind(tensor.local)
        if isinstance(tensor, HaloTensor):
            tree["halo"] = [tensor.halo, tensor.boundary, self._encode(tensor._cval, f"{name}/cval")]
        return tree


def _quoted(key: Any) -> str:
    """A dataset name with no slash, that no other key has. Only our own names contain a #."""
    text = urllib.parse.quote(key if type(key) is str else repr(key), safe=" ", errors="surrogatepass")
    return text if type(key) is str and text.strip(".") else f"#{text}"


def _inline(array: Array) -> list[Any]:
    return [dtypes.to_json(dtypes.movable(array.dtype)), array.shape, array.tobytes().hex()]


def _from_inline(dtype: Any, shape: list[int], digits: str) -> Array:
    return np.frombuffer(bytearray.fromhex(digits), dtypes.from_json(dtype)).reshape(shape)


def _device_kind(block: Any) -> str:
    """Without its number, since a rank may have another place on its node after a restart."""
    return blocks.device_of(block).partition(":")[0]


class Decoder:
    """Loads the values of one checkpoint. Its methods are collective."""

    def __init__(self, path: str, group: Group) -> None:
        self._path, self._group = path, group
        self._tensors: dict[str, ShardedTensor] = {}

    def decode(self, tree: Any, preferred: Layout | None = None) -> Any:
        match tree:
            case list():
                return [self.decode(item) for item in tree]
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"complex": parts}:
                return complex(*parts)
            case {"bytes": digits}:
                return bytes.fromhex(digits)
            case {"scalar": fields}:
                return _from_inline(*fields)[()]
            case {"small": fields}:
                return _from_inline(*fields)
            case {"array": name, "device": device}:
                return self._array(name, device)
            case {"tensor": name}:
                if name not in self._tensors:
                    self._tensors[name] = self._tensor(tree, preferred)
                return self._tensors[name]
        return tree

    def _array(self, name: str, device: str) -> Any:
        everywhere = Layout(line_of(range(self._group.size)))
        return load(self._path, name, everywhere, group=self._group, device=device).local

    def _tensor(self, tree: dict[str, Any], preferred: Layout | None) -> ShardedTensor:
        candidates = [preferred, layouts.from_json(tree["layout"])]
        layout = first_that_fits(candidates, tuple(tree["shape"]), self._group)
        tensor = load(self._path, tree["tensor"], layout, group=self._group, device=tree["device"])
        if "halo" not in tree:
            return tensor
        halo, boundary, cval = tree["halo"]
        return tensor.with_halo(halo, boundary=boundary, cval=self.decode(cval))
