"""`Plan`, which describes all that moves between two layouts."""

import functools
from collections.abc import Iterable
from typing import Any

from numpy.typing import DTypeLike

from ...dtypes import movable
from ..layout import Layout, as_layout
from ..limits import MAX_STEPS, step_budget
from ..mesh import Immutable
from ..shapes import Shape, ShapeLike, as_shape, reshaped, whole_number
from .costs import Costs, check_max_buffer, costs_of
from .move import Move
from .steps import steps_between
from .transfer import Transfer
from .transpose import transposed_steps


class Plan(Immutable):
    """The transfers that take a tensor from one layout to another.

    Needs no MPI. `plan` makes one. It is an immutable, hashable value.

    Attributes
    ----------
    shape, new_shape : tuple of int
        The tensor's shape before and after.
    src, dst : Layout
        Its layout before and after.
    """

    shape: Shape
    src: Layout
    dst: Layout
    new_shape: Shape
    steps: tuple[Move, ...]

    def __init__(self, shape: Shape, src: Layout, dst: Layout, new_shape: Shape) -> None:
        self._freeze(shape=shape, src=src, dst=dst, new_shape=new_shape)
        # Check these first, so that an error names the user's layouts and not an intermediate one.
        src.place(shape)
        dst.place(new_shape)
        self.__dict__["steps"] = steps_between(shape, src, dst, new_shape)

    def receives(self, rank: int) -> list[Transfer]:
        """List what a rank receives from other ranks.

        Needs no MPI.

        Parameters
        ----------
        rank : int
            A rank of the group.

        Returns
        -------
        list of Transfer
            Sorted by peer. If a pending sum is added up first, its transfers come first.
        """
        rank = whole_number(rank, "A rank")
        with step_budget(MAX_STEPS):
            return [transfer for step in self.steps for transfer in _by_peer(step.receives(rank))]

    def sends(self, rank: int) -> list[Transfer]:
        """List what a rank sends to other ranks.

        Needs no MPI.

        Parameters
        ----------
        rank : int
            A rank of the group.

        Returns
        -------
        list of Transfer
            Sorted by peer. If a pending sum is added up first, its transfers come first.
        """
        rank = whole_number(rank, "A rank")
        with step_budget(MAX_STEPS):
            return [transfer for step in self.steps for transfer in _by_peer(step.sends(rank))]

    def costs(self, dtype: DTypeLike, *, max_buffer: int | None = None) -> Costs:
        """Return the figures of `explain` as numbers.

        Needs no MPI.

        Parameters
        ----------
        dtype : dtype
            The tensor's dtype.
        max_buffer : int, optional
            The bytes that a rank may use for buffers. The default is 32 MiB.

        Returns
        -------
        Costs
        """
        itemsize = movable(dtype).itemsize
        return costs_of(
            self.steps, self.dst.place(self.new_shape), itemsize, check_max_buffer(max_buffer, itemsize)
        )

    def explain(self, dtype: DTypeLike = "float32", *, max_buffer: int | None = None) -> str:
        """Describe the plan's traffic, messages, peak memory of a rank, and MPI calls.

        Needs no MPI.

        Parameters
        ----------
        dtype : dtype, default "float32"
            The tensor's dtype.
        max_buffer : int, optional
            The bytes that a rank may use for buffers. The default is 32 MiB.

        Returns
        -------
        str
        """
        becomes = "" if self.shape == self.new_shape else f", as shape {self.new_shape}"
        heading = (
            f"{movable(dtype)} tensor of shape {self.shape}\nfrom  {self.src!r}\nto    {self.dst!r}{becomes}"
        )
        return f"{heading}\n\n{self.costs(dtype, max_buffer=max_buffer)}"

    def transposed(self) -> "Plan":
        """Return the plan that carries gradients back, from `dst` to `src`.

        Needs no MPI. It is the exact adjoint, and `hp.torch` runs it in a backward pass. What the replicas
        of `dst` hold is added up, and each addend of a pending sum in `src` gets a copy. A replica of `src`
        gets what was taken from it, and zeros elsewhere.

        Returns
        -------
        Plan

        Examples
        --------
        >>> mesh = hp.Mesh({"x": 4})
        >>> hp.plan(8, hp.Layout(mesh, "x"), hp.Layout(mesh)).transposed().costs("float32").calls
        ('Reduce_scatter among 4 ranks (as Ireduce_scatter_block)',)
        """
        # It is kept, because transports are cached by the identity of their moves.
        if "_transposed" not in vars(self):
            vars(self)["_transposed"] = _TransposedPlan(self)
        transposed: Plan = vars(self)["_transposed"]
        return transposed

    def __getstate__(self) -> dict[str, Any]:
        # The moves are left out, so that a pickle doesn't depend on how the planner works.
        return {"_key": self._key}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Plan.__init__(self, *state["_key"])

    def __repr__(self) -> str:
        return f"plan({self.shape}, {self.src!r}, {self.dst!r}, new_shape={self.new_shape})"


class _TransposedPlan(Plan):
    def __init__(self, original: Plan) -> None:
        self._freeze(shape=original.new_shape, src=original.dst, dst=original.src, new_shape=original.shape)
        steps = tuple(move for step in reversed(original.steps) for move in transposed_steps(step))
        vars(self).update(steps=steps, _transposed=original)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.transposed, (self.transposed(),)

    def __repr__(self) -> str:
        return f"{self.transposed()!r}.transposed()"


def plan(shape: ShapeLike, src: Layout, dst: Layout, *, new_shape: ShapeLike | None = None) -> Plan:
    """Plan how a tensor moves from one layout to another.

    Needs no MPI. No data moves, so this works on a login node, for any number of ranks.

    Parameters
    ----------
    shape : int or sequence of int
        The shape of the whole tensor.
    src, dst : Layout
        The layout that it has, and the one that it should get. Their meshes may differ.
    new_shape : int or sequence of int, optional
        A shape to reshape it to on the way, in row-major order. One extent may be -1.

    Returns
    -------
    Plan

    Examples
    --------
    >>> mesh = hp.Mesh({"x": 2})
    >>> plan = hp.plan((4, 6), hp.Layout(mesh, "x"), hp.Layout(mesh, None, "x"))
    >>> plan.sends(0)
    [Transfer(peer=1, size=6)]
    >>> plan.costs("float32").traffic
    48
    """
    shape = as_shape(shape)
    new_shape = shape if new_shape is None else reshaped(shape, new_shape)
    return cached_plan(shape, as_layout(src), as_layout(dst), new_shape)


cached_plan = functools.lru_cache(maxsize=256)(Plan)
"""`plan` without its checks, for arguments that already have the right types."""


def _by_peer(transfers: Iterable[Transfer]) -> list[Transfer]:
    return sorted(transfers, key=lambda transfer: transfer.peer)
