"""Reads the headers of what `torch.save` writes: a zip archive or, in the legacy form, a row of pickles."""

import io
import os
import re
import struct
import zipfile
import zlib
from typing import Any, BinaryIO

from ....errors import CorruptionError, UnsupportedError
from ...filesystem.paths import suffix_of, translate_library_errors
from .pickles import STEPS, Pickled, StepAllowance, unpickle
from .state_dicts import STATE_DICT_GLOBALS, StateDict
from .tensors import StorageFinder, storage_of

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")

_LARGEST_HEADER = 32 << 20
_STEPS_PER_MEMBER, _MOST_STEPS = 100, 8_000_000
_ZIP_START = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and the extra field
_FIRST_MEMBER = re.compile(rb"[^/]*/(data\.pkl|version)")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8


def is_saved_by_torch(path: str) -> bool:
    """Return whether the file starts as torch.save's do, or is a zip or a pickle with such a suffix."""
    try:
        with open(path, "rb", buffering=0) as file:
            start = file.read(512)
    except OSError:
        return False
    if start.startswith(_ZIP_START) and len(start) > _LOCAL_HEADER.size:
        name = start[_LOCAL_HEADER.size :][: _LOCAL_HEADER.unpack_from(start)[1]]
        return bool(_FIRST_MEMBER.fullmatch(name)) or suffix_of(path) in SUFFIXES
    is_legacy = _LEGACY_MAGIC.to_bytes(10, "little") in start[:32]
    return bool(_PICKLE_START.match(start)) and (is_legacy or suffix_of(path) in SUFFIXES)


def read_state_dict(
    file: BinaryIO, span: range, what: str, name: str | None = None, allowance: StepAllowance | None = None
) -> StateDict:
    """Read what was saved at the offsets `span` of a file, and put `name` before its keys.

    Several calls may share an `allowance`. `what` names that part of the file in errors.
    """
    with translate_library_errors(file.name, what):
        window = _FileWindow(file, span)
        is_zip = window.read(len(_ZIP_START)) == _ZIP_START
        window.seek(0)
        if is_zip:
            archive = _ZipArchive(window, what)
            steps = min(STEPS + _STEPS_PER_MEMBER * len(archive.members), _MOST_STEPS)
            allowance = allowance or StepAllowance(steps)
            pickled, find_storage = archive.unpickle(allowance), archive.find_storage
        else:
            allowance = allowance or StepAllowance()
            pickled, find_storage = _read_legacy(window, what, allowance)
        state = StateDict(what, find_storage, allowance)
        state.add(name, pickled)
    return state


class _FileWindow:
    """A part of a file, as a file of its own. It refuses to read more than headers can have."""

    def __init__(self, file: BinaryIO, span: range) -> None:
        self.span, self._file, self._at, self._left = span, file, 0, 2 * _LARGEST_HEADER
        self.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (at := offset + (0, self._at, len(self.span))[whence]) < 0:
            raise OSError("it has an offset before its start")  # zipfile expects this type
        self._at = min(at, len(self.span))
        self._file.seek(self.span.start + self._at)
        return self._at

    def tell(self) -> int:
        return self._at

    def read(self, count: int = -1) -> bytes:
        rest = len(self.span) - self._at
        if (count := rest if count < 0 else min(count, rest)) > min(self._left, _LARGEST_HEADER):
            raise ValueError(f"its pickle or its zip directory has over {_LARGEST_HEADER:,} bytes")
        data = self._file.read(count)
        self._at, self._left = self._at + len(data), self._left - len(data)
        return data

    def readline(self) -> bytes:
        start = self._at
        line = b"".join(self.read(256).partition(b"\n")[:2])
        self.seek(start + len(line))
        return line


class _ZipArchive:
    def __init__(self, window: _FileWindow, what: str) -> None:
        self._window, self._what = window, what
        try:
            with zipfile.ZipFile(window) as archive:
                listed = archive.infolist()
        except zipfile.BadZipFile as error:
            raise CorruptionError(
                f"{what} is truncated or damaged: its zip directory can't be read ({error}).\n"
                "Copy or fetch it again."
            ) from error
        # All members are in one folder, which is named after the file.
        self.members = {member.filename.partition("/")[2]: member for member in listed if not member.is_dir()}
        if "data.pkl" not in self.members:
            raise CorruptionError(f"{what} is a zip archive with no data.pkl, so torch.save didn't write it.")
        if min(member.header_offset for member in listed):
            raise CorruptionError(
                f"{what} has several archives in a row, as a .distcp file has.\nName its checkpoint's folder."
            )

    def unpickle(self, allowance: StepAllowance) -> Any:
        allowance.spend(len(self.members))
        if "byteorder" in self.members and self._read("byteorder") != b"little":
            raise _big_endian(self._what)
        return unpickle(io.BytesIO(self._read("data.pkl")), STATE_DICT_GLOBALS, allowance, self._what)[0]

    def find_storage(self, key: str, /) -> range:
        if f"data/{key}" not in self.members:
            raise ValueError(f"it lacks the storage {key[:20]!r}")
        own = self._span_of(f"data/{key}")
        return self._window.span[own.start : own.stop]

    def _read(self, name: str) -> bytes:
        span = self._span_of(name)
        self._window.seek(span.start)
        data = self._window.read(len(span))
        # PyTorch can be told to compute no checksums, and zipfile would take that for damage.
        if self.members[name].CRC not in (0, zlib.crc32(data)):
            raise ValueError(f"its {name} fails its checksum")
        return data

    def _span_of(self, name: str) -> range:
        member = self.members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedError(
                f"{self._what} has been compressed, which torch.save never does.\n"
                "Load it in PyTorch and save it again, or unzip it and use zip -0."
            )
        self._window.seek(member.header_offset)
        signature, *lengths = _LOCAL_HEADER.unpack(self._window.read(_LOCAL_HEADER.size))
        start = self._window.tell() + sum(lengths)
        if signature != _ZIP_START or start + member.file_size > len(self._window.span):
            raise ValueError(f"its member {name[:30]!r} is not where its zip directory says")
        return range(start, start + member.file_size)


def _read_legacy(window: _FileWindow, what: str, allowance: StepAllowance) -> tuple[Any, StorageFinder]:
    """The pickles are a magic number, a version, the machine, the value, and the keys of the storages."""

    def next_pickle() -> tuple[Any, list[Pickled]]:
        return unpickle(window, STATE_DICT_GLOBALS, allowance, what)

    if next_pickle()[0] != _LEGACY_MAGIC:
        raise CorruptionError(f"{what} is a pickle that torch.save didn't write.\nSave it with torch.save.")
    _, (machine, _), (pickled, persistent_ids), (keys, _) = (next_pickle() for _ in range(4))
    if ("little_endian", False) in machine.pairs():
        raise _big_endian(what)
    itemsizes = {storage.key: storage.dtype.itemsize for storage in map(storage_of, persistent_ids)}
    spans = {}
    for key in keys:
        if not isinstance(key, str) or key not in itemsizes:
            raise ValueError("it lists a storage that no tensor has")
        # A storage is the number of its elements, and then their bytes.
        start = window.tell() + _COUNT_BYTES
        end = start + int.from_bytes(window.read(_COUNT_BYTES), "little") * itemsizes[key]
        if end > len(window.span):
            raise CorruptionError(
                f"{what} is truncated: it has {len(window.span):,} bytes, but a storage ends at {end:,}.\n"
                "Copy or fetch it again."
            )
        spans[key] = window.span[start:end]
        window.seek(end)
    if len(spans) < len(itemsizes):
        raise ValueError("it lacks a storage")
    return pickled, spans.__getitem__


def _big_endian(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is big-endian.\nLoad it in PyTorch on this machine, and save it again.")
