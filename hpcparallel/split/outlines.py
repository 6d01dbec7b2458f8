"""Parsing a model's file without its large weights, of which a rank may need only a share.

protobuf can only parse all of a message, so this finds the fields, and hands it those that are small.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx
from onnx import helper

_SMALLEST_LEFT = 1 << 16
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_BYTES_FIELDS = (onnx.TensorProto.RAW_DATA_FIELD_NUMBER, onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER)


class _Field(NamedTuple):
    """`number` is 0 unless its content is bytes or a message."""

    number: int
    start: int
    content: int
    stop: int


def parse_outline(data: memoryview) -> tuple[onnx.ModelProto, dict[str, int]]:
    """The model, and for each weight whose data it lacks, the offset of that."""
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
    if (size := field.stop - field.content) < _SMALLEST_LEFT:
        return False
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return dtype.kind in "biufc" and size == math.prod(tensor.dims) * dtype.itemsize


def _fields_numbered(
    data: memoryview,
    within: _Field,
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto,
    *numbers: int,
) -> Iterator[_Field]:
    """Yields the fields with these numbers, and parses all others into `message`."""
    start = within.content
    while start < within.stop:
        field = _field_at(data, start)
        if field.stop > within.stop:
            raise ValueError(f"the field at byte {start:,} ends at {field.stop:,}, past {within.stop:,}.")
        if field.number in numbers:
            yield field
        else:
            message.MergeFromString(bytes(data[start : field.stop]))
        start = field.stop


def _field_at(data: memoryview, start: int) -> _Field:
    key, content = _varint_at(data, start)
    number, kind = divmod(key, 8)
    if kind == _SIZED:
        size, content = _varint_at(data, content)
        return _Field(number, start, content, content + size)
    if kind == _VARINT:
        return _Field(0, start, content, _varint_at(data, content)[1])
    if kind not in _FIXED_SIZES:
        raise ValueError(f"no field starts at byte {start:,}.")
    return _Field(0, start, content, content + _FIXED_SIZES[kind])


def _varint_at(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise ValueError(f"the number at byte {start:,} has no end.")
