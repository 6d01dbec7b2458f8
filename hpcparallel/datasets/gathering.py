"""`gather_dataset`."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

from ..comm import as_group
from ..errors import UnsupportedError
from ..tensor import ShardedTensor
from .files import import_xarray

Labelled = TypeVar("Labelled")


def gather_dataset(dataset: Labelled, root: int | None = None) -> Labelled | None:
    """Return a Dataset or DataArray with NumPy arrays in place of its tensors, as for plotting.

    Collective, if it holds a tensor. The whole must fit in one rank's memory.

    Parameters
    ----------
    dataset : xarray.Dataset or xarray.DataArray
        It is left as it is.
    root : int, optional
        The only rank that gets the values. By default every rank gets them.

    Returns
    -------
    xarray.Dataset, xarray.DataArray or None
        None on the ranks other than `root`.

    Examples
    --------
    >>> import xarray
    >>> t = hp.distribute(np.arange(4), hp.Layout(world.mesh("x"), "x"))
    >>> hp.gather_dataset(xarray.DataArray(t, dims="lat")).values
    array([0, 1, 2, 3])
    """
    result: Any = require_labelled(dataset, "gather_dataset").copy(deep=False)
    variables = variables_of(result)
    sharded = [variables[name] for name in in_order(variables) if is_sharded(variables[name])]
    group = sharded[0].data.group if sharded else None
    for variable in sharded:
        if (whole := variable.data.gather(root)) is not None:
            variable.data = whole
    return result if root is None or as_group(group).rank == root else None


def require_labelled(dataset: Any, call: str) -> Any:
    xarray = import_xarray(call)
    if not isinstance(dataset, xarray.Dataset | xarray.DataArray):
        raise UnsupportedError(
            f"{call} takes an xarray Dataset or DataArray first, not a {type(dataset).__name__}."
        )
    return dataset


def variables_of(dataset: Any) -> Mapping[Any, Any]:
    """Return the variables of a Dataset or a DataArray, and none for anything else."""
    if hasattr(type(dataset), "variable"):
        return {**dataset.coords.variables, None: dataset.variable}
    return getattr(dataset, "variables", {})


def is_sharded(variable: Any) -> bool:
    # Asking a lazy variable for `.data` would read it.
    return isinstance(getattr(variable, "_data", None), ShardedTensor)


def in_order(names: Iterable[Hashable]) -> list[Any]:
    """Sort names, since xarray's order may follow hashes, which differ between ranks."""
    return sorted(names, key=str)
