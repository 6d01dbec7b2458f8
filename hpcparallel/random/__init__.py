"""Random tensors that have the same bits on any layout and rank count.

Element i of a draw, in row-major order, comes from fixed words of one Philox stream (`philox`), by a formula
in `distributions`. So a rank can compute just its shard (`drawing`). `generator` and `legacy` have NumPy's
two interfaces.
"""

from typing import TYPE_CHECKING

import numpy as np

from .. import probes
from .generator import Generator, default_rng, missing
from .legacy import (
    exponential,
    get_state,
    lognormal,
    normal,
    rand,
    randint,
    randn,
    random,
    random_sample,
    seed,
    set_state,
    standard_exponential,
    standard_normal,
    uniform,
)

__all__ = [
    "Generator",
    "default_rng",
    "exponential",
    "get_state",
    "lognormal",
    "normal",
    "rand",
    "randint",
    "randn",
    "random",
    "random_sample",
    "seed",
    "set_state",
    "standard_exponential",
    "standard_normal",
    "uniform",
]

if not TYPE_CHECKING:  # A type checker would conclude that the module has every name.

    def __getattr__(name: str) -> object:
        raise missing("hp.random", np.random, name)


probes.mark(*(globals()[name] for name in __all__))
