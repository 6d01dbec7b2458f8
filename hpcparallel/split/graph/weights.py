"""A model's file, and the parts of its weights that this rank keeps."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import xxhash
from onnx import helper, numpy_helper

from ...dtypes import Array
from ...errors import CorruptionError, Error, StorageError, UnsupportedError, also_a
from ...layout.boxes import contains, part_of
from ...layout.limits import MAX_DIMENSIONS
from ...layout.placement import Box
from ..value_info import ValueInfo
from .lazy_onnx import check_parts, parse_lazily

_MAX_SPARSE_BYTES = 256 << 20


class _WeightLocation(NamedTuple):
    """The place of a weight in a file, with the file's size and modification time."""

    path: Path
    offset: int
    stamp: tuple[int, int]

    def mapped(self, value: ValueInfo) -> Array:
        if _stamp(self.path) != self.stamp:
            raise StorageError(
                f"{self.path} has changed since the model was loaded, and this rank needs weights from it.\n"
                "Make a new SplitModel."
            )
        if not value.nbytes:  # an empty array can't be mapped
            return np.empty(*value)
        with _reading(str(self.path)):
            flat = np.memmap(self.path, value.dtype, "r", self.offset, (math.prod(value.shape),))
        return flat.reshape(value.shape)


class ModelSource:
    """The origin of a model: a path, its bytes or a ModelProto."""

    def __init__(self, model: Any) -> None:
        self._data = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        if isinstance(model, str | os.PathLike):
            self._data = Path(model).absolute()
        if not isinstance(self._data, Path | bytes):
            raise UnsupportedError(
                f"A model is a path, bytes or an onnx.ModelProto, not a {type(model).__name__}."
            )
        self.name = str(model) if isinstance(self._data, Path) else "The model"
        self.folder = self._data.parent if isinstance(self._data, Path) else Path.cwd()
        self.files = {self._data} if isinstance(self._data, Path) else set()
        """The model's own file, and the weight files that have been found so far."""
        self.left: dict[str, _WeightLocation] = {}
        """The weights whose data `parse` leaves in the file."""
        if isinstance(self._data, bytes):
            self.digest = xxhash.xxh3_64_hexdigest(self._data)
            return
        self._stamp, hashed = _stamp(self._data), xxhash.xxh3_64()
        with _reading(self.name), self._data.open("rb") as file:
            while block := file.read(1 << 20):
                hashed.update(block)
        self.digest = hashed.hexdigest()

    def parse(self) -> onnx.ModelProto:
        if isinstance(self._data, bytes):
            with self.decoding():
                check_parts(memoryview(self._data))
                return onnx.load_model_from_string(self._data)
        data = _WeightLocation(self._data, 0, self._stamp).mapped(
            ValueInfo(self._stamp[:1], np.dtype(np.uint8))
        )
        with self.decoding():
            check_parts(data.data)
            model, offsets = parse_lazily(data.data)
        self.left = {
            name: _WeightLocation(self._data, offset, self._stamp) for name, offset in offsets.items()
        }
        return model

    def damaged(self, fault: object) -> CorruptionError:
        return CorruptionError(
            f"{self.name} is damaged, or is not an ONNX model: {fault}\nExport or copy it again."
        )

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Turn errors within the block into CorruptionError.

        onnx and protobuf raise many kinds of error on damaged bytes.
        """
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise self.damaged(f"{type(error).__name__}: {error}") from error


class Weights:
    """The constants of a model. Parts that a rank has dropped are read again if another shape needs them."""

    def __init__(self, source: ModelSource, model: onnx.ModelProto) -> None:
        self._source = source
        self.values: dict[str, ValueInfo] = {}
        self._stored: dict[str, _WeightLocation] = {}
        self._held: dict[str, list[tuple[Box, Array]]] = {}
        self._take_in(model)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for parts in self._held.values() for _, array in parts)

    def read(self, name: str, box: Box | None = None) -> Array:
        """Return part of a weight, which may be a view of what this rank holds."""
        value = self.values[name]
        box = value.box() if box is None else box
        for held, array in self._held.get(name, ()):
            if contains(held, box):
                return part_of(array, held, box)
        if name not in self._stored:
            self._take_in(self._source.parse())
            return self.read(name, box)
        return np.array(part_of(self._stored[name].mapped(value), value.box(), box), order="C")

    def keep(self, boxes: Mapping[str, Sequence[Box]]) -> None:
        """Hold only these boxes of the named weights."""
        for name, wanted in boxes.items():  # do this first, as parsing again brings back every weight
            if name not in self._stored:
                for box in wanted:
                    self.read(name, box)
        for name, wanted in boxes.items():
            held = dict(self._held.get(name, ()))
            self._held[name] = [(box, held[box] if box in held else self._copy(name, box)) for box in wanted]

    def keep_all(self) -> None:
        self.keep({name: [value.box()] for name, value in self.values.items()})

    def _copy(self, name: str, box: Box) -> Array:
        part = self.read(name, box)
        return part if part.flags.owndata else part.copy()

    def _take_in(self, model: onnx.ModelProto) -> None:
        with self._source.decoding():
            for name, tensor in _constants_of(model.graph):
                if len(tensor.dims) > MAX_DIMENSIONS:
                    raise self._source.damaged(f"weight {name!r} has {len(tensor.dims):,} dimensions.")
                value = ValueInfo(
                    tuple(tensor.dims), np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
                )
                self.values[name] = value
                if min(value.shape, default=0) < 0:
                    raise self._source.damaged(f"weight {name!r} has shape {value.shape}.")
                locations = (entry.value for entry in tensor.external_data if entry.key == "location")
                self._source.files.update(self._source.folder / location for location in locations)
                if name in self._source.left:
                    self._stored[name] = self._source.left[name]
                elif tensor.data_location == tensor.EXTERNAL and value.nbytes and value.dtype.kind in "biufc":
                    self._stored[name] = self._locate(name, tensor)
                else:
                    array = numpy_helper.to_array(tensor, str(self._source.folder))
                    self._held[name] = [(value.box(), array.reshape(value.shape))]

    def _locate(self, name: str, tensor: onnx.TensorProto) -> _WeightLocation:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = Path(entries["location"]), int(entries.get("offset", 0))
        if location.is_absolute() or ".." in location.parts:
            raise self._source.damaged(f"weight {name!r} is in {location}, outside the model's folder.")
        path, nbytes = self._source.folder / location, self.values[name].nbytes
        stamp = _stamp(path)
        if offset < 0 or offset + nbytes > stamp[0] or int(entries.get("length", nbytes)) != nbytes:
            raise self._source.damaged(
                f"weight {name!r} takes {nbytes:,} bytes from byte {offset:,} of {path}, which has "
                f"{stamp[0]:,}, and its length is given as {entries.get('length')}."
            )
        return _WeightLocation(path, offset, stamp)


def _constants_of(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Yield the initializers and the tensors of Constant nodes, by name."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and not node.domain and node.attribute[0].name == "value":
            yield node.output[0], node.attribute[0].t
    room = _MAX_SPARSE_BYTES
    for sparse in graph.sparse_initializer:
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        room -= abs(math.prod(sparse.dims[:MAX_DIMENSIONS])) * values.itemsize
        if room < 0:
            raise ValueError(f"its sparse weights take more than {_MAX_SPARSE_BYTES >> 20} MiB when dense.")
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = values
        yield sparse.values.name, numpy_helper.from_array(dense)


def _stamp(path: Path) -> tuple[int, int]:
    with _reading(str(path)):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = (
            f"Can't read {name}: {error.strerror or error}.\n"
            "Every rank reads the model, and the weight files beside it."
        )
        raise also_a(StorageError, type(error), message) from error
