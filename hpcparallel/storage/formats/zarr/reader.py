"""Reads arrays from any writer's Zarr store."""

import itertools
import math
import os
from typing import Any

import numpy as np

from ....dtypes import Array
from ....errors import UnsupportedError, import_extra
from ....layout.boxes import shape_of
from ....layout.placement import Box
from ...filesystem.extents import array_in
from ...filesystem.paths import plain_name
from ...messages import unknown_name
from ..conventions import ATTRIBUTES, encoding_of, store_decoded
from ..reader import TensorInfo, TensorReader
from .notes import attributes_of, read_notes, stored_dtype
from .stores import OpenStore, quietly, refuse_pickles


def list_arrays(path: str) -> list[str]:
    return _array_names(OpenStore(path, verify=True))


def _array_names(opened: OpenStore) -> list[str]:
    """Return the arrays' names. A store that is one array has the name of its folder."""
    if _is_array(opened.root):
        return [os.path.splitext(os.path.basename(opened.path.rstrip(os.sep)))[0]]
    with opened.reading(opened.path), quietly():
        return sorted(name for name, node in opened.root.members(max_depth=None) if _is_array(node))


def _is_array(node: Any) -> bool:
    return hasattr(node, "chunks")


class ZarrReader(TensorReader):
    _decoding: dict[str, Any] | None = None

    def __init__(self, path: str, name: str, verify: bool) -> None:
        self._name, self._what = name, f"array {name!r} of {path}"
        self._opened = opened = OpenStore(path, verify)
        with opened.reading(self._what), quietly():
            self._array = array = self._find()
            self._notes = notes = read_notes(os.path.join(path, array.path))
        refuse_pickles(array, self._what)
        if array.dtype.hasobject:
            raise UnsupportedError(
                f"Can't load {self._what}: its values have variable length.\n"
                "A tensor's values have one size. Read it with zarr, or store it with a fixed width."
            )
        self.shape, self.dtype, self.block = array.shape, array.dtype, array.chunks
        self.identity = str(opened.version)
        if notes and stored_dtype(notes.dtype) == array.dtype:
            self.dtype, self.layout = notes.dtype, notes.layout

    def _find(self) -> Any:
        root, key = self._opened.root, plain_name(self._name)
        if _is_array(root):
            found = root if [key] == _array_names(self._opened) or not key else None
        else:
            found = root.get(key) if key and ".." not in key.split("/") else None
        if not _is_array(found):
            raise unknown_name(self._opened.path, f"has no array {self._name!r}", _array_names(self._opened))
        return found

    def start_decoding(self) -> None:
        """Give the values as xarray unpacks and masks them, from now on."""
        attrs = attributes_of(self._array)
        if self.dtype.kind in "iuf" and encoding_of(attrs):
            self._decoding = {name: attrs[name] for name in ATTRIBUTES if name in attrs}
            with self._opened.reading(self._what):
                self.dtype = self._decoded(np.empty(0, self._array.dtype)).dtype

    def _decoded(self, values: Array) -> Array:
        xarray = import_extra("xarray", "xarray", f"Decoding {self._what}")
        packed = xarray.Dataset({"values": ("at", values.reshape(-1), self._decoding)})
        decoded: Array = xarray.decode_cf(packed)["values"].to_numpy().reshape(values.shape)
        return decoded

    def read(self, box: Box, scratch: Array) -> Array:
        from zarr.core.buffer import default_buffer_prototype

        out, index = array_in(scratch, shape_of(box), self.dtype), tuple(itertools.starmap(slice, box))
        with self._opened.reading(self._what):
            if self._decoding:
                return store_decoded(self._decoded(np.asarray(self._array[index])), out, self._what)
            landing = out.view(self._array.dtype)
            if math.prod(landing.shape) > 1:
                buffer = default_buffer_prototype().nd_buffer.from_numpy_array(landing)
                self._array.get_basic_selection(index, out=buffer)
            else:
                landing[...] = self._array[index]
        is_swapped = landing.dtype != out.dtype and landing.dtype == out.dtype.newbyteorder()
        return out.byteswap(inplace=True) if is_swapped else out

    def encoding(self) -> list[str]:
        # save_dataset names no layout, and packs as other writers do.
        return [] if self._notes and self._notes.layout else encoding_of(attributes_of(self._array))

    def info(self) -> TensorInfo:
        array, root = self._array, self._opened.root
        codecs = [_codec_name(codec) for codec in array.compressors]
        return TensorInfo(
            self._name,
            self.shape,
            self.dtype,
            array.chunks,
            ", ".join(name for name in codecs if name != "crc32c") or None,
            self.layout,
            "crc32c" in codecs,
            attributes_of(array),
            {} if root is array else dict(root.attrs),
        )

    def close(self) -> None:
        self._opened.store.close()


def _codec_name(codec: Any) -> str:
    return str(getattr(codec, "codec_id", None) or codec.to_dict()["name"])
