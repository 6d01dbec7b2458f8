"""`open_dataset`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from ..comm import Group, as_group, deliver, guard_collective, propagate_errors
from ..errors import ArgumentError, UnsupportedError
from ..layout.planner.costs import check_max_buffer
from ..storage.filesystem.paths import PathLike
from . import headers
from .files import DatasetFiles, as_paths, check_options, expand, import_xarray
from .headers import FileHeader
from .joining import FilePart, default_split, differing_dim, is_joined, join
from .reading import read_shards

if TYPE_CHECKING:
    import xarray


def open_dataset(
    paths: PathLike | Iterable[PathLike],
    split: str | None = None,
    concat_dim: str | None = None,
    *,
    variables: str | Iterable[str] | None = None,
    subgroup: str | None = None,
    verify: bool = True,
    group: Group | None = None,
    device: str = "cpu",
    max_buffer: int | None = None,
    **options: Any,
) -> xarray.Dataset:
    """Read netCDF files or Zarr stores into an xarray Dataset whose data is sharded.

    Collective. Needs the xarray extra, and for Zarr the zarr extra. The values are read at once, and decoded
    as xarray does.

    Parameters
    ----------
    paths : str, os.PathLike or list
        A path, a pattern such as "sst_*.nc", a folder of *.nc files, or a list. A list is joined in its
        order. Other files are joined in the order of their coordinate, and must not overlap.
    split : str, optional
        The dimension to cut. The default is the first of the largest variable, of those longer than 1.
    concat_dim : str, optional
        The dimension that joins the files, which may be a new one. The default is the one whose coordinate
        differs between the first two.
    variables : str or list of str, optional
        The data variables to read. The default is all.
    subgroup : str, optional
        The group within the files, such as "forecast/surface".
    verify : bool
        Whether a chunk that is missing from a Zarr store of hpcparallel's is an error.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.
    device : str
        Where to put the shards.
    max_buffer : int, optional
        About how many bytes a rank may hold beside its shards and the library's cache. The default is 32 MiB.
        A rank always holds at least one chunk.
    **options
        xarray's options for decoding, such as `decode_times` and `drop_variables`.

    Returns
    -------
    xarray.Dataset
        A data variable that has the dimension `split` holds a ShardedTensor. Coordinates and the other
        variables are NumPy arrays on every rank.

    Examples
    --------
    >>> import xarray
    >>> hp.save_dataset(xarray.Dataset({"sst": (("time", "lat"), np.ones((3, 4)))}), "sst.nc")
    >>> hp.open_dataset("sst.nc", split="lat").sst.data.local.shape
    (3, 2)
    """
    if isinstance(group, str):
        raise UnsupportedError(f"group= names the ranks that take part. Did you mean subgroup={group!r}?")
    group = as_group(group)
    context = group.context
    with contextlib.ExitStack() as stack, guard_collective(context, "open_dataset"):
        with propagate_errors(context, "open_dataset") as agreement:
            (given, is_ordered), max_buffer = as_paths(paths), check_max_buffer(max_buffer, 1)
            for name, value in {"split": split, "concat_dim": concat_dim, "subgroup": subgroup}.items():
                if not isinstance(value, str | None):
                    raise UnsupportedError(f"{name}= takes one name, not {value!r}.")
            check_options(options)
            wanted = (
                None if variables is None else [variables] if isinstance(variables, str) else list(variables)
            )
            files = DatasetFiles(wanted, subgroup, verify, options)
            stack.callback(files.close)
            agreement.update(
                first=given[0], all=xxhash.xxh3_64_hexdigest(ascii(given).encode()), max_buffer=max_buffer
            )
            agreement.update(
                split=split, concat_dim=concat_dim, variables=wanted and tuple(wanted), subgroup=subgroup
            )
            agreement.update(options=tuple((key, _comparable(options[key])) for key in sorted(options)))
        with propagate_errors(context, "open_dataset"):
            survey = _survey(files, given, split, concat_dim) if group.rank == 0 else None
        found, split, concat_dim = group.broadcast(survey)
        header, parts = _joined_header(files, found, split, concat_dim, is_ordered, group)
        data = (
            read_shards(files, header, parts, split, concat_dim, group, device, max_buffer) if split else {}
        )
        with propagate_errors(context, "open_dataset"):
            return _assemble(header, data)


def _comparable(option: Any) -> str:
    """Return text that is the same on ranks that pass the same option. A coder's repr has its address."""
    return repr(sorted(option) if isinstance(option, set) else getattr(option, "__dict__", option))


def _survey(
    files: DatasetFiles, given: list[str], split: str | None, concat_dim: str | None
) -> tuple[list[str], str | None, str | None]:
    """Return the files, and the two dimensions with their defaults filled in."""
    paths = [path for pattern in given for path in expand(pattern)]
    with files.open(paths[0]) as first:
        if concat_dim is None and len(paths) > 1:
            with files.open(paths[1]) as second:
                concat_dim = differing_dim(first, second, paths)
        if split is None:
            return paths, default_split(first), concat_dim
        if split not in first.dims and split != concat_dim:
            raise ArgumentError(
                f"split={split!r} is no dimension of {paths[0]}.\nIt has {dict(first.sizes)}."
            )
    return paths, split, concat_dim


def _joined_header(
    files: DatasetFiles, paths: list[str], split: str | None, dim: str | None, is_ordered: bool, group: Group
) -> tuple[FileHeader, list[FilePart]]:
    """Have each rank read its share of the headers, and rank 0 join them. Collective."""
    context, own = group.context, []
    with propagate_errors(context, "open_dataset"):
        for number in range(*(-(-len(paths) * rank // group.size) for rank in (group.rank, group.rank + 1))):
            with files.open(path := paths[number]) as dataset:
                header = headers.describe(dataset, path, files.version(path), split, dim)
            own.append(headers.to_bytes(header if number == 0 else _without_repeats(header, dim)))
        parcel = headers.to_bytes(own)
    told, joined = deliver(context, {0: parcel} if own else {}), None
    with propagate_errors(context, "open_dataset"):
        if group.rank == 0:
            found = [
                headers.as_header(headers.from_bytes(each))
                for rank in sorted(told)
                for each in headers.from_bytes(told[rank])
            ]
            joined = join(found, dim, is_ordered)
    header, parts = group.broadcast(joined)
    return headers.as_header(header), [FilePart(*part) for part in parts]


def _without_repeats(header: FileHeader, dim: str | None) -> FileHeader:
    """Drop the values that must equal the first file's, for which their hashes stand."""
    is_new = dim not in header.sizes
    return header._replace(
        variables={
            name: each if is_joined(each, dim, is_new) else each._replace(values=None)
            for name, each in header.variables.items()
        }
    )


def _assemble(header: FileHeader, data: dict[str, Any]) -> xarray.Dataset:
    library = import_xarray("open_dataset")
    coords: dict[str, Any] = {}
    data_vars: dict[str, Any] = {}
    for name, each in header.variables.items():
        encoding = {**each.encoding, "original_shape": each.shape}
        if "dtype" in encoding:
            stored, labels = encoding["dtype"]
            encoding["dtype"] = np.dtype(stored, metadata=labels) if labels else np.dtype(stored)
        values = data[name] if name in data else headers.from_plain(each.values)
        (coords if each.is_coord else data_vars)[name] = library.Variable(
            each.dims, values, each.attrs, encoding
        )
    dataset: xarray.Dataset = library.Dataset(data_vars, coords, header.attrs)
    dataset.encoding = {"unlimited_dims": set(header.unlimited)}
    return dataset
