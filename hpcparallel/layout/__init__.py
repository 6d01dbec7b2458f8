"""Which indices each rank holds, and what must move between two such assignments. No MPI, no I/O."""

from .cuts import Blocks, Cyclic, Segments
from .layout import Layout
from .mesh import Mesh
from .plans import Plan, plan
from .shapes import Shape

__all__ = ["Blocks", "Cyclic", "Layout", "Mesh", "Plan", "Segments", "Shape", "plan"]
