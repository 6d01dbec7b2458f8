"""Parses a model's file without its large weights, of which a rank may need only a share.

protobuf can only parse a whole message. So this module finds the fields, and passes it the small ones.
"""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
from onnx import helper

from ...layout.limits import MAX_DIMENSIONS

# A message of 2 bytes takes about 200 bytes of memory once it is parsed.
MAX_PARTS = 1_000_000
_COUNTS_AS = {"GraphProto": 10, "NodeProto": 10, "TensorProto": 10, "FunctionProto": 10, "AttributeProto": 3}
_MAX_DEPTH = 100  # as in protobuf

_MIN_LAZY_BYTES = 1 << 16
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_BYTES_FIELDS = (onnx.TensorProto.RAW_DATA_FIELD_NUMBER, onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER)


class _Field(NamedTuple):
    """The byte offsets of a protobuf field. `number` is 0 unless its content is bytes or a message."""

    number: int
    start: int
    content: int
    stop: int


def check_parts(data: memoryview) -> None:
    """Raise ValueError unless the bytes are properly nested fields, and few enough to be parsed."""
    count, pending = 0, [(_Field(0, 0, 0, len(data)), onnx.ModelProto.DESCRIPTOR, 0)]
    while pending:
        within, kind, depth = pending.pop()
        if depth > _MAX_DEPTH:
            raise ValueError(f"its parts are nested more than {_MAX_DEPTH} deep.")
        inner = _inner_kinds(kind)
        for field in _parts(data, within, kind):
            count += _COUNTS_AS.get(inner[field.number].name, 1) if field.number in inner else 1
            if count > MAX_PARTS:
                raise ValueError(f"it has more than {MAX_PARTS:,} parts, such as nodes and attributes.")
            if field.number in inner and field.content < field.stop:
                pending.append((field, inner[field.number], depth + 1))


def parse_lazily(data: memoryview) -> tuple[onnx.ModelProto, dict[str, int]]:
    """Return the model without the data of its large weights, and the offset of each such weight's data."""
    model, offsets = onnx.ModelProto(), {}
    for graph in _fields_numbered(data, _Field(0, 0, 0, len(data)), model, model.GRAPH_FIELD_NUMBER):
        for weight in _fields_numbered(data, graph, model.graph, model.graph.INITIALIZER_FIELD_NUMBER):
            tensor = model.graph.initializer.add()
            found = list(_fields_numbered(data, weight, tensor, *_BYTES_FIELDS))
            if len(found) == 1 and _is_large_array(tensor, found[0]):
                offsets[tensor.name] = found[0].content
            else:
                tensor.MergeFromString(b"".join(data[field.start : field.stop] for field in found))
    return model, offsets


def _is_large_array(tensor: onnx.TensorProto, field: _Field) -> bool:
    if (size := field.stop - field.content) < _MIN_LAZY_BYTES or len(tensor.dims) > MAX_DIMENSIONS:
        return False
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return dtype.kind in "biufc" and size == math.prod(tensor.dims) * dtype.itemsize


def _fields_numbered(
    data: memoryview,
    within: _Field,
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto,
    *numbers: int,
) -> Iterator[_Field]:
    """Yield the fields with these numbers, and parse all others into `message`."""
    start = within.content
    for field in _parts(data, within, message.DESCRIPTOR):
        if field.number in numbers:
            message.MergeFromString(bytes(data[start : field.start]))
            yield field
            start = field.stop
    message.MergeFromString(bytes(data[start : within.stop]))


def _parts(data: memoryview, within: _Field, kind: Any) -> Iterator[_Field]:
    """Yield the fields of a message, but skip most numbers and short strings, as there may be millions."""
    start, skip = within.content, _plain_fields(kind).match
    while (skipped := skip(data, start, within.stop)) and (start := skipped.end()) < within.stop:
        field = _field_at(data, start)
        if field.stop > within.stop:
            raise ValueError(f"the field at byte {start:,} ends at {field.stop:,}, past {within.stop:,}.")
        yield field
        start = field.stop


@functools.cache
def _inner_kinds(kind: Any) -> dict[int, Any]:
    return {field.number: field.message_type for field in kind.fields if field.message_type}


@functools.cache
def _plain_fields(kind: Any) -> re.Pattern[bytes]:
    """Return a pattern for consecutive fields that have one-byte keys and can be skipped.

    Those are the fields that are neither messages nor a weight's data.
    """
    wanted = {*_inner_kinds(kind), *(_BYTES_FIELDS if kind.name == "TensorProto" else ())}
    short = b"|".join(re.escape(bytes([size])) + b".{%d}" % size for size in range(128))
    values = {_VARINT: rb"[\x80-\xff]{0,9}[\x00-\x7f]", _SIZED: short}
    values |= {wire: b".{%d}" % size for wire, size in _FIXED_SIZES.items()}
    fields = []
    for wire, value in values.items():
        keys = bytes(8 * number + wire for number in range(1, 16) if wire != _SIZED or number not in wanted)
        fields.append(b"[%s](?:%s)" % (re.escape(keys), value))
    longest = 4096 if kind.name in ("TensorProto", "AttributeProto") else 4  # only these hold data
    return re.compile(b"(?:%s){0,%d}" % (b"|".join(fields), longest), re.DOTALL)


def _field_at(data: memoryview, start: int) -> _Field:
    key, content = _varint_at(data, start)
    number, kind = divmod(key, 8)
    if not number or kind not in (_VARINT, _SIZED, *_FIXED_SIZES):
        raise ValueError(f"no field starts at byte {start:,}.")
    if kind == _SIZED:
        size, content = _varint_at(data, content)
        return _Field(number, start, content, content + size)
    if kind == _VARINT:
        return _Field(0, start, content, _varint_at(data, content)[1])
    return _Field(0, start, content, content + _FIXED_SIZES[kind])


def _varint_at(data: memoryview, start: int) -> tuple[int, int]:
    """Return the value of the varint at `start`, and the offset after it."""
    if start < len(data) and data[start] < 128:
        return data[start], start + 1
    value = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise ValueError(f"the number at byte {start:,} has no end.")
