"""A grid of ranks with named axes."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from ..errors import LayoutError, unchangeable
from .limits import MAX_DIMENSIONS, MAX_INDEX
from .shapes import digits_of, flat_index, is_list, whole_number


class Immutable:
    """The base of immutable values. They store their hash, because every call looks them up in caches."""

    _key: tuple[Any, ...]
    _hash: int

    def _freeze(self, **fields: Any) -> None:
        key = tuple(fields.values())
        self.__dict__.update(fields, _key=key, _hash=hash(key))

    def __setattr__(self, name: str, value: object = None) -> None:
        raise unchangeable(self, name, "Make a new one. To move a tensor, use t = t.redistribute(layout).")

    __delattr__ = __setattr__

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Immutable) and type(other) is type(self) and self._key == other._key
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Strings hash differently in each process.
        self.__dict__.update(state, _hash=hash(state["_key"]))


class Mesh(Immutable):
    """A grid of ranks with named axes.

    Needs no MPI. A mesh is an immutable, hashable value.

    Parameters
    ----------
    axes : mapping of str to int
        The name and size of each axis, outermost first.
    ranks : iterable of int, optional
        The ranks that fill the grid, in row-major order. They may be any distinct ranks of the group. By
        default they are 0, 1, 2 and so on.

    Attributes
    ----------
    names : tuple of str
        The name of each axis.
    shape : tuple of int
        The size of each axis.
    ranks : sequence of int
        The ranks, in row-major order.

    Examples
    --------
    >>> mesh = hp.Mesh({"x": 2, "y": 3})
    >>> mesh.size, mesh.coords(4)
    (6, (1, 1))
    >>> hp.Mesh({"x": 3}, ranks=[9, 2, 7]).rank_at([1])
    2
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: Sequence[int]

    def __init__(self, axes: Mapping[str, int], *, ranks: Iterable[int] | None = None) -> None:
        if not isinstance(axes, Mapping) or not all(isinstance(name, str) and name for name in axes):
            raise LayoutError(f'A mesh maps axis names to sizes, as in {{"x": 2, "y": 4}}, not {axes!r}.')
        shape = tuple(whole_number(size, f'The size of mesh axis "{name}"', 1) for name, size in axes.items())
        if len(shape) > MAX_DIMENSIONS or max(shape, default=0) > MAX_INDEX or math.prod(shape) > MAX_INDEX:
            raise LayoutError(
                f"A mesh has at most {MAX_DIMENSIONS} axes and fewer than 2**63 ranks, unlike {dict(axes)}."
            )
        size = math.prod(shape)
        members = range(size) if ranks is None else distinct_ranks(ranks)
        if len(members) != size:
            raise LayoutError(
                f"Mesh {dict(axes)} has {size} positions, but {len(members)} ranks are listed.\n"
                f"List exactly {size} ranks, or change the axis sizes."
            )
        self._freeze(names=plain_names(axes), shape=shape, ranks=members)

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return dict(zip(self.names, self.shape, strict=True))

    @property
    def size(self) -> int:
        """The number of ranks in the mesh."""
        return len(self.ranks)

    def coords(self, rank: int) -> tuple[int, ...] | None:
        """Return a rank's coordinate on each axis.

        Needs no MPI.

        Parameters
        ----------
        rank : int
            A rank of the group.

        Returns
        -------
        tuple of int or None
            None if the rank is outside the mesh.
        """
        position = self.position(rank)
        return None if position is None else digits_of(position, self.shape)

    def position(self, rank: int) -> int | None:
        """Return the index of a rank in `ranks`.

        Needs no MPI.

        Parameters
        ----------
        rank : int
            A rank of the group.

        Returns
        -------
        int or None
            None if the rank is outside the mesh.
        """
        if isinstance(self.ranks, range):
            rank = int(rank)  # a range would search for a NumPy integer item by item
            return self.ranks.index(rank) if rank in self.ranks else None
        return self._positions.get(rank)

    def rank_at(self, coords: Iterable[int]) -> int:
        """Return the rank that has the given coordinates.

        Needs no MPI.

        Parameters
        ----------
        coords : iterable of int
            One coordinate for each axis.

        Returns
        -------
        int
        """
        return self.ranks[flat_index(coords, self.shape)]

    @cached_property
    def highest_rank(self) -> int:
        """The largest rank number in the mesh."""
        return max(self.ranks[0], self.ranks[-1]) if isinstance(self.ranks, range) else max(self.ranks)

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.ranks)}

    def size_along(self, names: Iterable[str]) -> int:
        """Internal: return the product of the sizes of some axes."""
        return math.prod(self.axes[name] for name in names)

    def __repr__(self) -> str:
        if self.ranks == range(self.size):
            return f"Mesh({self.axes})"
        listed = self.ranks if isinstance(self.ranks, range) and self.size > 8 else list(self.ranks)
        return f"Mesh({self.axes}, ranks={listed})"


def distinct_ranks(ranks: Iterable[int]) -> Sequence[int]:
    """Check a list of ranks, and return it. Evenly spaced ranks become a range, which takes no room."""
    if isinstance(ranks, range) and ranks[1:]:
        return range(_rank(ranks[0]), _rank(ranks[-1]) + ranks.step, ranks.step)
    if not is_list(ranks):
        raise LayoutError(f"Give ranks as a list, such as [0, 2], not {ranks!r}.")
    listed = tuple(map(_rank, ranks))
    if repeated := sorted(rank for rank, times in Counter(listed).items() if times > 1):
        raise LayoutError(f"Ranks {repeated} are repeated in {list(listed)}. List each rank once.")
    if not listed:
        return listed
    step = listed[1] - listed[0] if len(listed) > 1 else 1
    spaced = range(listed[0], listed[0] + step * len(listed), step)
    return spaced if tuple(spaced) == listed else listed


def _rank(value: Any) -> int:
    if (rank := whole_number(value, "A rank")) >= MAX_INDEX:
        raise LayoutError(f"A rank must be below 2**63 - 1, not {rank}.")
    return rank


def plain_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names as plain strings.

    Ranks compare layouts by their text, and NumPy's strings print differently.
    """
    return tuple(map(str.__str__, names))


def line_of(ranks: Sequence[int]) -> Mesh:
    """Return a mesh with the one axis "x"."""
    return Mesh({"x": len(ranks)}, ranks=ranks)


def same_members(a: Mesh, b: Mesh) -> bool:
    """Return whether two meshes have the same ranks, in any order."""
    if isinstance(a.ranks, range) and isinstance(b.ranks, range):
        return a.ranks in (b.ranks, b.ranks[::-1])
    return a.ranks == b.ranks or (a.size == b.size and all(b.position(rank) is not None for rank in a.ranks))
