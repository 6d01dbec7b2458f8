"""MindSpore's layouts and operator lists, for tools that consume them. The runtime never runs these."""

from .layouts import layout
from .passes import Operator, fuse_operators, infer_shapes
from .transform import transform_operators

__all__ = ["Operator", "fuse_operators", "infer_shapes", "layout", "transform_operators"]
