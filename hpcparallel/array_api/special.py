"""The ufuncs of `scipy.special`. SciPy looks for them here, since it can't make an array of a tensor."""

import importlib
import inspect
from typing import Any

import numpy as np

from .wrapping import standard


def __getattr__(name: str) -> Any:
    found: Any = (
        None if name.startswith("_") else getattr(importlib.import_module("scipy.special"), name, None)
    )
    # With its array API switch on, SciPy wraps each ufunc in a function that would come back here.
    function = inspect.unwrap(found)
    if not isinstance(function, np.ufunc):
        raise AttributeError(f"scipy.special has no ufunc named {name!r}.")
    return standard(function)
