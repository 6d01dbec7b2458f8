"""The interface that rules and strategy files share: how a checkpoint's tensors lie on its positions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from ...layout import Layout, Mesh, Shape


class Scheme(ABC):
    """How a checkpoint is cut. The ranks of `mesh` are the positions, each in one pipeline stage."""

    mesh: Mesh
    may_omit_replicas = False

    def learn(self, names: Collection[str], is_source: bool) -> None:  # noqa: B027
        """Note the tensors' names, and raise if some have no layout. This comes before any other call."""

    def stage_at(self, position: int) -> int:
        return 0

    def stages_of(self, name: str) -> Sequence[int]:
        """Return the stages that must get a tensor."""
        return (0,)

    @abstractmethod
    def outline(self, name: str, stage: int) -> Layout:
        """Return a tensor's layout within a stage, as far as it is known without the shape."""

    def layout(self, name: str, stage: int, shape: Shape) -> Layout:
        return self.outline(name, stage)


class Unsharded(Scheme):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    def outline(self, name: str, stage: int) -> Layout:
        return Layout(self.mesh)
