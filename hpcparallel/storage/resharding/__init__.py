"""Converts a model's checkpoint to the files of another mesh. Each file counts as one rank's shards.

`converting` runs the steps. `path_patterns` names the files, and `source_files` reads their headers. A scheme
(`schemes`) gives each tensor's layout, from `rules` or from a MindSpore strategy. `tensor_plan` and
`output_plan` decide what is written. `copying` then moves the data through the `output_writer`.
"""

from ... import probes
from .converting import Summary, reshard

__all__ = ["Summary", "reshard"]

probes.mark(reshard)
