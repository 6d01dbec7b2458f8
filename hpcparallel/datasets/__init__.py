"""xarray Datasets whose variables are ShardedTensors, in netCDF files and Zarr stores.

xarray does all decoding and encoding. To open: `files` finds and opens the files, the ranks share the reading
of their `headers`, rank 0 does the `joining`, and all ranks do the `reading` of the shards, with a shortcut
for `packed` values. To save: rank 0 has xarray write all but the tensors' values, and all ranks then fill
those in (`encoding`, `writers`).
"""

from .. import probes
from .gathering import gather_dataset
from .opening import open_dataset
from .saving import save_dataset

__all__ = ["gather_dataset", "open_dataset", "save_dataset"]

probes.mark(gather_dataset, open_dataset, save_dataset)
