"""Flattens a pickled state dict into named tensors and attributes, as torch.distributed.checkpoint does."""

import base64
import json
import math
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from ....dtypes import DType
from ....errors import UnsupportedError
from .pickles import Pickled, StepAllowance
from .tensors import (
    DTYPE_GLOBALS,
    REBUILDERS,
    TENSOR_GLOBALS,
    SavedTensor,
    StorageFinder,
    counts_of,
    tensor_of,
)

_MAX_DEPTH = 64
_BYTES_PER_STEP = 32
_STEPS_PER_TENSOR = 16

# Python 3.13 has its paths in pathlib._local, and NumPy 2 has renamed its core.
PATH_GLOBALS = frozenset(
    f"{module}.{kind}Path"
    for module in ("pathlib", "pathlib._local")
    for kind in ("Posix", "PurePosix", "Windows", "PureWindows")
)
_NUMPY_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
_NUMPY_ARRAYS = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
_NUMPY_BUFFERS = ("numpy.core.numeric._frombuffer", "numpy._core.numeric._frombuffer")
_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "collections.Counter")
_COLLECTIONS = ("builtins.set", "builtins.frozenset", "torch.Size")
_BYTES = ("builtins.bytes", "builtins.bytearray", "_codecs.encode", "_io.BytesIO")
STATE_DICT_GLOBALS = TENSOR_GLOBALS.union(
    PATH_GLOBALS,
    _NUMPY_SCALARS,
    _NUMPY_ARRAYS,
    _NUMPY_BUFFERS,
    _MAPPINGS,
    _COLLECTIONS,
    _BYTES,
    ["builtins.complex", "numpy.dtype", "numpy.ndarray", "torch.device", "torch.torch_version.TorchVersion"],
)


class StateDict:
    """The `tensors` of a pickle, and its other values as `attrs`. Keys are joined with dots."""

    def __init__(self, what: str, find_storage: StorageFinder, allowance: StepAllowance) -> None:
        self.tensors: dict[str, SavedTensor] = {}
        self.attrs: dict[str, Any] = {}
        self._what, self._find_storage, self._allowance = what, find_storage, allowance

    def add(self, name: str | None, pickled: Any) -> None:
        """Add all that `pickled` holds. Without a name, a lone item is "tensor" or "value"."""
        value = self._plain(pickled, 0)
        if name is None and isinstance(value, dict):
            for key, inner in value.items():
                self._store(key, inner)
        else:
            lone = "tensor" if isinstance(value, SavedTensor) else "value"
            self._store(lone if name is None else name, value)

    def _store(self, name: str, value: Any) -> None:
        self._allowance.spend(len(name) // _BYTES_PER_STEP)
        if isinstance(value, dict) and value:
            for key, inner in value.items():
                self._store(f"{name}.{key}", inner)
        elif name in self.tensors or name in self.attrs:
            raise collision(self._what, name)
        elif isinstance(value, SavedTensor):
            self.tensors[name] = value
        else:
            self.attrs[name] = value if _is_attribute(value) else json.dumps(value)

    def _plain(self, pickled: Any, depth: int) -> Any:
        """Return a tree of tensors and JSON values. A sequence with a tensor or a dict becomes a dict."""
        if depth > _MAX_DEPTH:
            raise ValueError(f"it contains itself, or is nested over {_MAX_DEPTH} deep")
        self._allowance.spend(1)
        match pickled:
            case list() | tuple():
                values = [self._plain(item, depth + 1) for item in pickled]
                if any(isinstance(value, dict | SavedTensor) for value in values):
                    return {str(at): value for at, value in enumerate(values)}
                return values
            case Pickled():
                return self._object(pickled, depth + 1)
            case bytes():
                return self._plain(base64.b64encode(pickled).decode(), depth)
            case str():
                self._allowance.spend(len(pickled) // _BYTES_PER_STEP)
            case int():
                self._allowance.spend(pickled.bit_length() // _BYTES_PER_STEP)
        return pickled

    def _object(self, pickled: Pickled, depth: int) -> Any:
        match pickled.name, pickled.args:
            case name, None if name in DTYPE_GLOBALS:
                return name
            case name, [*_] if name in REBUILDERS:
                self._allowance.spend(_STEPS_PER_TENSOR)
                return tensor_of(pickled, self._find_storage)
            case name, [] if name in _MAPPINGS:
                return self._mapping(pickled.pairs(), depth)
            case name, [list(pairs)] if name in _MAPPINGS:  # as Python 2 pickled an OrderedDict
                return self._mapping(pairs, depth)
            case name, [inner] if name in _MAPPINGS or name in _COLLECTIONS:
                return self._plain(inner, depth)
            case "torch.torch_version.TorchVersion", [str(version)]:
                return self._plain(version, depth)
            case "builtins.set", []:
                return self._plain(pickled.items, depth)
            case "builtins.complex", [_, _]:
                return self._plain(pickled.args, depth)
            case "torch.device", [str(kind), *index]:
                return self._plain(":".join([kind, *map(str, counts_of(index))]), depth)
            case name, [*parts] if name in PATH_GLOBALS:
                return str(PurePosixPath(*self._plain(parts, depth)))
            case name, [*_] if name in _BYTES:
                return self._plain(_bytes_of(pickled), depth)
            case name, [dtype, data] if name in _NUMPY_SCALARS:
                return self._numbers((), dtype, False, data)
            case name, [*_] if name in _NUMPY_ARRAYS:
                return self._numbers(*pickled.state[1:])
            case name, [data, dtype, shape, "C" | "F" as order] if name in _NUMPY_BUFFERS:
                return self._numbers(shape, dtype, order == "F", data)
        raise UnsupportedError(
            f"{self._what} has a {pickled.name} where a tensor or a plain value should be.\n"
            "Save only a state_dict of tensors and plain values."
        )

    def _mapping(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for pickled_key, value in pairs:
            if isinstance(key := self._plain(pickled_key, depth), dict | SavedTensor):
                raise UnsupportedError(
                    f"{self._what} has a tensor as a key.\nSave optimizer.state_dict(), not optimizer.state."
                )
            if (name := str(key)) in result:
                raise collision(self._what, name)
            result[name] = self._plain(value, depth)
        return result

    def _numbers(self, pickled_shape: Any, pickled_dtype: Any, is_fortran: Any, data: Any) -> Any:
        """Return a NumPy scalar or array as Python's values, such as a metric or a generator's state."""
        shape, dtype = counts_of(pickled_shape), self._numpy_dtype(pickled_dtype)
        self._allowance.spend(math.prod(max(extent, 1) for extent in shape) * max(len(shape), 1))
        return np.frombuffer(_bytes_of(data), dtype).reshape(shape, order="F" if is_fortran else "C").tolist()

    def _numpy_dtype(self, pickled: Any) -> DType:
        match pickled:
            case Pickled("numpy.dtype", [str(code), *_], state=[_, "<" | ">" | "|" as order, *_]):
                if re.fullmatch("[biuf][1248]", code):
                    return np.dtype(f"{order}{code}")
                raise UnsupportedError(
                    f"{self._what} has NumPy values of dtype {code[:20]!r}.\nSave them as tensors or lists."
                )
        raise ValueError("a NumPy value has no dtype")


def collision(what: str, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"Two values in {what} both get the name {name!r}, since keys become text and are joined with dots.\n"
        "Rename one, and save again."
    )


def _is_attribute(value: Any) -> bool:
    """Return whether every format can store the value as it is."""
    return isinstance(value, str | float) or (isinstance(value, int) and value.bit_length() < 64)


def _bytes_of(pickled: Any) -> bytes:
    match pickled:
        case bytes():
            return pickled
        case Pickled("_codecs.encode", [str(text), "latin1"]):  # Protocol 2 has no opcode for bytes.
            return text.encode("latin1")
        case Pickled("builtins.bytearray", [inner]) | Pickled("_io.BytesIO", state=[inner, *_]):
            return _bytes_of(inner)
        case Pickled("builtins.bytes" | "builtins.bytearray", []):
            return b""
    raise ValueError("a value of bytes is malformed")
