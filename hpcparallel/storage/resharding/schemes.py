"""What rules and strategy files both answer: how a checkpoint's tensors lie on its positions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from ...layout import Layout, Mesh, Shape


class Scheme(ABC):
    """The ranks of `mesh` are the positions. Each belongs to one pipeline stage."""

    mesh: Mesh
    may_omit_replicas = False

    def learn(self, names: Collection[str], is_source: bool) -> None:  # noqa: B027
        """Take in which tensors there are, before any other call, and raise if some have no layout."""

    def stage_at(self, position: int) -> int:
        return 0

    def stages_of(self, name: str) -> Sequence[int]:
        """The stages that are to get a tensor."""
        return (0,)

    @abstractmethod
    def outline(self, name: str, stage: int) -> Layout:
        """The axes that cut each dimension within a stage, as far as that is known without the shape."""

    def layout(self, name: str, stage: int, shape: Shape) -> Layout:
        return self.outline(name, stage)


class Unsharded(Scheme):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    def outline(self, name: str, stage: int) -> Layout:
        return Layout(self.mesh)
