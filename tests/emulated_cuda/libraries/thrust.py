"""Thrust's sorts, by NumPy."""

import numpy as np

from ..memory import view
from .calls import queued

available = True

_SORTABLE = "?bBhHiIlLqQefdFD"


def sort(dtype, data, keys, shape, descending=False):
    _require_sortable(dtype, NotImplementedError)
    _sort(dtype, data, tuple(shape), descending)


def argsort(dtype, indices, data, keys, shape, descending=False):
    _require_sortable(dtype, NotImplementedError)
    _argsort(dtype, indices, data, tuple(shape), descending)


def lexsort(dtype, indices, keys, count, size):
    _require_sortable(dtype, TypeError)
    _lexsort(dtype, indices, keys, count, size)


def _require_sortable(dtype, error):
    if np.dtype(dtype).char not in _SORTABLE:
        raise error(f"Sorting arrays with dtype '{dtype}' is not supported")


def _order(values, descending):
    """Return the stable order along the last axis. NaNs come last in both directions."""
    if descending:
        values = -values if values.dtype.kind in "fc" else ~values
    return values.argsort(kind="stable")


@queued
def _sort(dtype, data, shape, descending):
    values = view(data, shape, dtype)
    values[...] = np.take_along_axis(values, _order(values, descending), -1)


@queued
def _argsort(dtype, indices, data, shape, descending):
    view(indices, shape, np.intp)[...] = _order(view(data, shape, dtype), descending)


@queued
def _lexsort(dtype, indices, keys, count, size):
    view(indices, (size,), np.intp)[...] = np.lexsort(view(keys, (count, size), dtype))
