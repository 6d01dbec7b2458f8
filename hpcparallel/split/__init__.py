"""An ONNX model cut over ranks. ONNX Runtime does all the arithmetic.

`SplitModel` (model.py) runs a model on sharded tensors, and streaming.py runs one from files to files.
Below them, each folder uses only those before it: `graph` loads the model, `rules` says how each operator
can be cut, `planning` decides which rank computes which rows, and `runtime` carries that out.

A "row" is an index along the dimension that is cut, and layout/intervals.py has the arithmetic. A "piece" is
a chain of operators between two exchanges. A "tile" is the part of a piece that a rank computes at once.
"""

from .. import probes
from ..errors import import_extra

import_extra("onnx", "onnx", "SplitModel")
import_extra("onnxruntime", "onnx", "SplitModel")

from .model import SplitModel  # noqa: E402

__all__ = ["SplitModel"]

probes.mark(SplitModel, SplitModel.__init__)
