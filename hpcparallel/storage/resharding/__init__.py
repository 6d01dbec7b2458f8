"""Converts a model's checkpoint to the files of another mesh. Each file counts as one rank's shards.

`converting` runs the steps. `path_patterns` names the files, and `source_files` reads their headers.
`model_plan` finds each side's scheme (`schemes`), which gives every tensor's layout, from a MindSpore
strategy or from the `rules` that `matching` pairs it with. `completeness` checks that the model is whole.
`tensor_plan` and `output_plan` decide what is written. `copying` then moves the data through the
`output_writer`.
"""

from ... import probes
from .converting import Summary, reshard

__all__ = ["Summary", "reshard"]

probes.mark(reshard)
