"""Checks that files fit together, and joins their headers along one dimension."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from ..errors import ArgumentError
from ..layout import Shape
from .headers import PACKING, FileHeader, VariableHeader, from_plain, to_plain

_SEPARATELY = "Open them one by one, and then use xarray.merge or xarray.concat"
_OR_DROP = f"{_SEPARATELY}, or pass drop_variables="


class FilePart(NamedTuple):
    """A file, and how many indices it has along the dimension that joins the files."""

    path: str
    version: int | None
    length: int


def default_split(dataset: Any) -> str | None:
    """Return the first dimension of the largest data variable, but none of length 1 if it has another."""
    if (largest := max(dataset.data_vars.values(), key=lambda each: each.size, default=None)) is None:
        return None
    return next((dim for dim, size in largest.sizes.items() if size > 1), next(iter(largest.dims), None))


def differing_dim(first: Any, second: Any, paths: Sequence[str]) -> str:
    """Return the dimension along which two lazy Datasets follow each other."""
    shared = [name for name in first.coords if name in second.coords and first[name].dims in ((), (name,))]
    differing = [name for name in shared if not first.variables[name].equals(second.variables[name])]
    unlimited = list(first.encoding.get("unlimited_dims", ()))
    for found in ([name for name in differing if name in first.dims], differing, unlimited):
        if len(found) == 1:
            return str(found[0])
        if found:
            break
    reason = f"differ in {differing}" if differing else "have the same coordinates"
    raise ArgumentError(
        f"{paths[0]} and {paths[1]} {reason}.\nName the dimension that joins them with concat_dim=."
    )


def join(headers: list[FileHeader], dim: str | None, is_ordered: bool) -> tuple[FileHeader, list[FilePart]]:
    """Return the header of all files together, and the files in their order."""
    first = headers[0]
    for other in headers[1:]:
        _require_fit(first, other, dim)
    if dim is not None and dim in first.variables and len(headers) > 1 and not is_ordered:
        headers = _by_labels(headers, dim)
    parts = [FilePart(each.path, each.version, each.sizes.get(dim or "", 1)) for each in headers]
    is_new = dim is not None and dim not in first.sizes
    variables = {name: _joined(name, headers, dim, is_new, first) for name in first.variables}
    return headers[0]._replace(variables=variables), parts


def is_joined(variable: VariableHeader, dim: str | None, is_new: bool) -> bool:
    """Return whether each file has its own part of a variable. Otherwise all must have the same values."""
    if is_new:
        return not variable.is_coord or not variable.dims
    return dim in variable.dims


def _misfit(first: FileHeader, other: FileHeader, problem: str, remedy: str = _SEPARATELY) -> ArgumentError:
    return ArgumentError(f"{first.path} and {other.path} don't fit together: {problem}.\n{remedy}.")


def _require_fit(first: FileHeader, other: FileHeader, dim: str | None) -> None:
    if odd := sorted(first.variables.keys() ^ other.variables.keys()):
        owner = first if odd[0] in first.variables else other
        raise _misfit(first, other, f"only {owner.path} has {odd[0]!r}", _OR_DROP)
    is_new = dim not in first.sizes
    for name, one in first.variables.items():
        two = other.variables[name]
        if one.dims != two.dims:
            raise _misfit(first, other, f"{name!r} has the dimensions {one.dims} and {two.dims}")
        for along, *sizes in zip(one.dims, one.shape, two.shape, strict=True):
            if along != dim and sizes[0] != sizes[1]:
                raise _misfit(first, other, f"dimension {along!r} has {sizes[0]} and {sizes[1]} indices")
        if one.meaning != two.meaning or one.is_sharded != two.is_sharded:
            raise _misfit(
                first, other, f"{name!r} holds {one.meaning} in one, and {two.meaning} in the other"
            )
        if one.digest != two.digest and not is_joined(one, dim, is_new):
            raise _misfit(first, other, f"{name!r} differs, and has no dimension {dim!r}", _OR_DROP)


def _by_labels(headers: list[FileHeader], dim: str) -> list[FileHeader]:
    """Put files in the order of their coordinate, which ascends unless it descends within a file."""
    labels = {each.path: from_plain(each.variables[dim].values).ravel() for each in headers}
    filled = [each for each in headers if len(labels[each.path])]
    if any(own.dtype.kind in "SUT" or (own.size and isinstance(own[0], str)) for own in labels.values()):
        return headers  # Names have no order, so that of the files holds.
    descends = any(labels[each.path][0] > labels[each.path][-1] for each in filled)
    filled.sort(key=lambda each: labels[each.path][0], reverse=descends)
    for before, after in itertools.pairwise(filled):
        last, following = labels[before.path][-1], labels[after.path][0]
        if not (last > following if descends else last < following):
            problem = (
                f"they overlap along {dim!r}, where one ends at {last} and the next starts at {following}"
            )
            raise _misfit(before, after, problem, "Leave one out, or pass a list to join them as they are")
    return filled or headers


def _joined(
    name: str, headers: list[FileHeader], dim: str | None, is_new: bool, lead: FileHeader
) -> VariableHeader:
    """Join a variable. Only `lead` has the values that all files share."""
    parts = [each.variables[name] for each in headers]
    result, encoding = parts[0], dict(parts[0].encoding)
    if any(each.packing != result.packing for each in parts):
        # One file's packing may not hold another's values.
        if encoding.keys() & {"scale_factor", "add_offset"}:  # Its valid range is of packed values.
            result = result._replace(
                attrs={key: value for key, value in result.attrs.items() if not key.startswith("valid_")}
            )
        encoding = {key: value for key, value in encoding.items() if key not in PACKING}
    if result.is_sharded:
        dtype = np.result_type(*{dtypes.from_json(each.dtype) for each in parts})
        result = result._replace(dtype=dtypes.to_json(dtype), chunks=_largest_chunk(parts))
    is_shared_scalar = (
        is_new and result.is_coord and name != dim and len({each.digest for each in parts}) == 1
    )
    if dim is None or not is_joined(result, dim, is_new) or is_shared_scalar:
        return result._replace(encoding=encoding, values=lead.variables[name].values)
    dims = (dim, *result.dims) if is_new else result.dims
    axis, shape = dims.index(dim), [1] * is_new + list(result.shape)
    shape[axis] = len(parts) if is_new else sum(each.shape[axis] for each in parts)
    if is_new:
        result = result._replace(
            chunks=result.chunks and (1, *result.chunks), is_coord=result.is_coord or name == dim
        )
    if not result.is_sharded:
        arrays = [from_plain(each.values) for each in parts]
        result = result._replace(
            values=to_plain(np.stack(arrays) if is_new else np.concatenate(arrays, axis), name)
        )
    return result._replace(dims=dims, shape=tuple(shape), encoding=encoding)


def _largest_chunk(parts: list[VariableHeader]) -> Shape | None:
    chunks = [each.chunks for each in parts if each.chunks]
    return tuple(map(max, zip(*chunks, strict=True))) if chunks else None
