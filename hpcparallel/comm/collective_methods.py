"""The collectives of a `Group`, as users call them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import collectives
from .runtime.agreement import barrier
from .runtime.context import CommContext


class CollectiveMethods:
    context: CommContext

    def barrier(self) -> None:
        """Wait until all ranks have made this call.

        Collective.
        """
        barrier(self.context, "barrier")

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        """Copy one rank's value to every rank.

        Collective.

        Parameters
        ----------
        value : object, optional
            An array, a scalar, a string, bytes, None, or a tuple, list or dict of such values.
            Only the root's value is used.
        root : int, default 0
            The rank that has the value.

        Returns
        -------
        object
            A copy of the value, on the root too.

        Examples
        --------
        >>> world.broadcast({"rate": 0.1} if world.rank == 0 else None)
        {'rate': 0.1}
        """
        return collectives.broadcast(self.context, value, root)

    def allgather(self, array: Any, axis: int = 0) -> Any:
        """Join the arrays of all ranks, on every rank.

        Collective.

        Parameters
        ----------
        array : array_like
            This rank's array. A scalar counts as an array of one element.
        axis : int, default 0
            The axis to join along. The arrays may differ in size on this axis only.

        Returns
        -------
        array

        Examples
        --------
        >>> world.allgather(np.full(world.rank + 1, world.rank))
        array([0, 1, 1])
        """
        return collectives.gather(self.context, array, axis, None)

    def gather(self, array: Any, root: int = 0, axis: int = 0) -> Any:
        """Join the arrays of all ranks, on one rank.

        Collective.

        Parameters
        ----------
        array : array_like
            This rank's array. A scalar counts as an array of one element.
        root : int, default 0
            The rank that gets the result.
        axis : int, default 0
            The axis to join along. The arrays may differ in size on this axis only.

        Returns
        -------
        array or None
            None on all ranks but the root.
        """
        return collectives.gather(self.context, array, axis, root)

    def scatter(
        self, value: Any = None, root: int = 0, axis: int = 0, *, sizes: Sequence[int] | None = None
    ) -> Any:
        """Give each rank one piece of the root's array, or one item of its list.

        Collective. Only the root's `value`, `axis` and `sizes` are used.

        Parameters
        ----------
        value : array, list or tuple, optional
            An array to cut, or one value for each rank.
        root : int, default 0
            The rank that has the value.
        axis : int, default 0
            The axis along which an array is cut.
        sizes : sequence of int, optional
            The size of each rank's piece of an array. By default it is cut as by `numpy.array_split`.

        Returns
        -------
        object
            This rank's piece or item.

        Examples
        --------
        >>> piece = world.scatter(np.arange(5) if world.rank == 0 else None)
        >>> piece.tolist() == [[0, 1, 2], [3, 4]][world.rank]
        True
        """
        return collectives.scatter(self.context, value, root, axis, sizes)

    def alltoall(self, value: Any, axis: int = 0, *, sizes: Sequence[int] | None = None) -> Any:
        """Scatter every rank's value to all ranks.

        Collective.

        Parameters
        ----------
        value : array, list or tuple
            An array to cut, or one value for each rank.
        axis : int, default 0
            The axis along which arrays are cut and joined.
        sizes : sequence of int, optional
            The size of the piece of this rank's array for each rank. By default it is cut as by
            `numpy.array_split`.

        Returns
        -------
        array or list
            The pieces that this rank got, joined in the order of their senders, or a list of the items.

        Examples
        --------
        >>> got = world.alltoall([(world.rank, peer) for peer in range(world.size)])
        >>> got == [(0, world.rank), (1, world.rank)]
        True
        """
        return collectives.alltoall(self.context, value, axis, sizes)

    def allreduce(self, array: Any, *, op: str = "sum") -> Any:
        """Combine the arrays of all ranks element by element, on every rank.

        Collective. float16 and bfloat16 are combined in float32, and rounded once. As in NumPy, NaN
        spreads, a sum of booleans counts them, and the mean of integers is a float64.

        Parameters
        ----------
        array : array_like
            This rank's array or scalar. It has the same shape and dtype on all ranks.
        op : {"sum", "prod", "min", "max", "mean"}, default "sum"
            How the values are combined.

        Returns
        -------
        array or scalar

        Examples
        --------
        >>> world.allreduce(np.array([1, world.rank]))
        array([2, 1])
        >>> print(world.allreduce(world.rank, op="max"))
        1
        """
        return collectives.reduce(self.context, array, op, None)

    def reduce(self, array: Any, root: int = 0, *, op: str = "sum") -> Any:
        """Combine the arrays of all ranks as `allreduce` does, but only on one rank.

        Collective.

        Parameters
        ----------
        array : array_like
            This rank's array or scalar. It has the same shape and dtype on all ranks.
        root : int, default 0
            The rank that gets the result.
        op : {"sum", "prod", "min", "max", "mean"}, default "sum"
            How the values are combined.

        Returns
        -------
        array, scalar or None
            None on all ranks but the root.
        """
        return collectives.reduce(self.context, array, op, root)

    def reduce_scatter(
        self, array: Any, axis: int = 0, *, op: str = "sum", sizes: Sequence[int] | None = None
    ) -> Any:
        """Combine the arrays of all ranks as `allreduce` does, and give each rank one piece of the result.

        Collective.

        Parameters
        ----------
        array : array_like
            This rank's array. It has the same shape and dtype on all ranks.
        axis : int, default 0
            The axis along which the result is cut.
        op : {"sum", "prod", "min", "max", "mean"}, default "sum"
            How the values are combined.
        sizes : sequence of int, optional
            The size of each rank's piece. By default the result is cut as by `numpy.array_split`.

        Returns
        -------
        array
            This rank's piece.
        """
        return collectives.reduce_scatter(self.context, array, op, axis, sizes)
