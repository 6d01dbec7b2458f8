"""The files being written. They stay hidden drafts until all of them are whole and durable."""

import contextlib
import os

from ...comm import Group, allgather_json, propagate_errors
from ...dtypes import Array
from ...layout.placement import Box
from .. import pages, safetensors
from ..atomic import Draft, sync_folder
from ..batches import whole_box
from ..hdf5_writing import Entry
from ..packed import PackedExtent
from ..paths import explaining
from ..raw import write_at
from ..writer import Writer
from .outputs import Output, Outputs
from .sources import Shards, Sources


class Targets:
    """Call `discard` whatever happens. Ranks share out the drafts, and any rank writes to any of them."""

    def __init__(self, outputs: Outputs, sources: Sources, group: Group) -> None:
        self._outputs, self._sources, self._group, self._context = outputs, sources, group, group.context
        self._shards: dict[str, Shards] = {}
        self._drafts: dict[int, Draft] = {}
        self._documents: list[Draft] = []
        self._writers: dict[int, Writer] = {}
        self._files: dict[int, pages.PagedFile] = {}
        self._unpacked: dict[tuple[str, int], bytes] = {}
        self.held_bytes = 0
        """About how much waits for `settle`."""

    def start(self) -> None:
        """Collective."""
        files = self._outputs.files
        with propagate_errors(self._context, "reshard"):
            for number, file in enumerate(files):
                with explaining("write", file.path):
                    self._start(number, file)
        made = allgather_json(self._context, [(number, draft.path) for number, draft in self._drafts.items()])
        page_bytes = pages.page_size(self._context)
        for keeper, own in enumerate(made):
            for number, draft in own:
                self._files[number] = pages.PagedFile(
                    files[number].path, draft, self._context, page_bytes, keeper
                )
        for number, file in enumerate(files):
            if file.is_hdf5:
                entries = [
                    Entry(*shard, None, self._sources.tensors[shard[0]].attrs) for shard in file.shards()
                ]
                writer = self._writers[number] = Writer(self._group, file.path, entries, None)
                writer.start(self._sources.metadata)
                writer.put_records_away()
                self._files[number] = writer.file
                for entry in entries:
                    if 0 not in entry.shape:
                        writer.expect(entry.name, whole_box(entry.shape))

    def _start(self, number: int, file: Output) -> None:
        shards, offsets = file.shards(), dict[str, int]()
        if self._context.rank == (0 if file.is_hdf5 else number % self._context.size):
            _make_folders(os.path.dirname(file.path))
        if not file.is_hdf5:
            _, offsets, size = safetensors.lay_out(shards, self._outputs.metadata_of(file))
            if self._context.rank == number % self._context.size:
                self._drafts[number] = Draft(file.path)
                os.ftruncate(self._drafts[number].fd, size)
                self._drafts[number].reserve()
        for name, shape, dtype in shards:
            own = self._shards.get(name) or self._shards.setdefault(name, Shards(dtype))
            own.add(file.position, number, offsets.get(name, 0), shape)

    def write(self, name: str, position: int, box: Box, data: Array) -> None:
        shards = self._shards[name]
        at = shards.find(position) or 0
        number = shards.files[at]
        file, slot = (
            self._files[number],
            safetensors.Slot(shards.shapes[at], shards.dtype, shards.offsets[at]),
        )
        self.held_bytes -= file.held_bytes
        with explaining("write", file.path):
            if writer := self._writers.get(number):
                writer.store(name, (box, data))
            elif isinstance(extent := safetensors.extent_of(slot), PackedExtent):
                offset, run, left = extent.pack(box, data, self._unpacked.pop((name, position), b""))
                if left:
                    self._unpacked[name, position] = left
                file.write_bytes(offset, run, range(extent.offset, extent.end))
            else:
                file.write_box(extent, box, data.astype(shards.dtype, copy=False))
        self.held_bytes += file.held_bytes

    def settle(self) -> None:
        """Collective. Finish the pages that hold the writes of several ranks."""
        pages.settle(self._context, list(self._files.values()))
        self.held_bytes = 0

    def commit(self) -> None:
        """Collective. After the last `settle`. Returns once every file is in place."""
        outputs, context = self._outputs, self._context
        with propagate_errors(context, "reshard"):
            for file in self._files.values():
                with explaining("write", file.path):
                    file.flush()
            self._sources.require_unchanged()
        drafts = list(self._drafts.values())
        for writer in self._writers.values():
            drafts += filter(None, [writer.seal()])
        with propagate_errors(context, "reshard"):
            self._write_headers()
        # Old and new files never mix: a job that is killed from here on leaves shards missing.
        with propagate_errors(context, "reshard"):
            if len(outputs.files) > 1 or outputs.obsolete:
                _remove(
                    [draft.target for draft in self._documents + drafts]
                    + outputs.obsolete * (context.rank == 0)
                )
        for own in (drafts, self._documents):
            with propagate_errors(context, "reshard"):
                for draft in own:
                    with explaining("write", draft.target):
                        draft.commit()

    def _write_headers(self) -> None:
        """Last, so that not even a draft looks whole before it is."""
        outputs = self._outputs
        for number, draft in self._drafts.items():
            file = outputs.files[number]
            _finish(draft, safetensors.lay_out(file.shards(), outputs.metadata_of(file))[0])
        for path, data in outputs.documents.items() if self._context.rank == 0 else ():
            with explaining("write", path):
                self._documents.append(Draft(path))
            _finish(self._documents[-1], data)

    def discard(self) -> None:
        """Close everything, and remove what is not in place. Not collective."""
        with contextlib.ExitStack() as closing:
            for draft in (*self._drafts.values(), *self._documents):
                closing.callback(draft.discard)
            for writer in self._writers.values():
                closing.callback(writer.discard)
            for file in self._files.values():
                file.close()


def _finish(draft: Draft, start: bytes) -> None:
    with explaining("write", draft.target):
        write_at(draft.fd, 0, memoryview(start))
        os.fsync(draft.fd)


def _make_folders(folder: str) -> None:
    if folder and not os.path.isdir(folder):
        if os.path.isfile(folder):
            raise NotADirectoryError(f"{folder} is a file, not a folder")
        _make_folders(parent := os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        sync_folder(parent or os.curdir)


def _remove(paths: list[str]) -> None:
    folders = set()
    for path in paths:
        with explaining("replace", path), contextlib.suppress(FileNotFoundError):
            os.unlink(path)
            folders.add(os.path.dirname(path) or os.curdir)
    for folder in folders:
        with explaining("write", folder):
            sync_folder(folder)
