"""PyTorch's checkpoints, read without PyTorch: torch.save's files, and distributed checkpoints' folders.

`pickles` reads a pickle as inert data. `tensors` and `state_dicts` find the tensors and other values in it,
and `archives` finds it in a file. `distributed` and `sharded` read the two forms of a folder. All three forms
give whole tensors, which `chunks` reads.
"""

import functools
import os
from abc import abstractmethod

import xxhash

from ....comm import CommContext
from ....errors import ArgumentError
from ....tensor.lost_writes import warn_user
from ...filesystem.paths import suffix_of, translate_os_errors, version_of
from ...messages import unknown_name
from ..base import FileFormat, FileIndex, ListedTensor
from ..reader import TensorReader
from .archives import is_saved_by_torch, read_state_dict
from .chunks import ChunkedReader, TorchCheckpoint, unchunked
from .distributed import DATA_SUFFIX, METADATA, is_distributed, read_distributed
from .sharded import rank_files, read_sharded
from .tensors import SavedTensor

_SAMPLE_BYTES = 16 << 10


class PyTorchFormat(FileFormat):
    """The base of the three forms. None has suffixes, since `save` writes HDF5 under a name such as x.pt."""

    # Tensors are opened one at a time, from the same headers.
    _last: tuple[object, TorchCheckpoint] | None = None

    @abstractmethod
    def _read(self, path: str) -> TorchCheckpoint: ...

    @abstractmethod
    def _first_file(self, path: str) -> str:
        """Return a file that every save writes again."""

    def list_tensors(self, path: str) -> list[str]:
        return sorted(self._read_and_keep(path).tensors)

    def open(self, path: str, name: str, verify: bool, context: CommContext | None) -> TensorReader:
        key, checkpoint = self._last or (None, None)
        is_known = checkpoint is not None and name in checkpoint.tensors and key == self._key(path)
        if checkpoint is None or not is_known or not ChunkedReader(checkpoint, name).is_current():
            checkpoint = self._read_and_keep(path)
        if name not in checkpoint.tensors:
            raise unknown_name(path, f"has no tensor {name!r}", sorted(checkpoint.tensors))
        if checkpoint.caution:
            warn_user(checkpoint.caution)
        return ChunkedReader(checkpoint, name)

    def read_index(self, path: str) -> FileIndex:
        checkpoint = self._read(path)
        tensors = []
        for name, tensor in checkpoint.tensors.items():
            _, file, stored = tensor.chunks[0] if len(tensor.chunks) == 1 else (None, None, None)
            offset = stored.plain_offset if file == path and isinstance(stored, SavedTensor) else None
            opener = functools.partial(ChunkedReader, checkpoint, name) if offset is None else None
            tensors.append(ListedTensor(name, tensor.shape, tensor.dtype, {}, offset, opener))
        # transformers looks for this key in a safetensors file that has any metadata.
        attrs = {"format": "pt", **checkpoint.attrs}
        return FileIndex(tensors, attrs, checkpoint.digest, checkpoint.versions, checkpoint.caution)

    def _read_and_keep(self, path: str) -> TorchCheckpoint:
        self._last = None
        key, checkpoint = self._key(path), self._read(path)
        self._last = key, checkpoint
        return checkpoint

    def _key(self, path: str) -> object:
        """Return a value that differs between saves, even within one tick of the file system's clock."""
        first = self._first_file(path)
        return path, version_of(path), os.path.isfile(first) and (version_of(first), _digest_of_ends(first))


class TorchSaveFormat(PyTorchFormat):
    name = "torch.save"

    def recognizes(self, path: str) -> bool:
        return os.path.isfile(path) and is_saved_by_torch(path)

    def _first_file(self, path: str) -> str:
        return path

    def _read(self, path: str) -> TorchCheckpoint:
        version = version_of(path)
        with translate_os_errors("read", path), open(path, "rb") as file:
            state = read_state_dict(file, range(version.size), path)
        tensors = {name: unchunked(name, path, saved) for name, saved in state.tensors.items()}
        return TorchCheckpoint(tensors, state.attrs, {path: version}, _digest_of_ends(path))


class DistributedFormat(PyTorchFormat):
    name = "torch.distributed.checkpoint"

    def recognizes(self, path: str) -> bool:
        if os.path.isdir(path):
            return is_distributed(path)
        # Read as torch.save's, a .distcp file would give one chunk of one tensor.
        return os.path.isfile(path) and (os.path.basename(path) == METADATA or suffix_of(path) == DATA_SUFFIX)

    def _first_file(self, path: str) -> str:
        return os.path.join(path, METADATA) if os.path.isdir(path) else path

    def _read(self, path: str) -> TorchCheckpoint:
        if os.path.isdir(path):
            return read_distributed(path)
        if os.path.basename(path) != METADATA:
            raise ArgumentError(f"{path} has only some chunks of a checkpoint.\nName its folder.")
        return read_distributed(os.path.dirname(path))


class ShardedSafetensorsFormat(PyTorchFormat):
    name = "sharded safetensors"

    def recognizes(self, path: str) -> bool:
        return bool(rank_files(path))

    def _first_file(self, path: str) -> str:
        return next(iter(rank_files(path)), path)

    def _read(self, path: str) -> TorchCheckpoint:
        return read_sharded(path)


def _digest_of_ends(path: str) -> str:
    """Hash a file's start and end. They hold its header, its zip directory's checksums or its save's id."""
    with translate_os_errors("read", path), open(path, "rb", buffering=0) as file:
        start = file.read(_SAMPLE_BYTES)
        file.seek(max(0, os.fstat(file.fileno()).st_size - _SAMPLE_BYTES))
        return xxhash.xxh3_64_hexdigest(start + file.read(_SAMPLE_BYTES))
