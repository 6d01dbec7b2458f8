"""Values as bytes, without pickle.

An envelope is a prefix, a JSON header and, for a small value, the tensors' bytes. The header gives the
value's structure and each tensor's dtype, shape, offset and kind of device. A checksum covers both.
"""

import functools
import gc
import json
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest

from ... import dtypes
from ...device import blocks
from ...device.blocks import Block
from ...dtypes import DType
from ...errors import MessageError, UnsupportedError
from ...layout import Shape
from ...layout.limits import MAX_DIMENSIONS

VERSION = 1
MAX_NESTING = 32
MAX_HEADER = 16 << 20
MAX_INLINE = 32 << 10

_MAGIC = b"hpcpara"
_ALIGNMENT = 16
_PADDING = [bytes(-rest % _ALIGNMENT) for rest in range(_ALIGNMENT)]
_SEAL = struct.Struct("<7sBQ")  # magic, version, checksum of the rest of the prefix and the header
_LABEL = struct.Struct("<qqiI8x")  # tag, ticket, MPI tag of the tensors (0 if they are inline), header length
_PREFIX = struct.Struct(_SEAL.format + _LABEL.format[1:])

Tree: TypeAlias = Any
"""A value's structure in nested tuples and strings, with its tensors left out."""


class TensorSpec(NamedTuple):
    kind: str  # one of _TENSORS
    dtype: DType
    shape: Shape
    offset: int
    device: str


class Header(NamedTuple):
    tree: Tree
    tensors: tuple[TensorSpec, ...]
    nbytes: int
    has_device_data: bool


@dataclass(slots=True)
class Packet:
    """A value that is ready to be sent."""

    header: bytes
    tensors: list[Block]
    nbytes: int


@dataclass(slots=True)
class Envelope:
    tag: int
    ticket: int
    payload_tag: int
    header: Header
    tensors: list[Block] | None  # None unless they came inside the envelope


def pack(value: Any) -> Packet:
    """Prepare a value to be sent, or raise if it can't be."""
    if type(value) is np.ndarray and (
        known := _known_headers.get(("array", value.dtype, value.shape, "cpu"))
    ):
        return Packet(known[0], [value], known[1])
    tensors: list[Block] = []
    header, nbytes = _header_bytes(_flatten(value, tensors, 0))
    return Packet(header, tensors, nbytes)


def seal(packet: Packet, tag: int = 0, ticket: int = 0, payload_tag: int = 0) -> bytes:
    """Return the envelope of a packet. Without a `payload_tag`, it holds the tensors too."""
    sealed = _LABEL.pack(tag, ticket, payload_tag, len(packet.header)) + packet.header
    pieces = [_SEAL.pack(_MAGIC, VERSION, xxh3_64_intdigest(sealed)), sealed]
    if not payload_tag:
        for tensor in packet.tensors:
            data = (tensor if type(tensor) is np.ndarray else blocks.on_host(tensor)).tobytes()
            pieces += data, _PADDING[len(data) % _ALIGNMENT]
    return b"".join(pieces)


def unseal(data: bytearray) -> Envelope:
    """Check and parse an envelope. The tensors that came inside it are views of `data`."""
    if len(data) < _PREFIX.size:
        raise _damaged(f"it has only {len(data)} bytes")
    magic, version, checksum, tag, ticket, payload_tag, length = _PREFIX.unpack_from(data)
    if magic != _MAGIC:
        raise _damaged("it doesn't start as ours do")
    if version != VERSION:
        raise MessageError(
            f"A message has format {version}, not {VERSION}. Run one hpcparallel version on all ranks."
        )
    end = _PREFIX.size + length
    if length > MAX_HEADER or xxh3_64_intdigest(data[_SEAL.size : end]) != checksum:
        raise _damaged("its header fails the checksum")
    header = (_parse_cached if length < 1024 else _parse)(bytes(data[_PREFIX.size : end]))
    if len(data) != end + (0 if payload_tag else header.nbytes):
        raise _damaged(f"its {len(data)} bytes are not what its header describes")
    if payload_tag:
        return Envelope(tag, ticket, payload_tag, header, None)
    tensors = []
    for _, dtype, shape, offset, _ in header.tensors:  # faster than a comprehension, for the usual one tensor
        tensors.append(np.ndarray(shape, dtype, data, end + offset))
    return Envelope(tag, ticket, 0, header, tensors)


def assemble(tree: Tree, tensors: Iterator[Any], convert: bool = True) -> Any:
    """Rebuild a value from its tree and tensors. Without `convert`, each of `tensors` is used as it is."""
    if tree is None or type(tree) is str:
        return tree
    kind = tree[0]
    if kind == "array":
        return next(tensors)
    if kind in _SCALARS:
        return _SCALARS[kind](tree[1])
    if kind in ("scalar", "bytes"):
        tensor = next(tensors)
        return tensor if not convert else tensor[()] if kind == "scalar" else tensor.tobytes()
    items = [assemble(item, tensors, convert) for item in tree[1:]]
    return dict(zip(items[::2], items[1::2], strict=True)) if kind == "dict" else _SEQUENCES[kind](items)


_SCALARS: dict[str, Callable[[str], Any]] = {
    "bool": lambda text: text == "True",
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": complex,
}
_SEQUENCES = {"tuple": tuple, "list": list}
_TENSORS = ("array", "scalar", "bytes")


def _flatten(value: Any, tensors: list[Block], depth: int) -> Tree:
    """Return the tree of a value, and append its tensors to `tensors`.

    Scalars become text, because 1, 1.0 and True would be one key in the cache of headers.
    """
    kind = type(value)
    if kind is np.ndarray:
        tensors.append(value)
        return "array", value.dtype, value.shape, "cpu"
    if value is None or kind is str:
        return value
    if isinstance(value, tuple | list | dict):
        if depth == MAX_NESTING:
            raise MessageError(
                f"A value may be nested {MAX_NESTING} deep. This one is deeper, or contains itself."
            )
        name = "tuple" if isinstance(value, tuple) else "list" if isinstance(value, list) else "dict"
        items = [part for item in value.items() for part in item] if isinstance(value, dict) else value
        return (name, *[_flatten(item, tensors, depth + 1) for item in items])
    return _flatten_other(value, tensors)


def _flatten_other(value: Any, tensors: list[Block]) -> Tree:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        name, block = "bytes", np.frombuffer(value, np.uint8)
    elif isinstance(value, np.generic):
        name, block = "scalar", np.asarray(value)
    elif isinstance(value, bool):
        return "bool", str(value)
    elif isinstance(value, int):
        return "int", hex(value)
    elif isinstance(value, float | complex):
        return (
            ("float", repr(float(value))) if isinstance(value, float) else ("complex", repr(complex(value)))
        )
    elif blocks.is_block(value):
        name, block = "array", as_plain_block(value)
    else:
        raise UnsupportedError(
            f"A {type(value).__name__} can't be sent, because hpcparallel never pickles.\n"
            "Send arrays, scalars, strings or None, or tuples, lists or dicts of them."
        )
    tensors.append(block)
    return name, block.dtype, block.shape, blocks.device_of(block).partition(":")[0]


def as_plain_block(value: Any) -> Block:
    """Return `value` as a block, or raise if its bytes alone wouldn't describe it, as for a masked array."""
    if type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray):
            raise UnsupportedError(
                "A masked array would lose its mask. Pass its .data and its .mask, or .filled()."
            )
        value = blocks.as_block(value)
    dtypes.movable(value.dtype)
    return value


def _header_bytes(tree: Tree) -> tuple[bytes, int]:
    if found := _known_headers.get(tree):
        return found
    tensors: list[Any] = []
    nbytes = 0

    def without_tensors(node: Tree) -> Tree:
        nonlocal nbytes
        if not isinstance(node, tuple) or node[0] in _SCALARS:
            return node
        if node[0] not in _TENSORS:
            return [node[0], *map(without_tensors, node[1:])]
        kind, dtype, shape, device = node
        tensors.append([kind, dtypes.to_json(dtypes.movable(dtype)), shape, nbytes, device])
        nbytes += _padded(math.prod(shape) * dtype.itemsize)
        return [kind]

    text = json.dumps([without_tensors(tree), tensors], separators=(",", ":")).encode()
    if _padded(len(text)) > MAX_HEADER:
        raise MessageError(
            f"A value's structure, scalars and strings may take {MAX_HEADER >> 20} MiB, and these take "
            f"{len(text) >> 20} MiB.\nPut long lists of numbers in arrays, and long text in bytes."
        )
    found = text.ljust(_padded(len(text))), nbytes
    if len(text) < 1024:
        if len(_known_headers) >= 256:
            _known_headers.clear()
        _known_headers[tree] = found
    return found


_known_headers: dict[Tree, tuple[bytes, int]] = {}


def _parse(text: bytes) -> Header:
    # A long header is millions of lists, which the collector would visit again and again.
    if pauses := len(text) > 1 << 20 and gc.isenabled():
        gc.disable()
    try:
        tree, listed = json.loads(text)
        tensors, nbytes = [], 0
        for kind, dtype, shape, offset, device in listed:
            tensors.append(tensor := TensorSpec(kind, dtypes.from_json(dtype), tuple(shape), nbytes, device))
            if offset != nbytes or not _is_possible(tensor):
                raise ValueError(f"a tensor of shape {shape[:8]} at offset {offset}")
            nbytes += _padded(math.prod(shape) * tensor.dtype.itemsize)
        _check_tree(tree, remaining := iter(tensors), 0, False)
        if next(remaining, None):
            raise ValueError("it lists tensors that it doesn't use")
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise _damaged(f"its header makes no sense ({str(error)[:200]})") from error
    finally:
        if pauses:
            gc.enable()
    return Header(tree, tuple(tensors), nbytes, any(tensor.device != "cpu" for tensor in tensors))


_parse_cached = functools.lru_cache(maxsize=256)(_parse)


def _is_possible(tensor: TensorSpec) -> bool:
    kind, dtype, shape, _, device = tensor
    if kind == "scalar" and (shape or dtype.kind in "SU"):  # a string is never sent as a scalar tensor
        return False
    if len(shape) > MAX_DIMENSIONS or not all(
        type(extent) is int and 0 <= extent < 2**63 for extent in shape
    ):
        return False
    return type(device) is str and math.prod(filter(None, shape)) * dtype.itemsize < 2**63


def _check_tree(tree: Tree, tensors: Iterator[TensorSpec], depth: int, is_key: bool) -> None:
    """Raise unless `assemble` can make a value of it."""
    if tree is None or type(tree) is str:
        return
    kind = tree[0]
    if kind in _SCALARS:
        _SCALARS[kind](tree[1])
    elif kind in _TENSORS:
        tensor = next(tensors, None)
        if tensor is None or tensor.kind != kind:
            raise ValueError("it uses a tensor that it doesn't list")
        if is_key and (kind == "array" or tensor.dtype.type is np.void):
            raise ValueError("a dict has an array for a key")
    elif depth == MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    elif kind == "tuple" or (not is_key and (kind == "list" or (kind == "dict" and len(tree) % 2))):
        for place in range(1, len(tree)):
            _check_tree(tree[place], tensors, depth + 1, is_key or (kind == "dict" and place % 2 == 1))
    else:
        raise ValueError(f"a {kind!r} is malformed, or can't be where it is")


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _damaged(reason: str) -> MessageError:
    return MessageError(f"A message is damaged: {reason}.")
