"""safetensors files: the length of a JSON header, the header, and then the tensors' bytes.

The safetensors library neither tells where a tensor lies nor writes one in pieces, so it isn't used.
"""

import functools
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import xxhash

from ..dtypes import DType
from ..errors import CorruptionError, UnsupportedError
from ..layout import Shape
from ..layout.limits import MAX_DIMENSIONS
from .json_text import MOST_MARKS, parse_json
from .packed import PackedExtent
from .paths import explaining
from .raw import Extent
from .stored import RawTensor, TensorInfo

SUFFIX = ".safetensors"
LARGEST_HEADER = 100_000_000  # the format's own limit

_LENGTH_BYTES = 8
_MOST_ELEMENTS = 1 << 60  # NumPy counts even an empty array's bytes in 63 bits
_MARKS_A_TENSOR = 16
_METADATA = "__metadata__"

# In the order in which the library stores tensors, which keeps each aligned.
_TYPES: dict[str, Any] = {
    "U64": "<u8",
    "I64": "<i8",
    "F64": "<f8",
    "C64": "<c8",
    "F32": "<f4",
    "U32": "<u4",
    "I32": "<i4",
    "BF16": ml_dtypes.bfloat16,
    "F16": "<f2",
    "U16": "<u2",
    "I16": "<i2",
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I8": "i1",
    "U8": "u1",
    "F6_E3M2": ml_dtypes.float6_e3m2fn,
    "F6_E2M3": ml_dtypes.float6_e2m3fn,
    "F4": ml_dtypes.float4_e2m1fn,
    "BOOL": "?",
}
_DTYPES: dict[str, DType] = {code: np.dtype(kind) for code, kind in _TYPES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_ORDER = {dtype: at for at, dtype in enumerate(_CODES)}
_PACKED_BITS = {_DTYPES["F4"]: 4, _DTYPES["F6_E2M3"]: 6, _DTYPES["F6_E3M2"]: 6}


class Slot(NamedTuple):
    """A tensor, and the offset of its bytes in the file."""

    shape: Shape
    dtype: DType
    offset: int


class Header(NamedTuple):
    slots: Mapping[str, Slot]
    metadata: Mapping[str, str]
    digest: str


def is_packed(dtype: DType) -> bool:
    return dtype in _PACKED_BITS


def bits_in(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * _PACKED_BITS.get(dtype, 8 * dtype.itemsize)


def extent_of(slot: Slot) -> Extent | PackedExtent:
    if is_packed(slot.dtype):
        return PackedExtent(slot.offset, slot.shape, _PACKED_BITS[slot.dtype])
    return Extent(slot.offset, slot.shape, slot.dtype.itemsize)


def open_tensor(path: str, name: str, header: Header) -> RawTensor:
    slot = header.slots[name]
    info = TensorInfo(name, slot.shape, slot.dtype, file_attrs=dict(header.metadata))
    tensor = RawTensor(path, extent_of(slot), info)
    tensor.identity = header.digest
    return tensor


def read_header(path: str) -> Header:
    """Checks that the tensors fill the rest of the file exactly."""
    with explaining("read", path), open(path, "rb") as file:
        size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > LARGEST_HEADER:
            raise CorruptionError(
                f"{path} is not a safetensors file, or is damaged: its header would have {length:,} bytes, "
                f"and the limit is {LARGEST_HEADER:,}.\nIf it is a Git LFS pointer, run git lfs pull."
            )
        if size < _LENGTH_BYTES + length:
            raise _truncated(path, size, f"its header alone needs {_LENGTH_BYTES + length:,}")
        text = file.read(length)
    try:
        header, end = _parsed(text)
    except ValueError as error:
        raise CorruptionError(f"The header of {path} is damaged: {error}.") from error
    except UnsupportedError as error:
        raise UnsupportedError(f"Can't read {path}: {error}") from None
    if size < end:
        raise _truncated(path, size, f"should have {end:,}")
    if size > end:
        raise CorruptionError(f"{path} is damaged: it has {size:,} bytes, but its tensors end at {end:,}.")
    return header


def _truncated(path: str, size: int, but: str) -> CorruptionError:
    return CorruptionError(f"{path} is truncated: it has {size:,} bytes, but {but}.\nCopy or fetch it again.")


@functools.lru_cache(maxsize=1)  # a model is loaded one tensor at a time
def _parsed(text: bytes) -> tuple[Header, int]:
    most_marks = MOST_MARKS + _MARKS_A_TENSOR * text.count(b'"data_offsets"')
    described = parse_json(text.decode(), most_marks, object_pairs_hook=_without_repeats)
    if not isinstance(described, dict):
        raise ValueError("it is not a JSON object")
    metadata = described.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata are not all strings")
    end = start = _LENGTH_BYTES + len(text)
    slots = {name: _read_slot(name, entry, start) for name, entry in described.items()}
    for name, slot in sorted(slots.items(), key=lambda item: (item[1].offset, 0 not in item[1].shape)):
        if slot.offset != end:
            raise ValueError(f"{name!r} starts at byte {slot.offset}, but what precedes it ends at {end}")
        end += bits_in(slot.shape, slot.dtype) // 8
    return Header(slots, metadata, xxhash.xxh3_64_hexdigest(text)), end


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError(f"it names {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return result


def _read_slot(name: str, entry: Any, start: int) -> Slot:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [low, high]}:
            numbers = (*shape, low, high)
        case _:
            raise ValueError(f"{name!r} needs a dtype, a shape and two data_offsets")
    are_counts = len(shape) <= MAX_DIMENSIONS and all(type(n) is int and n >= 0 for n in numbers)
    if not are_counts or math.prod(filter(None, shape)) >= _MOST_ELEMENTS:
        raise ValueError(f"the shape or the data_offsets of {name!r} are out of range")
    if code not in _DTYPES:
        raise UnsupportedError(f"{name!r} has the dtype {code!r}, which is none of {', '.join(_DTYPES)}.")
    if bits_in(tuple(shape), _DTYPES[code]) != 8 * (high - low):
        raise ValueError(f"{name!r} has {high - low} bytes, which don't fit {code} of shape {shape}")
    return Slot(tuple(shape), _DTYPES[code], start + low)


def storable(name: str, dtype: DType) -> DType:
    """`dtype` in the format's byte order."""
    little: DType = dtype.newbyteorder("<") if dtype.byteorder == ">" else dtype
    if little not in _CODES or name == _METADATA:
        raise UnsupportedError(f"A safetensors file can't hold {name!r}, of dtype {dtype}. Write HDF5.")
    return little


def lay_out(
    tensors: Iterable[tuple[str, Shape, DType]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int], int]:
    """The bytes that start a file of these tensors, the offset of each, and the size of the file."""
    described: dict[str, Any] = {}
    end = 0
    for name, shape, dtype in sorted(tensors, key=lambda tensor: (_ORDER[tensor[2]], tensor[0])):
        nbytes, odd_bits = divmod(bits_in(shape, dtype), 8)
        if odd_bits:
            raise UnsupportedError(
                f"A shard of {name!r} would have shape {shape}, which in {dtype} is no whole number of bytes."
                "\nCut it into other shards."
            )
        described[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (end, end + nbytes)}
        end += nbytes
    everything = ({_METADATA: metadata} if metadata else {}) | described
    text = json.dumps(everything, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    text += b" " * (-len(text) % 8)
    if len(text) > LARGEST_HEADER:
        raise UnsupportedError(
            f"A safetensors header may have {LARGEST_HEADER:,} bytes, but this one needs {len(text):,}.\n"
            "Write more files, or HDF5."
        )
    start = _LENGTH_BYTES + len(text)
    offsets = {name: start + entry["data_offsets"][0] for name, entry in described.items()}
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, offsets, start + end
