"""The functions of NumPy's older interface, which share one generator."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from ..comm import Group
from ..layout import Layout
from ..tensor.primitives.operands import TensorOrScalar
from . import distributions
from .drawing import group_of
from .generator import Generator, Size, default_rng, described

_shared: Generator | None = None


def _generator(group: Group | None, *parameters: Any) -> Generator:
    """Return the shared generator. Without a seed so far, the ranks of this call agree on one."""
    if _shared is None:
        seed(group=group_of(group, parameters, None))
    assert _shared is not None
    return _shared


def seed(seed: Any = None, *, group: Group | None = None) -> None:
    """Restart the generator that the functions of `hp.random` share.

    Collective only without a seed.

    Parameters
    ----------
    seed : int or sequence of int, optional
        It must be the same on all ranks. Without it, all ranks get one from the first rank's system.
    group : Group, optional
        The ranks that get that seed. The default is `hp.world()`.
    """
    global _shared
    _shared = Generator(default_rng(seed, group=group).bit_generator)


def get_state() -> dict[str, Any]:
    """Return the state of the shared generator, as plain values.

    Collective only if nothing has been seeded or drawn yet.

    Returns
    -------
    dict
    """
    return _generator(None).bit_generator.state


def set_state(state: dict[str, Any]) -> None:
    """Make the shared generator go on from a state.

    Not collective, but all ranks need the same state for their next draw.

    Parameters
    ----------
    state : dict
        What `get_state` returned.
    """
    global _shared
    (restored := default_rng(0)).bit_generator.state = state
    _shared = restored


@described
def random(
    size: Size = None, *, layout: Layout | None = None, group: Group | None = None, device: str | None = None
) -> TensorOrScalar:
    """Return floats that are uniform in [0, 1).

    Collective.
    """
    return _generator(group).random(size, layout=layout, group=group, device=device)


@described
def random_sample(
    size: Size = None, *, layout: Layout | None = None, group: Group | None = None, device: str | None = None
) -> TensorOrScalar:
    """Do the same as `random`.

    Collective.
    """
    return _generator(group).random(size, layout=layout, group=group, device=device)


@described
def rand(
    *shape: int, layout: Layout | None = None, group: Group | None = None, device: str | None = None
) -> TensorOrScalar:
    """Do the same as `random`, with the extents as separate arguments.

    Collective.
    """
    return _generator(group).random(shape or None, layout=layout, group=group, device=device)


@described
def uniform(
    low: Any = 0.0,
    high: Any = 1.0,
    size: Size = None,
    *,
    layout: Layout | None = None,
    group: Group | None = None,
    device: str | None = None,
) -> TensorOrScalar:
    """Return floats that are uniform between `low` and `high`, in either order.

    Collective.
    """
    return _generator(group, low, high)._draw(
        distributions.uniform, [low, high, True], size, layout, group, device
    )


@described
def standard_normal(
    size: Size = None, *, layout: Layout | None = None, group: Group | None = None, device: str | None = None
) -> TensorOrScalar:
    """Return normal values of mean 0 and standard deviation 1.

    Collective.
    """
    return _generator(group).standard_normal(size, layout=layout, group=group, device=device)


@described
def randn(
    *shape: int, layout: Layout | None = None, group: Group | None = None, device: str | None = None
) -> TensorOrScalar:
    """Do the same as `standard_normal`, with the extents as separate arguments.

    Collective.
    """
    return _generator(group).standard_normal(shape or None, layout=layout, group=group, device=device)


@described
def normal(
    loc: Any = 0.0,
    scale: Any = 1.0,
    size: Size = None,
    *,
    layout: Layout | None = None,
    group: Group | None = None,
    device: str | None = None,
) -> TensorOrScalar:
    """Return normal values of mean `loc` and standard deviation `scale`.

    Collective.
    """
    return _generator(group, loc, scale).normal(loc, scale, size, layout=layout, group=group, device=device)


@described
def lognormal(
    mean: Any = 0.0,
    sigma: Any = 1.0,
    size: Size = None,
    *,
    layout: Layout | None = None,
    group: Group | None = None,
    device: str | None = None,
) -> TensorOrScalar:
    """Return values whose logarithms are normal, of that `mean` and standard deviation `sigma`.

    Collective.
    """
    return _generator(group, mean, sigma).lognormal(
        mean, sigma, size, layout=layout, group=group, device=device
    )


@described
def standard_exponential(
    size: Size = None, *, layout: Layout | None = None, group: Group | None = None, device: str | None = None
) -> TensorOrScalar:
    """Return exponential values of mean 1.

    Collective.
    """
    return _generator(group).standard_exponential(size, layout=layout, group=group, device=device)


@described
def exponential(
    scale: Any = 1.0,
    size: Size = None,
    *,
    layout: Layout | None = None,
    group: Group | None = None,
    device: str | None = None,
) -> TensorOrScalar:
    """Return exponential values of mean `scale`.

    Collective.
    """
    return _generator(group, scale).exponential(scale, size, layout=layout, group=group, device=device)


@described
def randint(
    low: Any,
    high: Any = None,
    size: Size = None,
    dtype: DTypeLike = int,
    *,
    layout: Layout | None = None,
    group: Group | None = None,
    device: str | None = None,
) -> TensorOrScalar:
    """Return integers that are uniform in [low, high), or in [0, low) without `high`.

    Collective.
    """
    return _generator(group, low, high).integers(
        low, high, size, dtype, layout=layout, group=group, device=device
    )
