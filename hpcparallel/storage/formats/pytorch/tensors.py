"""Works out where a pickled tensor's values lie in its file."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ....dtypes import Array, DType, as_dtype
from ....errors import UnsupportedError
from ....layout import Shape
from ....layout.limits import MAX_DIMENSIONS
from ....layout.placement import Box
from ...filesystem.strided import StridedExtent
from .pickles import PERSISTENT_ID, Pickled

_MOST_ELEMENTS = 1 << 58  # NumPy counts even an empty array's bytes in 63 bits
_LONGEST_KEY = 256
_MOST_WRAPPERS, _MOST_FIELDS = 4, 8

# NumPy and ml_dtypes have the same names for these.
_DTYPES = """
bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32 complex64
complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
"""
DTYPE_GLOBALS = frozenset(f"torch.{name}" for name in _DTYPES.split())
_STORAGE_DTYPES = {
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ShortStorage": "int16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.storage.UntypedStorage": "uint8",
}
_TYPED = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_UNTYPED = "torch._utils._rebuild_tensor_v3"
_WRAPPERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
)
_WITH_ATTRIBUTES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
REBUILDERS = frozenset([*_TYPED, _UNTYPED, *_WRAPPERS, *_WITH_ATTRIBUTES])
TENSOR_GLOBALS = REBUILDERS.union(
    DTYPE_GLOBALS, _STORAGE_DTYPES, ["torch.Size", "torch.Tensor", "torch.nn.parameter.Parameter"]
)

StorageFinder: TypeAlias = Callable[[str], range]
"""Gives the offsets of a storage's bytes in the file, from its key."""


class SavedTensor(NamedTuple):
    """A tensor in a file. PyTorch stores a conjugated or negated view as the original and a flag."""

    shape: Shape
    dtype: DType
    extent: StridedExtent
    is_conjugated: bool = False
    is_negated: bool = False

    @property
    def plain_offset(self) -> int | None:
        """Where the values start, if they are stored as they are and in row-major order."""
        step = self.dtype.itemsize
        for extent, stride in zip(self.shape[::-1], self.extent.strides[::-1], strict=True):
            if extent > 1 and stride != step:
                return None
            step *= extent
        return None if self.is_conjugated or self.is_negated else self.extent.offset

    def read(self, fd: int, box: Box, out: Array, path: str) -> None:
        self.extent.read(fd, box, out, path)
        if self.is_conjugated:
            np.conjugate(out, out=out)
        if self.is_negated:
            np.negative(out, out=out)


class StorageReference(NamedTuple):
    """A storage as a tensor names it. In the oldest files, it may start `skipped` elements into another."""

    key: str
    dtype: DType
    skipped: int


def storage_of(pickled: Any) -> StorageReference:
    match pickled:
        case Pickled(name, [["storage", Pickled(kind, None), str(key), _, _, *_] as fields]) if (
            name == PERSISTENT_ID and kind in _STORAGE_DTYPES and len(key) <= _LONGEST_KEY
        ):
            view = fields[5] if len(fields) > 5 else None
            (skipped,) = counts_of(view[1:2]) if view else (0,)
            return StorageReference(key, as_dtype(_STORAGE_DTYPES[kind]), skipped)
    raise ValueError("a tensor has no storage")


def dtype_of(pickled: Any) -> DType:
    if not isinstance(pickled, Pickled) or pickled.name not in DTYPE_GLOBALS:
        raise ValueError("a tensor has no dtype")
    try:
        return as_dtype(pickled.name.removeprefix("torch."))
    except UnsupportedError:
        raise UnsupportedError(f"This ml_dtypes has no type for {pickled.name}. Upgrade it.") from None


def counts_of(pickled: Any) -> Shape:
    """Return a `torch.Size`, or a tuple or a list of its kind."""
    if type(pickled) is Pickled and pickled.name == "torch.Size" and pickled.args:
        pickled = pickled.args[0]
    is_short = isinstance(pickled, tuple | list) and len(pickled) <= MAX_DIMENSIONS
    if not is_short or not all(type(count) is int and 0 <= count < _MOST_ELEMENTS for count in pickled):
        raise ValueError("a size, a stride or an offset is out of range")
    return tuple(pickled)


def shape_from(pickled: Any) -> Shape:
    if math.prod(filter(None, shape := counts_of(pickled))) >= _MOST_ELEMENTS:
        raise ValueError(f"the shape {shape} is out of range")
    return shape


def tensor_of(pickled: Any, find_storage: StorageFinder, depth: int = 0) -> SavedTensor:
    """Return the tensor that a call of one of the `REBUILDERS` would make."""
    if depth > _MOST_WRAPPERS:
        raise ValueError("a tensor is wrapped too often")
    match pickled:
        case Pickled(name, [inner, *_]) if name in _WRAPPERS:
            return tensor_of(inner, find_storage, depth + 1)
        case Pickled(name, [Pickled(rebuilder, None), _, tuple(args), _]) if name in _WITH_ATTRIBUTES:
            return tensor_of(Pickled(rebuilder, args[:_MOST_FIELDS]), find_storage, depth + 1)
        case Pickled(name, [storage, offset, size, stride, *rest]) if name in _TYPED or name == _UNTYPED:
            reference = storage_of(storage)
            # After the stride come requires_grad, the hooks, an untyped storage's dtype, and any flags.
            dtype = dtype_of(rest.pop(2)) if name == _UNTYPED else reference.dtype
            stored = find_storage(reference.key)[reference.skipped * reference.dtype.itemsize :]
            shape, flags = shape_from(size), _flags_in(rest[2] if rest[2:] else None)
            extent = _extent(stored, counts_of([offset])[0], shape, counts_of(stride), dtype.itemsize)
            if ("conj" in flags and "complex" not in dtype.name) or ("neg" in flags and dtype.kind == "b"):
                raise ValueError(f"a tensor of {dtype} has the flags {flags}")
            return SavedTensor(shape, dtype, extent, "conj" in flags, "neg" in flags)
    raise ValueError("a tensor is malformed")


def _flags_in(pickled: Pickled | None) -> list[str]:
    pairs = list(pickled.pairs()) if pickled else []
    if len(pairs) > 2 or any(flag not in ("conj", "neg") for flag, _ in pairs):
        raise ValueError("a tensor has a flag other than conj and neg")
    return [flag for flag, is_set in pairs if is_set]


def _extent(stored: range, offset: int, shape: Shape, strides: Shape, itemsize: int) -> StridedExtent:
    if len(strides) != len(shape):
        raise ValueError(f"a tensor of shape {shape} has the strides {strides}")
    if 0 in shape:
        return StridedExtent(stored.start, (0,) * len(shape))
    steps = tuple(stride * itemsize * (extent > 1) for extent, stride in zip(shape, strides, strict=True))
    end = (offset + 1) * itemsize + sum(
        (extent - 1) * step for extent, step in zip(shape, steps, strict=True)
    )
    if end > len(stored):
        raise ValueError(
            f"a tensor of shape {shape} needs {end:,} bytes, but its storage has {len(stored):,}"
        )
    return StridedExtent(stored.start + offset * itemsize, steps)
