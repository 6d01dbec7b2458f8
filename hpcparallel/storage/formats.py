"""Opening a tensor in a file of any format, which the file's suffix names."""

from ..comm import CommContext
from ..errors import UnsupportedError
from . import hdf5_reading, npy
from .paths import PathLike, as_path, suffix_of
from .stored import Stored, TensorInfo


def names_in(path: str) -> list[str]:
    """The names of a file's tensors."""
    if suffix_of(path) == ".safetensors":
        from . import safetensors  # it loads ml_dtypes, which is slow

        return sorted(safetensors.read_header(path).slots)
    return [npy.name_in(path)] if suffix_of(path) == ".npy" else hdf5_reading.names_in(path)


def open_tensor(
    path: str, name: str | None, verify: bool = True, context: CommContext | None = None
) -> Stored:
    """Without a name, the file must have one tensor. A .npy file's answers to any name.

    With a `context`, all its ranks open the tensor, and must `finish` its checker before they use the data.
    """
    if name is not None and not isinstance(name, str):
        raise UnsupportedError(f"A tensor's name is a string, not {name!r}.")
    if suffix_of(path) == ".npy":
        return npy.open_tensor(path)
    if name is None:
        if len(names := names_in(path)) != 1:
            raise hdf5_reading.unknown_name(
                path, f"has {len(names)} tensors, so name the one you mean", names
            )
        name = names[0]
    if suffix_of(path) == ".safetensors":
        from . import safetensors

        if name not in (header := safetensors.read_header(path)).slots:
            raise hdf5_reading.unknown_name(path, f"has no tensor {name!r}", sorted(header.slots))
        return safetensors.open_tensor(path, name, header)
    return hdf5_reading.Hdf5Tensor(path, name, verify, context)


def info(path: PathLike, name: str | None = None) -> TensorInfo:
    """A stored tensor's shape, dtype, chunks and attributes. It reads no data, and needs no MPI."""
    with open_tensor(as_path(path), name, verify=False) as stored:
        return stored.info()
