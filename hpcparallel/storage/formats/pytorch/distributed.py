"""Reads a torch.distributed.checkpoint folder, whose .metadata says where each item lies."""

import contextlib
import io
import os
import re
from collections import defaultdict
from typing import Any, NamedTuple

import xxhash

from ....dtypes import DType
from ....errors import CorruptionError, StorageError, UnsupportedError, also_a
from ....layout import Shape
from ...filesystem.paths import (
    FileVersion,
    leaves_its_folder,
    translate_library_errors,
    translate_os_errors,
    version_of,
)
from ...messages import listing
from .archives import read_state_dict
from .chunks import ChunkedTensor, SavedChunk, TorchCheckpoint, box_at, unchunked
from .pickles import STEPS, Pickled, StepAllowance, unpickle
from .state_dicts import PATH_GLOBALS, collision
from .tensors import DTYPE_GLOBALS, counts_of, dtype_of, shape_from

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"

_LARGEST_METADATA = 1 << 30
_STEPS_PER_ITEM = 200
_DATA_BYTES_PER_STEP = 6  # An item takes under 100 steps in .metadata, and over 600 bytes in its file.
_MOST_STEPS_PER_FILE = 10_000_000
_NANOSECONDS_OF_SKEW = 10**9

_CLASSES = """
metadata.Metadata metadata.MetadataIndex metadata.StorageMeta metadata.TensorStorageMetadata
metadata.BytesStorageMetadata metadata.ChunkStorageMetadata metadata.TensorProperties
metadata._MEM_FORMAT_ENCODING filesystem._StorageInfo
"""
_GLOBALS = DTYPE_GLOBALS.union(
    PATH_GLOBALS,
    (f"torch.distributed.checkpoint.{name}" for name in _CLASSES.split()),
    # Older releases had the classes in these modules.
    (f"torch.distributed._shard.checkpoint.{name}" for name in _CLASSES.split()),
    (
        f"torch.distributed._shard.sharded_tensor.metadata.{n}"
        for n in ("TensorProperties", "MEM_FORMAT_ENCODING")
    ),
    # Some versions of Python pickle a member of an enum as a call of getattr.
    ["builtins.getattr", "collections.OrderedDict", "torch.Size", "torch.serialization._get_layout"],
)


class _Item(NamedTuple):
    """The file and the offsets of a chunk's archive, or of another value's."""

    path: str
    span: range


class _ItemTable(NamedTuple):
    """What .metadata lists: each tensor's shape, dtype and chunks, and each other value."""

    tensors: dict[str, tuple[Shape, DType, list[SavedChunk]]]
    values: dict[str, _Item]
    ends: dict[str, int]
    """How long each file must be."""


def is_distributed(folder: str) -> bool:
    if os.path.isfile(os.path.join(folder, METADATA)):
        return True
    with contextlib.suppress(OSError):
        return any(name.endswith(DATA_SUFFIX) for name in os.listdir(folder))
    return False


def read_distributed(folder: str) -> TorchCheckpoint:
    path = os.path.join(folder, METADATA)
    with translate_os_errors("read", folder):
        names = os.listdir(folder or os.curdir)
    _require_finished(folder or os.curdir, names)
    own = version_of(path)
    paths = (os.path.join(folder, name) for name in names if name.endswith(DATA_SUFFIX))
    present = {each: version_of(each) for each in paths if os.path.exists(each)}
    if own.size > _LARGEST_METADATA:
        raise CorruptionError(f"{path} has {own.size:,} bytes, and the limit is {_LARGEST_METADATA:,}.")
    with translate_os_errors("read", path), open(path, "rb") as file:
        data = file.read(own.size)
    steps = (min(its.size // _DATA_BYTES_PER_STEP, _MOST_STEPS_PER_FILE) for its in present.values())
    allowance = StepAllowance(STEPS + sum(steps))
    with translate_library_errors(path, path):
        listed = _read_table(unpickle(io.BytesIO(data), _GLOBALS, allowance, path)[0], path, allowance)
    versions = _require_whole(listed.ends, present)
    _require_archives(listed)
    tensors = {name: ChunkedTensor(name, *described) for name, described in listed.tensors.items()}
    attrs = _read_values(listed.values, tensors, path)
    newer = [each for each, its in versions.items() if its.modified > own.modified + _NANOSECONDS_OF_SKEW]
    caution = (
        f"{newer[0]} is newer than {path}, which a save writes last. Unless they were copied, a later save "
        "into that folder was interrupted, and the files are of two checkpoints."
        if newer
        else ""
    )
    return TorchCheckpoint(tensors, attrs, {path: own} | versions, xxhash.xxh3_64_hexdigest(data), caution)


def _require_finished(folder: str, names: list[str]) -> None:
    if any(re.fullmatch(r"__\d+\.metadata", name) for name in names):
        raise UnsupportedError(
            f"{folder} has a .metadata file for each rank, as use_collectives=False writes them.\n"
            "Load it in PyTorch, and save it to another folder without that option."
        )
    if f"{METADATA}.tmp" in names or not os.path.isfile(os.path.join(folder, METADATA)):
        sign = f"a {METADATA}.tmp" if f"{METADATA}.tmp" in names else f"no {METADATA}"
        raise CorruptionError(
            f"{folder} has {sign}, so its save was interrupted or is still running.\n"
            f"Use an earlier checkpoint. If this is a copy, check that it has the hidden {METADATA}."
        )


def _read_table(pickled: Any, path: str, allowance: StepAllowance) -> _ItemTable:
    def fields(instance: Any) -> dict[str, Any]:
        allowance.spend(len(instance.state.items))
        return {key: value for key, value in instance.state.pairs() if isinstance(key, str)}

    def text(value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError("a name is not text")
        return value

    if not isinstance(pickled, Pickled) or not pickled.name.endswith(".Metadata"):
        raise ValueError("it doesn't describe a checkpoint")
    metadata, listed = fields(pickled), _ItemTable({}, {}, {})
    items: dict[tuple[str, Shape | None], _Item] = {}
    paths: dict[str, str] = {}
    for pickled_index, pickled_info in metadata["storage_data"].pairs():
        index, info = fields(pickled_index), fields(pickled_info)
        name, offset, relative = text(index["fqn"]), index.get("offset"), text(info["relative_path"])
        if transforms := info.get("transform_descriptors"):
            raise UnsupportedError(
                f"{path} stores {name!r} through the stream transform {text(transforms[0])!r}.\n"
                "Load it in PyTorch, and save it again without extensions."
            )
        if relative not in paths:
            if leaves_its_folder(relative):
                raise CorruptionError(f"{path} puts {name!r} in {relative!r}, which is outside its folder.")
            paths[relative] = os.path.join(os.path.dirname(path), relative)
        (start, length), file = counts_of([info["offset"], info["length"]]), paths[relative]
        items[name, None if offset is None else counts_of(offset)] = _Item(file, range(start, start + length))
        listed.ends[file] = max(listed.ends.get(file, 0), start + length)

    def item_of(name: str, offset: Shape | None) -> _Item:
        if (name, offset) not in items:
            raise ValueError(f"it names no file for {name!r}{'' if offset is None else f' at {offset}'}")
        return items[name, offset]

    for key, entry in metadata["state_dict_metadata"].pairs():
        name = text(key)
        if entry.name.endswith(".BytesStorageMetadata"):
            listed.values[name] = item_of(name, None)
            continue
        tensor, chunks = fields(entry), []
        for chunk in map(fields, tensor["chunks"]):
            offsets, sizes = counts_of(chunk["offsets"]), counts_of(chunk["sizes"])
            if 0 not in sizes:
                chunks.append(SavedChunk(box_at(offsets, sizes), *item_of(name, offsets)))
        listed.tensors[name] = shape_from(tensor["size"]), dtype_of(tensor["properties"].state[0]), chunks
    return listed


def _require_whole(ends: dict[str, int], present: dict[str, FileVersion]) -> dict[str, FileVersion]:
    """Raise unless each file is there and long enough. Return their versions."""
    if missing := sorted(path for path in ends if not os.path.isfile(path)):
        raise also_a(
            StorageError,
            FileNotFoundError,
            f"{len(missing)} of the checkpoint's {len(ends)} data files are missing:{listing(missing)}\n"
            "If its ranks saved to their own nodes' disks, gather their files in one folder.",
        )
    versions = {path: present.get(path) or version_of(path) for path in ends}
    for path, end in ends.items():
        if (size := versions[path].size) < end:
            raise CorruptionError(
                f"{path} is truncated: it has {size:,} bytes, but should have {end:,}.\n"
                "Copy it again or, if a save was interrupted, use an earlier checkpoint."
            )
    return versions


def _require_archives(listed: _ItemTable) -> None:
    """Raise if the chunks are stored as safetensors, which .metadata doesn't record. One chunk tells."""
    first = next((chunk for *_, chunks in listed.tensors.values() for chunk in chunks), None)
    if first is None:
        return
    assert isinstance(first.stored, range)
    with translate_os_errors("read", first.path), open(first.path, "rb") as file:
        has_a_header = file.read(10).endswith(b'\0\0{"')
        file.seek(first.stored.start)
        is_an_archive = file.read(2) == b"PK"
    if has_a_header and not is_an_archive:
        raise UnsupportedError(
            f"{first.path} was written with serialization_format=SAFETENSORS.\n"
            "Save without that option, or with HuggingFaceStorageWriter."
        )


def _read_values(values: dict[str, _Item], tensors: dict[str, ChunkedTensor], where: str) -> dict[str, Any]:
    """Return the items that are not tensors as attributes. Add any tensors within them to `tensors`."""
    by_file: dict[str, list[str]] = defaultdict(list)
    for name, item in values.items():
        by_file[item.path].append(name)
    attrs: dict[str, Any] = {}
    allowance = StepAllowance(STEPS + _STEPS_PER_ITEM * len(values))
    for path, names in by_file.items():
        with translate_os_errors("read", path), open(path, "rb") as file:
            for name in names:
                state = read_state_dict(file, values[name].span, f"{name!r} in {path}", name, allowance)
                for key in (*state.tensors, *state.attrs):
                    if key in tensors or key in attrs:
                        raise collision(where, key)
                attrs |= state.attrs
                tensors |= {key: unchunked(key, path, saved) for key, saved in state.tensors.items()}
    return dict(sorted(attrs.items()))
