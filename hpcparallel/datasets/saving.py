"""`save_dataset`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..comm import Group, guard_collective, propagate_errors
from ..errors import ArgumentError, UnsupportedError
from ..layout.planner.costs import check_max_buffer
from ..storage.filesystem.paths import PathLike, as_path, suffix_of
from ..storage.formats.foreign import FOREIGN_SUFFIXES
from ..storage.formats.zarr import is_named_zarr
from ..storage.writing import as_mapping, as_sharded, group_to_write, write_tensor
from ..tensor import ShardedTensor
from ..tensor.lost_writes import warn_user
from ..tensor.primitives.operands import SMALL_BYTES
from .encoding import Skeleton, VariableEncoder, require_fit, translate_xarray_errors
from .gathering import in_order, is_sharded, require_labelled, variables_of
from .writers import NetcdfWriter, ZarrDatasetWriter

if TYPE_CHECKING:
    import xarray

_UNNAMED = "__xarray_dataarray_variable__"  # xarray's own name for it, which its open_dataarray removes


def save_dataset(
    dataset: xarray.Dataset | xarray.DataArray,
    path: PathLike,
    *,
    encoding: Mapping[str, Mapping[str, Any]] | None = None,
    group: Group | None = None,
    max_buffer: int | None = None,
) -> None:
    """Write an xarray Dataset or DataArray from all ranks, as netCDF-4 or Zarr.

    Collective. Needs the xarray extra, and for Zarr the zarr extra. The file is replaced atomically, and is
    durable when the call returns.

    Parameters
    ----------
    dataset : xarray.Dataset or xarray.DataArray
        Its NumPy variables must be equal on all ranks. The attributes of rank 0 are stored.
    path : str or os.PathLike
        A path that ends in .zarr gets Zarr, version 3. Any other gets netCDF-4.
    encoding : dict of dict, optional
        xarray's encoding for each named variable, in place of its own, as in `{"sst": {"zlib": True}}`.
    group : Group, optional
        The ranks that take part. The default is the tensors' group.
    max_buffer : int, optional
        About how many bytes a rank may hold beside its shards. The default is 32 MiB. A rank always holds at
        least one chunk.

    Examples
    --------
    >>> import xarray
    >>> t = hp.distribute(np.arange(4.0), hp.Layout(world.mesh("x"), "x"))
    >>> hp.save_dataset(xarray.Dataset({"depth": ("station", t)}), "depths.nc")
    >>> xarray.load_dataset("depths.nc").depth.values
    array([0., 1., 2., 3.])
    """
    group = group_to_write(group, _values_of(dataset))
    context = group.context
    with propagate_errors(context, "save_dataset") as agreement:
        encoding = as_mapping(encoding, "encoding")
        whole = _as_dataset(require_labelled(dataset, "save_dataset"), encoding)
        path, max_buffer = as_path(path), check_max_buffer(max_buffer, 16)
        if (suffix := suffix_of(path)) in (*FOREIGN_SUFFIXES, ".npy", ".safetensors"):
            warn_user(
                f"{path} is written as netCDF-4, so programs that expect a {suffix} file won't open it."
            )
        tensors = {}
        for name in in_order(whole.variables):
            if is_sharded(variable := whole.variables[name]):
                tensors[name] = as_sharded(name, variable.data, group, agreement)
            elif (values := variable.load().to_numpy()).dtype.kind not in "OT":
                as_sharded(name, values, group, agreement)
        agreement.update(path=os.path.normpath(path), max_buffer=max_buffer)
    with guard_collective(context, "save_dataset"):
        for name in _to_gather(whole, tensors):
            whole.variables[name].data = tensors.pop(name).gather()
        with propagate_errors(context, "save_dataset") as agreement, translate_xarray_errors(path):
            encoders = _put_placeholders(whole, tensors)
            kind = ZarrDatasetWriter if is_named_zarr(path) else NetcdfWriter
            writer = kind(
                context, path, Skeleton(whole, encoding), [each.entry for each in encoders.values()]
            )
            agreement.update(encodings=tuple(encoder.signature for encoder in encoders.values()))
    try:
        with guard_collective(context, "save_dataset"):
            writer.start(reserve=False)
            for name, tensor in tensors.items():
                write_tensor(
                    writer, encoders[name].entry, tensor, (0,) * tensor.ndim, max_buffer, encoders[name]
                )
            writer.commit()
    finally:
        writer.discard()


def _to_gather(dataset: Any, tensors: Mapping[str, ShardedTensor]) -> list[str]:
    """Return the tensors that xarray is to write whole.

    It gives a time's bounds the units of that time, and turns text into netCDF's kinds of it.
    """
    bounds = [(each.encoding | each.attrs).get("bounds") for each in dataset.variables.values()]
    return [
        name
        for name, t in tensors.items()
        if t.nbytes <= SMALL_BYTES or t.dtype.kind in "SU" or (t.dtype.kind == "M" and name in bounds)
    ]


def _put_placeholders(dataset: Any, tensors: Mapping[str, ShardedTensor]) -> dict[str, VariableEncoder]:
    """Put placeholders in place of the tensors, and return their encoders. Check the other variables."""
    encoders = {}
    for name in in_order(dataset.variables):
        variable = dataset.variables[name]
        if name in tensors:
            encoders[name] = VariableEncoder(name, variable)
            made = encoders[name].placeholder()
            variable.data, variable.attrs, variable.encoding = made.data, made.attrs, made.encoding
        elif variable.dtype.kind in "iuf":
            require_fit(name, variable.to_numpy(), variable.attrs, variable.encoding)
    return encoders


def _values_of(dataset: Any) -> dict[Any, Any]:
    return {name: each.data for name, each in variables_of(dataset).items() if is_sharded(each)}


def _as_dataset(given: Any, encoding: Mapping[str, Any]) -> Any:
    """Return a Dataset that shares only its values with the user's, with the given encodings."""
    if hasattr(type(given), "variable"):
        if given.name is None or given.name in given.coords or given.name in given.dims:
            named = {} if given.name is None else {"__xarray_dataarray_name__": given.name}
            given = given.to_dataset(name=_UNNAMED).assign_attrs(named)
        else:
            given = given.to_dataset()
    dataset = given.copy(deep=False)
    if odd := [
        name for name in dataset.variables if not isinstance(name, str) or not name or {*name} & {*"/\\"}
    ]:
        raise UnsupportedError(
            f"{odd[0]!r} can't name a variable in a file. Rename it to a string without slashes."
        )
    for name, own in encoding.items():
        if name not in dataset.variables:
            raise ArgumentError(f"encoding names {name!r}, but the variables are {list(dataset.variables)}.")
        dataset.variables[name].encoding = dict(as_mapping(own, f"encoding[{name!r}]"))
    return dataset
