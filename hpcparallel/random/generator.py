"""`Generator`, with the interface of NumPy's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ..comm import Group, as_group, broadcast_json, check_collective
from ..errors import UnsupportedError, also_a
from ..layout import Layout
from ..layout.shapes import ShapeLike
from ..tensor import ShardedTensor
from ..tensor.docstrings import with_parameters
from ..tensor.primitives.operands import NumpyErrors, TensorOrScalar
from . import distributions
from .drawing import draw, group_of
from .philox import BitGenerator

Size: TypeAlias = ShapeLike | None

described = with_parameters(
    {
        "size": "int or tuple of int, optional\n    The shape. The default is that of the other arguments.",
        "shape": "int\n    The extents.",
        "dtype": "dtype\n    The type of the values.",
        "out": "ShardedTensor, optional\n    A tensor to fill.",
        "method": '{"zig", "inv"}\n    Both invert the distribution function.',
        "endpoint": "bool\n    Whether `high` can be drawn.",
        "layout": "Layout, optional\n"
        "    The default is that of a parameter of full shape, or else even blocks of dimension 0.",
        "group": "Group, optional\n    The default is that of the tensors given, or else the generator's.",
        "device": 'str, optional\n    The default is that of the tensors given, or else "cpu".',
    }
    | dict.fromkeys(
        ("low", "high", "loc", "scale", "mean", "sigma"),
        "scalar, array or ShardedTensor\n    It broadcasts to the result.",
    ),
    "ShardedTensor or scalar\n    Without a size or an array, the same scalar on every rank.",
)


class Generator:
    """A source of random tensors, whose bits don't depend on the layout or the rank count.

    Made by `hp.random.default_rng`. Every rank of a draw must have it in the same state.

    Attributes
    ----------
    bit_generator : object
        Its `state` is a dict of plain values, which can be read and assigned. Neither is collective.
    """

    def __init__(self, bit_generator: BitGenerator, group: Group | None = None) -> None:
        if not isinstance(bit_generator, BitGenerator):
            raise UnsupportedError(
                f"A Generator of hp.random can't draw from a {type(bit_generator).__name__}.\n"
                "Use hp.random.default_rng(seed)."
            )
        self.bit_generator, self._group = bit_generator, group

    @described
    def random(
        self,
        size: Size = None,
        dtype: DTypeLike = np.float64,
        out: ShardedTensor | None = None,
        *,
        layout: Layout | None = None,
        group: Group | None = None,
        device: str | None = None,
    ) -> TensorOrScalar:
        """Return floats that are uniform in [0, 1).

        Collective.
        """
        return self._draw(distributions.random, [dtype], size, layout, group, device, out)

    @described
    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Size = None,
        *,
        layout: Layout | None = None,
        group: Group | None = None,
        device: str | None = None,
    ) -> TensorOrScalar:
        """Return floats that are uniform in [low, high).

        Collective.
        """
        return self._draw(distributions.uniform, [low, high], size, layout, group, device)

    @described
    def standard_normal(
        self,
        size: Size = None,
        dtype: DTypeLike = np.float64,
        out: ShardedTensor | None = None,
        *,
        layout: Layout | None = None,
        group: Group | None = None,
        device: str | None = None,
    ) -> TensorOrScalar:
        """Return normal values of mean 0 and standard deviation 1.

        Collective.
        """
        return self._draw(distributions.standard_normal, [dtype], size, layout, group, device, out)

    @described
    def normal(
        self,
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
        return self._draw(distributions.normal, [loc, scale], size, layout, group, device)

    @described
    def lognormal(
        self,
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
        return self._draw(distributions.lognormal, [mean, sigma], size, layout, group, device)

    @described
    def standard_exponential(
        self,
        size: Size = None,
        dtype: DTypeLike = np.float64,
        method: str = "zig",
        out: ShardedTensor | None = None,
        *,
        layout: Layout | None = None,
        group: Group | None = None,
        device: str | None = None,
    ) -> TensorOrScalar:
        """Return exponential values of mean 1.

        Collective.
        """
        return self._draw(
            distributions.standard_exponential, [dtype, method], size, layout, group, device, out
        )

    @described
    def exponential(
        self,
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
        return self._draw(distributions.exponential, [scale], size, layout, group, device)

    @described
    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Size = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
        *,
        layout: Layout | None = None,
        group: Group | None = None,
        device: str | None = None,
    ) -> TensorOrScalar:
        """Return integers that are uniform in [low, high), or in [0, low) without `high`.

        Collective.
        """
        result = self._draw(distributions.integers, [low, high, dtype, endpoint], size, layout, group, device)
        is_plain = isinstance(result, np.generic) and (dtype is int or dtype is bool)
        return result.item() if is_plain else result

    def _draw(
        self,
        describe: Callable[..., distributions.Distribution],
        arguments: Sequence[Any],
        size: Size,
        layout: Layout | None,
        group: Group | None,
        device: str | None,
        out: ShardedTensor | None = None,
    ) -> TensorOrScalar:
        group = group_of(group, [*arguments, out], self._group)
        return draw(self.bit_generator, describe, arguments, size, layout, group, device, out)

    if not TYPE_CHECKING:  # A type checker would conclude that a generator has every attribute.

        def __getattr__(self, name: str) -> Any:
            raise missing("hp.random.Generator", np.random.Generator, name)

    def __repr__(self) -> str:
        return f"<hp.random.Generator at word {self.bit_generator._position}>"


def default_rng(seed: Any = None, *, group: Group | None = None) -> Generator:
    """Return a generator of random tensors.

    Collective only without a seed: all ranks then get one from the first rank's system.

    Parameters
    ----------
    seed : int, sequence of int, numpy.random.SeedSequence or Generator, optional
        It must be the same on all ranks. A generator of `hp.random` is returned as it is.
    group : Group, optional
        The ranks that draw from it, unless a draw names others. The default is `hp.world()`.

    Returns
    -------
    Generator

    Examples
    --------
    >>> rows, columns = hp.Layout(world.mesh("x"), "x"), hp.Layout(world.mesh("x"), None, "x")
    >>> a = hp.random.default_rng(7).normal(size=(4, 6), layout=rows)
    >>> np.array_equal(a, hp.random.default_rng(7).normal(size=(4, 6), layout=columns))
    True
    """
    if isinstance(seed, Generator):
        return seed
    if isinstance(seed, np.random.Generator | np.random.BitGenerator | np.random.RandomState):
        raise UnsupportedError(
            f"hp.random can't go on from NumPy's {type(seed).__name__}, as ranks must skip ahead.\n"
            "Give an integer seed, the same on all ranks."
        )
    if seed is None:
        with check_collective(context := as_group(group).context, "default_rng"):
            entropy = np.random.SeedSequence().entropy
        seed = broadcast_json(context, entropy, 0)
    with NumpyErrors("default_rng"):
        sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    return Generator(BitGenerator(sequence.generate_state(2, np.uint64)), group)


def missing(owner: str, numpys: object, name: str) -> Exception:
    """Return the error for a name that `owner` lacks. `numpys` is its counterpart in NumPy."""
    if name.startswith("_") or not hasattr(numpys, name):
        return AttributeError(f"{owner} has no attribute {name!r}")
    return also_a(
        UnsupportedError,
        AttributeError,
        f"{owner}.{name} is not supported: hp.random has only draws in which each value takes a fixed "
        "number of random words, so that a rank can compute its shard alone.\n"
        "For a small result, use numpy.random.default_rng(seed) with the same seed on every rank. For a "
        "tensor, invert the distribution, as in rng.random(size).map(scipy.stats.gamma(2).ppf).",
    )
