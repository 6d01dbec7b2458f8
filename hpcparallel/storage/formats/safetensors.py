"""safetensors files: the length of a JSON header, the header, and then the tensors' bytes.

The safetensors library neither tells where a tensor lies nor writes one in pieces, so it isn't used.
"""

import array
import bisect
import functools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...comm import CommContext
from ...dtypes import DType, as_dtype
from ...errors import CorruptionError, UnsupportedError
from ...layout import Shape
from ...layout.limits import MAX_DIMENSIONS
from ...tensor.lost_writes import warn_user
from ..filesystem.extents import Extent, PackedExtent, bits_in, extent_at, write_at
from ..filesystem.json_io import MAX_DELIMITERS, parse_json
from ..filesystem.paths import translate_os_errors
from ..messages import unknown_name
from .base import FileFormat, FileIndex, ListedTensor
from .reader import RawReader, TensorInfo, TensorReader
from .writer import Batch, CompressedChunk, FileContents, TensorWriter

LARGEST_HEADER = 100_000_000  # the format's own limit

_LENGTH_BYTES = 8
_MOST_ELEMENTS = 1 << 60  # NumPy counts even an empty array's bytes in 63 bits
_DELIMITERS_PER_TENSOR = 16
_METADATA = "__metadata__"

# torch.distributed.checkpoint names each rank's files in this way, and adds these metadata.
RANK_FILE = re.compile(r"shard-([0-9]+)-model-([0-9]+)-of-([0-9]+)\.safetensors")
_SHARDING_INFO, _SHARDING_VERSION = "DCP_SHARDING_INFO", "DCP_VERSION"


# In the order in which the library stores tensors, which keeps each one aligned.
_DTYPE_NAMES = {
    "U64": "<u8",
    "I64": "<i8",
    "F64": "<f8",
    "C64": "<c8",
    "F32": "<f4",
    "U32": "<u4",
    "I32": "<i4",
    "BF16": "bfloat16",
    "F16": "<f2",
    "U16": "<u2",
    "I16": "<i2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I8": "i1",
    "U8": "u1",
    "F6_E3M2": "float6_e3m2fn",
    "F6_E2M3": "float6_e2m3fn",
    "F4": "float4_e2m1fn",
    "BOOL": "?",
}
_ORDER = {code: at for at, code in enumerate(_DTYPE_NAMES)}


# Dtypes are made on first use, because importing ml_dtypes is slow.
@functools.cache
def _dtype_of(code: str) -> DType:
    return as_dtype(_DTYPE_NAMES[code])


@functools.lru_cache(maxsize=64)
def _code_of(dtype: DType) -> str | None:
    return next((code for code in _DTYPE_NAMES if _dtype_of(code) == dtype), None)


class _Slot(NamedTuple):
    """A tensor, and the offset of its bytes in the file."""

    shape: Shape
    dtype: DType
    offset: int


class SafetensorsHeader(NamedTuple):
    slots: Mapping[str, _Slot]
    metadata: Mapping[str, str]
    digest: str
    chunk_offsets: Mapping[str, list[Any]]
    """Where each tensor starts within a whole one, if torch.distributed.checkpoint wrote the file."""


class SafetensorsWriter(TensorWriter):
    """Writes the header last, so that not even the hidden file looks whole before it is."""

    def __init__(self, context: CommContext, path: str, contents: FileContents, header_rank: int = 0) -> None:
        super().__init__(context, path, contents, header_rank)
        tensors = sorted(contents.tensors, key=lambda tensor: tensor.name)
        # These are columns, because every rank has a writer for each of a checkpoint's many files.
        self._names, self._shapes = [t.name for t in tensors], [t.shape for t in tensors]
        self._dtypes = [_storable(t.name, t.dtype) for t in tensors]
        metadata = _metadata_of(contents)
        _, offsets, self._size = lay_out(self._tensors(), metadata)
        self._offsets = array.array("q", map(offsets.__getitem__, self._names))
        self._metadata = metadata if context.rank == header_rank else {}
        self._leftovers: dict[str, bytes] = {}

    def _tensors(self) -> Iterator[tuple[str, Shape, DType]]:
        return zip(self._names, self._shapes, self._dtypes, strict=True)

    def _extent(self, name: str) -> Extent:
        at = bisect.bisect_left(self._names, name)
        return Extent(self._offsets[at], self._shapes[at], self._dtypes[at].itemsize)

    def _lay_out(self, fd: int) -> None:
        os.ftruncate(fd, self._size)

    def store(self, name: str, batch: Batch | None) -> list[CompressedChunk]:
        """A tensor of packed values must come from one rank, in order."""
        if batch is None:
            return []
        (box, data), at = batch, bisect.bisect_left(self._names, name)
        extent = extent_at(self._offsets[at], self._shapes[at], self._dtypes[at])
        if isinstance(extent, PackedExtent):
            offset, run, left = extent.pack(box, data, self._leftovers.pop(name, b""))
            if left:
                self._leftovers[name] = left
            self.file.write_bytes(offset, run, range(extent.offset, extent.end))
        else:
            self.file.write_box(extent, box, data.astype(self._dtypes[at], copy=False))
        return []

    def write_header(self, fd: int) -> None:
        write_at(fd, 0, memoryview(lay_out(self._tensors(), self._metadata)[0]))


class SafetensorsFormat(FileFormat):
    name = "safetensors"
    suffixes = (".safetensors",)
    writer = SafetensorsWriter
    can_save = False  # `save` can't bring the packed values of a tensor to one rank, in order.

    def list_tensors(self, path: str) -> list[str]:
        return sorted(read_header(path).slots)

    def open(self, path: str, name: str, verify: bool, context: CommContext | None) -> TensorReader:
        header = read_header(path)
        if name not in header.slots:
            raise unknown_name(path, f"has no tensor {name!r}", sorted(header.slots))
        if _has_chunks(path, header):
            warn_user(_only_chunks(path))
        shape, dtype, offset = header.slots[name]
        info = TensorInfo(name, shape, dtype, file_attrs=dict(header.metadata))
        reader = RawReader(path, extent_at(offset, shape, dtype), info)
        reader.identity = header.digest
        return reader

    def read_index(self, path: str) -> FileIndex:
        header = read_header(path)
        tensors = (ListedTensor(name, s.shape, s.dtype, {}, s.offset) for name, s in header.slots.items())
        caution = _only_chunks(path) if _has_chunks(path, header) else ""
        return FileIndex(tensors, header.metadata, header.digest, None, caution, bool(caution))


def _has_chunks(path: str, header: SafetensorsHeader) -> bool:
    """The first rank's chunks start at 0, as whole tensors do, so only its file's name tells."""
    is_of_a_rank = header.chunk_offsets and RANK_FILE.fullmatch(os.path.basename(path))
    return bool(is_of_a_rank) or any(map(any, header.chunk_offsets.values()))


def _only_chunks(path: str) -> str:
    return (
        f"{path} has only one rank's chunks of a checkpoint's tensors.\n"
        "For the whole tensors, name the folder of all ranks' files, under the names that PyTorch gave them."
    )


def read_header(path: str) -> SafetensorsHeader:
    """Read the header, and check that its tensors fill the rest of the file exactly."""
    with translate_os_errors("read", path), open(path, "rb") as file:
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


@functools.lru_cache(maxsize=1)  # A model is loaded one tensor at a time, from the same header.
def _parsed(text: bytes) -> tuple[SafetensorsHeader, int]:
    max_delimiters = MAX_DELIMITERS + _DELIMITERS_PER_TENSOR * text.count(b'"data_offsets"')
    described = parse_json(text.decode(), max_delimiters, object_pairs_hook=_without_repeats)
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
    # These describe this file alone, so they must not be copied to another.
    metadata.pop(_SHARDING_VERSION, None)
    offsets = _chunk_offsets(metadata.pop(_SHARDING_INFO, "{}"))
    return SafetensorsHeader(slots, metadata, xxhash.xxh3_64_hexdigest(text), offsets), end


def _chunk_offsets(text: str) -> dict[str, list[Any]]:
    try:
        return {name: list(entry["saved_offsets"]) for name, entry in parse_json(text).items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"its {_SHARDING_INFO} doesn't give each tensor's saved_offsets") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError(f"it names {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return result


def _read_slot(name: str, entry: Any, start: int) -> _Slot:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [low, high]}:
            numbers = (*shape, low, high)
        case _:
            raise ValueError(f"{name!r} needs a dtype, a shape and two data_offsets")
    are_counts = len(shape) <= MAX_DIMENSIONS and all(type(n) is int and n >= 0 for n in numbers)
    if not are_counts or math.prod(filter(None, shape)) >= _MOST_ELEMENTS:
        raise ValueError(f"the shape or the data_offsets of {name!r} are out of range")
    if code not in _DTYPE_NAMES:
        known = ", ".join(_DTYPE_NAMES)
        raise UnsupportedError(f"{name!r} has the dtype {code!r}, which is none of {known}.")
    if bits_in(tuple(shape), _dtype_of(code)) != 8 * (high - low):
        raise ValueError(f"{name!r} has {high - low} bytes, which don't fit {code} of shape {shape}")
    return _Slot(tuple(shape), _dtype_of(code), start + low)


def _storable(name: str, dtype: DType) -> DType:
    """Return `dtype` in the format's byte order. Raise if the format can't hold the tensor."""
    little: DType = dtype.newbyteorder("<") if dtype.byteorder == ">" else dtype
    if _code_of(little) is None or name == _METADATA:
        raise UnsupportedError(f"A safetensors file can't hold {name!r}, of dtype {dtype}. Write HDF5.")
    return little


def lay_out(
    tensors: Iterable[tuple[str, Shape, DType]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int], int]:
    """Return the header of a file of these tensors, the offset of each, and the size of the file."""
    described: dict[str, Any] = {}
    end = 0
    for name, shape, dtype in sorted(
        tensors, key=lambda tensor: (_ORDER[str(_code_of(tensor[2]))], tensor[0])
    ):
        nbytes, odd_bits = divmod(bits_in(shape, dtype), 8)
        if odd_bits:
            raise UnsupportedError(
                f"A shard of {name!r} would have shape {shape}, which in {dtype} is no whole number of bytes."
                "\nCut it into other shards."
            )
        described[name] = {"dtype": _code_of(dtype), "shape": shape, "data_offsets": (end, end + nbytes)}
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


def _metadata_of(contents: FileContents) -> dict[str, str]:
    """Return the attributes as text. The format has none for a tensor, so those get its name as a prefix."""
    of_tensors = {f"{t.name}:{key}": value for t in contents.tensors for key, value in t.attrs.items()}
    return {key: _as_text(value) for key, value in {**contents.attrs, **of_tensors}.items()}


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str) else json.dumps(np.asarray(value).tolist(), default=_last_resort)


def _last_resort(value: object) -> str:
    return _as_text(value) if isinstance(value, bytes) else str(value)
