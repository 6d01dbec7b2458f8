"""The interface that rules and strategy files share: how a checkpoint's tensors lie on its positions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...layout import Layout, Mesh, Shape


class HeldTensor(NamedTuple):
    """The shards that the sources hold of one tensor, and the name that it has in their files."""

    stored_name: str
    positions: Sequence[int]
    shapes: Sequence[Shape]


class Scheme(ABC):
    """How a checkpoint is cut. The ranks of `mesh` are the positions.

    A submesh is a set of positions that hold a whole tensor between them: a pipeline stage or, for one
    expert's tensor, the part of a stage that has that expert. Names are those of the whole model.
    """

    mesh: Mesh
    may_omit_replicas = False

    def identify(self, stored: dict[str, HeldTensor]) -> dict[str, HeldTensor]:
        """Return a source's tensors by their names in the whole model."""
        return stored

    def learn(self, tensors: Mapping[str, HeldTensor], is_source: bool) -> None:  # noqa: B027
        """Note the model's tensors, and raise if some have no layout. This comes before the calls below."""

    def stored_name(self, name: str) -> str:
        """Return the name that a target gives a tensor in its files."""
        return name

    def submesh_at(self, name: str, position: int) -> int:
        return 0

    def submeshes_of(self, name: str) -> Sequence[int]:
        """Return the submeshes that must get a tensor."""
        return (0,)

    @abstractmethod
    def outline(self, name: str, submesh: int) -> Layout:
        """Return a tensor's layout on a submesh, as far as it is known without the shape."""

    def layout(self, name: str, submesh: int, shape: Shape) -> Layout:
        return self.outline(name, submesh)

    def other_layout(self, name: str, submesh: int, shape: Shape) -> Layout | None:
        """Return another layout that a source may have, if its shards don't fit `layout`."""
        return None

    def extent_of(self, name: str, shape: Shape) -> tuple[str, int] | None:
        """Return the name and the value of a size that other tensors share, such as the vocabulary's."""
        return None

    def counterparts(self, name: str) -> Sequence[str]:
        """Return the names of the same tensor in the model's other layers and experts."""
        return ()


class Unsharded(Scheme):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    def outline(self, name: str, submesh: int) -> Layout:
        return Layout(self.mesh)
