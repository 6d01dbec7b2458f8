"""Sorts a window of a block, and leaves the other values on their side of it."""

import contextlib
import importlib
import math
from collections.abc import Callable

import numpy as np

from ..dtypes import Array
from .blocks import Block

_split: Callable[[Array, Array], int | None] | None = None
with contextlib.suppress(ImportError):
    _split = importlib.import_module("._pivoting", __package__).split

_SAMPLED_EVERY = 128


def sort_window(block: Block, start: int, stop: int) -> None:
    """Give `block[start:stop]` the values that a sort would, in linear time. `block` is contiguous."""
    low, high = _narrow(block, start, stop)
    if start > low:
        block[low:high].partition(start - low)
    if stop < high:
        block[start:high].partition(stop - start)
    block[start:stop].sort()


def _narrow(block: Block, start: int, stop: int) -> tuple[int, int]:
    """Split at two sampled values around the window. Return the range that still holds the window."""
    low, high = 0, len(block)
    if not (
        _split and isinstance(block, np.ndarray) and block.dtype.kind in "iuf" and high > _SAMPLED_EVERY**2
    ):
        return low, high
    sample = np.sort(block[::_SAMPLED_EVERY])
    doubt = 2 * math.isqrt(len(sample))  # four standard deviations
    for place in (start // _SAMPLED_EVERY - doubt, stop // _SAMPLED_EVERY + doubt):
        if 0 <= place < len(sample):
            border = low + (_split(block[low:high], sample[place : place + 1]) or 0)
            low, high = (border, high) if border <= start else (low, border if border >= stop else high)
    return low, high
