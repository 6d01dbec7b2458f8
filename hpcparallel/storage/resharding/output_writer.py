"""Writes the output files. They stay hidden until all of them are whole and durable."""

import contextlib
import itertools
import os
import shutil

from ...comm import CommContext, allgather_json, broadcast_json, guard_collective, propagate_errors
from ...dtypes import Array
from ...errors import UnsupportedError
from ...layout.placement import Box
from ..filesystem import pages
from ..filesystem.atomic import AtomicFile, make_folders, sync_folder
from ..filesystem.extents import write_at
from ..filesystem.paths import translate_os_errors
from ..formats import format_by_name
from ..formats.writer import FileContents, TensorEntry, TensorWriter
from .output_plan import OutputFile, OutputPlan, shape_at
from .source_files import SourceFiles


class OutputWriter:
    """The writers of all output files. Any rank writes to any file, and the ranks share out the headers.

    The constructor raises if a file's format can't hold its shards. It does no I/O, and is not collective.
    After `start`, call `discard` whatever happens.
    """

    def __init__(self, outputs: OutputPlan, sources: SourceFiles, context: CommContext) -> None:
        self._outputs, self._sources, self._context = outputs, sources, context
        self._writers = [self._make_writer(number, file) for number, file in enumerate(outputs.files)]
        self._documents: list[AtomicFile] = []
        # A position has one file, unless it is a folder whose tensors are spread over several.
        self._first_at: dict[int, TensorWriter] = {}
        self._others: dict[tuple[str, int], TensorWriter] = {}
        for file, writer in zip(outputs.files, self._writers, strict=True):
            if self._first_at.setdefault(file.position, writer) is not writer:
                self._others.update(((tensor.name, file.position), writer) for tensor in file.tensors)
        self._names = {t.name: t.target_name for file in outputs.files for t in file.tensors}
        self.held_bytes = 0
        """Roughly how many bytes wait for `settle`."""

    def _make_writer(self, number: int, file: OutputFile) -> TensorWriter:
        file_format, sources = format_by_name(file.path), self._sources
        if odd := [t.name for t in file.tensors if not file_format.keeps_name(t.target_name)]:
            raise UnsupportedError(f"{file_format.name} would change the name {odd[0]!r}. Write safetensors.")
        entries = [
            TensorEntry(t.target_name, shape_at(t, file.position), t.dtype, None, attrs)
            for t in file.tensors
            for attrs in [sources.tensors[t.source_name].attrs]
        ]
        contents = FileContents(entries, sources.metadata)
        assert issubclass(file_format.writer, TensorWriter), "a format with a suffix writes one file"
        return file_format.writer(self._context, file.path, contents, number % self._context.size)

    def start(self) -> None:
        """Create the hidden files. Collective."""
        context, own = self._context, []
        with propagate_errors(context, "reshard"):
            for number, writer in enumerate(self._writers):
                with translate_os_errors("write", writer.path):
                    if writer.header_rank == context.rank:
                        make_folders(os.path.dirname(writer.path))
                        own.append((number, writer.create(reserve=True)))
                    writer.expect_all()
        # Rank 0 may have far more to tell than the others, and an allgather pads every value to the longest.
        told = [broadcast_json(context, own), *allgather_json(context, own if context.rank else [])]
        page_bytes = pages.page_size(context)
        for number, created in itertools.chain.from_iterable(told):
            self._writers[number].attach(created, page_bytes)

    def write(self, name: str, position: int, box: Box, data: Array) -> None:
        writer = self._others.get((name, position)) or self._first_at[position]
        self.held_bytes -= writer.file.held_bytes
        with translate_os_errors("write", writer.path):
            writer.store(self._names[name], (box, data))
        self.held_bytes += writer.file.held_bytes

    def settle(self) -> None:
        """Finish the pages that hold the writes of several ranks. Collective."""
        pages.settle(self._context, [writer.file for writer in self._writers])
        self.held_bytes = 0

    def commit(self) -> None:
        """Put every file in place, after the last `settle`. Collective."""
        outputs, context = self._outputs, self._context
        with propagate_errors(context, "reshard"):
            for writer in self._writers:
                with translate_os_errors("write", writer.path):
                    writer.file.flush()
            self._sources.require_unchanged()
        with guard_collective(context, "reshard"):
            for writer in self._writers:
                writer.finish_data()
        with propagate_errors(context, "reshard"):
            self._write_headers()
        shards = [writer.atomic for writer in self._writers if writer.atomic]
        # Old and new files must never mix. A job that is killed from here on leaves shards missing.
        with propagate_errors(context, "reshard"):
            if len(outputs.files) > 1 or outputs.obsolete:
                obsolete = outputs.obsolete if context.rank == 0 else []
                _remove([file.target for file in self._documents + shards] + obsolete)
        for files in (shards, self._documents):
            with propagate_errors(context, "reshard"):
                for file in files:
                    with translate_os_errors("write", file.target):
                        file.commit()

    def _write_headers(self) -> None:
        """Write the headers and the documents, and make them durable before any old file is removed."""
        for writer in self._writers:
            if writer.atomic:
                with translate_os_errors("write", writer.path):
                    writer.write_header(writer.atomic.fd)
                    os.fsync(writer.atomic.fd)
        for path, data in self._outputs.documents.items() if self._context.rank == 0 else ():
            with translate_os_errors("write", path):
                self._documents.append(document := AtomicFile(path))
                write_at(document.fd, 0, memoryview(data))
                os.fsync(document.fd)
        for path, source in self._outputs.copies.items() if self._context.rank == 0 else ():
            with translate_os_errors(f"copy {source} to", path), open(source, "rb") as original:
                make_folders(os.path.dirname(path))
                self._documents.append(document := AtomicFile(path))
                with open(document.fd, "wb", closefd=False) as copy:
                    shutil.copyfileobj(original, copy)
                os.fsync(document.fd)

    def discard(self) -> None:
        """Close everything, and remove the files that are not in place. Not collective."""
        with contextlib.ExitStack() as closing:
            for document in self._documents:
                closing.callback(document.discard)
            for writer in self._writers:
                closing.callback(writer.discard)


def _remove(paths: list[str]) -> None:
    folders = set()
    for path in paths:
        with translate_os_errors("replace", path), contextlib.suppress(FileNotFoundError):
            os.unlink(path)
            folders.add(os.path.dirname(path) or os.curdir)
    for folder in folders:
        with translate_os_errors("write", folder):
            sync_folder(folder)
