"""What the rest of the package needs to know about a file format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ...comm import CommContext
from ...dtypes import DType
from ...layout import Shape
from ..filesystem.paths import FileVersion
from .reader import TensorReader
from .writer import BatchWriter


class ListedTensor(NamedTuple):
    """A tensor as a file's header lists it."""

    name: str
    shape: Shape
    dtype: DType
    attrs: Mapping[str, Any]
    offset: int | None
    """Where its bytes start, if `extent_at` can read them with nothing to check."""
    open: Callable[[], TensorReader] | None = None
    """Opens it without reading the header again."""


class FileIndex(NamedTuple):
    """A file's tensors and attributes. `digest` is equal on ranks that see the same header."""

    tensors: Iterable[ListedTensor]
    attrs: Mapping[str, Any]
    digest: str
    versions: Mapping[str, FileVersion] | None = None
    """The files that hold it all, as they were before they were read, if it may have more than one."""
    caution: str = ""
    """What the user should check, because the files can't show it."""
    is_partial: bool = False
    """Whether the file says that it has only chunks of its tensors. `caution` then says so."""


class FileFormat(ABC):
    """A file format. List an instance in `FORMATS` to register it."""

    name: str
    suffixes: tuple[str, ...] = ()
    """In lower case, with the dot."""
    writer: type[BatchWriter]
    """A format that is only read has none."""
    has_names = True
    """If false, a file holds one tensor, which opens under any name."""
    can_save = True
    """If false, only `reshard` writes it."""

    def recognizes(self, path: str) -> bool:
        """Return whether the file or folder at `path` has this format, whatever its name. Never raise."""
        return False

    @abstractmethod
    def list_tensors(self, path: str) -> list[str]:
        """Return the names of the file's tensors."""

    @abstractmethod
    def open(self, path: str, name: str, verify: bool, context: CommContext | None) -> TensorReader:
        """Open a tensor. `verify` and `context` matter only to a format that has checksums."""

    def decoded(self, stored: TensorReader, path: str) -> TensorReader:
        """Return a reader that unpacks the values, and gives NaN for fill values. It closes `stored`."""
        return stored

    def read_index(self, path: str) -> FileIndex:
        """Describe all of the file's tensors. Override this if one read of the header can do that."""
        tensors, attrs = [], {}
        for name in self.list_tensors(path):
            with self.open(path, name, False, None) as reader:
                found = reader.info()
            tensors.append(ListedTensor(name, found.shape, found.dtype, found.attrs, None))
            attrs = found.file_attrs
        return FileIndex(tensors, attrs, ascii([tensor[:3] for tensor in tensors]))

    def keeps_name(self, name: str) -> bool:
        """Return whether a tensor that is written under `name` is listed under that same name."""
        return self.has_names
