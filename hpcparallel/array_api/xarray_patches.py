"""Replaces the few functions of xarray that can't work on a tensor, and that it offers no hook for.

They are installed when xarray first gets a tensor. For any other data, each calls xarray's own function.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..errors import UnsupportedError
from ..tensor import ShardedTensor
from ..tensor.primitives.lanes import has_room, whole_along
from ..tensor.primitives.operands import as_tensor, is_small, spread_if_growing, tensors_in, whole_value
from ..tensor.primitives.slices import index_along
from ..tensor.sharded import in_layout
from .cutting import cut_before_growing, cut_if_large
from .wrapping import standard


@functools.cache
def install() -> None:
    from xarray import DataArray, Dataset, Variable, where
    from xarray.core import duck_array_ops, indexing, nputils, variable

    # For an array with a namespace, xarray refuses pointwise indices, assigns to several lists of indices as
    # if they were pointwise, and takes a slice of each dimension in turn, which for a tensor is a copy.
    for name, ours in {
        "__getitem__": _read_outer,
        "_oindex_get": _read_outer,
        "_vindex_get": _read_pointwise,
        "_oindex_set": _as_for_numpy("_oindex_set"),
        "_vindex_set": _as_for_numpy("_vindex_set"),
    }.items():
        _patch(indexing.ArrayApiIndexingAdapter, name, ours, lambda given: [given[0].array])
    # These hand the values to pandas.
    _patch(nputils, "nanfirst", functools.partial(_outermost_value, False))
    _patch(nputils, "nanlast", functools.partial(_outermost_value, True))
    _patch(duck_array_ops, "pandas_isnull", lambda _, t: t != t)
    _patch(Dataset, "_isel_fancy", _select, _indexers)
    # This knows only NumPy's 0-d arrays as integers.
    _patch(Variable, "_broadcast_indexes", _with_integers, _indexers)
    # These would make tensors on the world and the CPU, cut along dimension 0, wherever the data is.
    _patch(duck_array_ops, "as_shared_dtype", lambda usual, values, xp=None: usual(values, xp=np))
    for module in (variable, sys.modules[where.__module__]):  # The second has moved between versions.
        _patch(module, "to_like_array", _placed_like, lambda given: given[1:])
    # The standard's clip keeps the dtype, so it would round the bounds where xarray promotes the values.
    _patch(duck_array_ops, "clip", lambda _, t, min=None, max=None: np.clip(t, min, max))
    # A small series times a small map would be whole on every rank, however large.
    _patch(variable, "_broadcast_compat_data", _for_operator)
    # If opt_einsum is installed, this goes round the namespace, and a sum along the cut would stay whole.
    _patch(duck_array_ops, "einsum", lambda _, *given, **options: standard(np.einsum)(*given, **options))
    # These would fail only after they had emptied an existing file.
    for kind, name in itertools.product((Dataset, DataArray), ("to_netcdf", "to_zarr")):
        _patch(kind, name, _refuse_to_write, _variables)


def _patch(owner: Any, name: str, ours: Callable[..., Any], operands: Callable[[Any], Any] = iter) -> None:
    """Divert calls to `ours`, which also gets the usual function, if there is a tensor among the operands.

    `operands` finds those in the positional arguments.
    """
    if (usual := getattr(owner, name, None)) is None:
        return

    @functools.wraps(usual)
    def call(*arguments: Any, **options: Any) -> Any:
        if next(tensors_in(map(_data_of, operands(arguments))), None) is None:
            return usual(*arguments, **options)
        return ours(usual, *arguments, **options)

    setattr(owner, name, call)


def _data_of(value: Any) -> Any:
    # Unlike `data`, this loads nothing from a file.
    return getattr(getattr(value, "_variable", value), "_data", value)


def _indexers(arguments: tuple[Any, ...]) -> list[Any]:
    """Return the entries of a method's first argument, if that is a tuple or a mapping of indexers."""
    key = arguments[1] if arguments[1:] else ()
    entries = key.values() if isinstance(key, dict) else key if isinstance(key, tuple) else ()
    return [entry for entry in entries if not isinstance(entry, list)]


def _variables(arguments: tuple[Any, ...]) -> list[Any]:
    """Return the variables of a method's Dataset or DataArray, but for the 0-d ones, which convert."""
    labelled = arguments[0]
    own = [labelled.variable] if hasattr(type(labelled), "variable") else labelled.variables.values()
    return [each for each in (*own, *labelled.coords.variables.values()) if each.ndim]


def _refuse_to_write(usual: Any, *arguments: Any, **options: Any) -> NoReturn:
    raise UnsupportedError(
        f"{usual.__name__} writes from one process, but this data is sharded.\n"
        "Call hp.save_dataset(dataset, path) on every rank."
    )


def _read_outer(usual: Any, adapter: Any, indexer: Any) -> Any:
    """Apply each entry of an index to its own dimension. An index of everything copies nothing."""
    result, key = adapter.array, indexer.tuple
    basic = tuple(slice(None) if np.ndim(entry) else entry for entry in key)
    if not all(_takes_all(entry, n) for entry, n in zip(basic, result.shape, strict=False)):
        result = result[(*basic, ...)]
    kept = [entry for entry in key if isinstance(entry, slice) or np.ndim(entry)]
    lists = {dim: entry for dim, entry in enumerate(kept) if np.ndim(entry)}
    for dim in sorted(lists, key=lambda dim: len(lists[dim]) / max(1, result.shape[dim])):
        size = len(lists[dim]) * math.prod(result.shape[:dim] + result.shape[dim + 1 :])
        result = spread_if_growing(result, size)
        if size > result.size and has_room(result, (dim,)):  # Or else each rank might fetch all of it.
            result = in_layout(result, whole_along(result.layout, result.shape, (dim,)))
        result = result[index_along(dim, lists[dim])]
    return cut_if_large(result, [adapter.array])


def _takes_all(entry: Any, extent: int) -> bool:
    return isinstance(entry, slice) and range(extent)[entry] == range(extent)


def _read_pointwise(usual: Any, adapter: Any, indexer: Any) -> Any:
    t, key = adapter.array, indexer.tuple
    lengths = [len(range(n)[each]) for each, n in zip(key, t.shape, strict=True) if isinstance(each, slice)]
    points = np.broadcast_shapes(*(each.shape for each in key if not isinstance(each, slice)))
    source = type(adapter)(spread_if_growing(t, math.prod([*lengths, *points])))
    return cut_if_large(_as_for_numpy("_vindex_get")(usual, source, indexer), [t])


def _as_for_numpy(name: str) -> Callable[..., Any]:
    """Return a method of the adapter that xarray has for arrays that index as NumPy's do."""
    from xarray.core.indexing import NdArrayLikeIndexingAdapter

    def call(usual: Any, adapter: Any, *arguments: Any) -> Any:
        plain = NdArrayLikeIndexingAdapter(adapter.array)  # type: ignore[no-untyped-call]
        return getattr(plain, name)(*arguments)

    return call


def _outermost_value(is_last: bool, usual: Any, t: Any, axis: Any, keepdims: bool = False) -> Any:
    """Return the first or the last value of each lane that is not missing."""
    (dim,) = axis if isinstance(axis, tuple) else (axis,)
    present = t == t
    places = np.argmax(np.flip(present, dim) if is_last else present, dim, keepdims=True)
    found = np.take_along_axis(t, t.shape[dim] - 1 - places if is_last else places, dim)
    return cut_if_large(found if keepdims else np.squeeze(found, dim), [t])


def _for_operator(usual: Any, first: Any, second: Any) -> tuple[Any, ...]:
    *pair, dims = usual(first, second)
    size = math.prod(np.broadcast_shapes(*map(np.shape, pair)))
    return *cut_before_growing(pair, size), dims


def _select(usual: Any, dataset: Any, indexers: Any, **options: Any) -> Any:
    """Gather the indexers that are small, or are masks of a coordinate, which each rank has whole anyway."""

    def for_coordinates(dim: Any, indexer: Any) -> Any:
        t = _data_of(indexer)
        if isinstance(t, ShardedTensor) and (is_small(t) or (t.dtype == bool and dim in dataset.coords)):
            return whole_value(t) if t is indexer else indexer.copy(deep=False, data=whole_value(t))
        return indexer

    return usual(dataset, {dim: for_coordinates(dim, each) for dim, each in indexers.items()}, **options)


def _with_integers(usual: Any, variable: Any, key: Any) -> Any:
    def plain(entry: Any) -> Any:
        t = _data_of(entry)
        return whole_value(t) if isinstance(t, ShardedTensor) and not t.ndim else entry

    if isinstance(key, dict):
        return usual(variable, {dim: plain(entry) for dim, entry in key.items()})
    return usual(variable, tuple(map(plain, key)))


def _placed_like(usual: Any, array: Any, like: ShardedTensor) -> Any:
    return np.full_like(like, array, array.dtype) if array.shape == like.shape else as_tensor(array, like)
