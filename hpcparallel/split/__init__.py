"""An ONNX model cut over ranks. ONNX Runtime does all the arithmetic.

A `Graph` is traced on the input's shapes, which gives each node a `Rule`. A mode gives each rule a
dimension to cut, the rules are grouped into pieces, and a `Schedule` shares out each piece's rows.
"""

from ..errors import import_extra

import_extra("onnx", "onnx", "SplitModel")
import_extra("onnxruntime", "onnx", "SplitModel")

from .model import SplitModel  # noqa: E402

__all__ = ["SplitModel"]
