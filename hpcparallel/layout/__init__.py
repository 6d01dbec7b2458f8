"""Which indices each rank holds, and what must move between two layouts. No MPI and no I/O.

A `Layout` (layout.py) is a `Mesh` (mesh.py) with a cut for each dimension (cuts.py), or a box for each rank
(boxes.py). It can also be parsed (text.py) or fitted to existing shards (from_shards.py). Applied to a shape,
it gives a `Placement` (placement.py), which holds each rank's indices as strided runs (runs.py).
owners.py finds the rank that holds an index, planes.py samples that for pictures, and notebook.py draws one.
intervals.py does arithmetic on intervals of rows, and propagation.py works out a result's layout.
`planner` works out the transfers between two placements, and `mindspore` speaks MindSpore's encodings.
shapes.py and limits.py check arguments, and old_pickles.py keeps pickles of earlier versions loading.
"""

from . import old_pickles
from .cuts import Blocks, Cyclic, Segments
from .layout import Layout
from .mesh import Mesh
from .planner.plans import Plan, plan
from .shapes import Shape

__all__ = ["Blocks", "Cyclic", "Layout", "Mesh", "Plan", "Segments", "Shape", "plan"]

old_pickles.register()
