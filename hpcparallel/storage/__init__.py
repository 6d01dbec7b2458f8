"""Tensors in files.

`saving`, `creating` and `loading` are the public calls. They move a tensor between its shards and a file's
batches (`batching`), and hand those to the file's reader or writer (`formats`). `filesystem` makes writes
atomic and safe on shared file systems. `resharding` converts a model's checkpoint from files to files.
`series` keeps a simulation's snapshots as saved files in a folder.
"""

import sys

from .. import probes
from .creating import TensorFile, create
from .formats.reader import TensorInfo
from .loading import info, load
from .saving import PendingSave, save
from .series import Series

# A pickled TensorInfo from the first release names this module.
sys.modules[f"{__name__}.stored"] = sys.modules[TensorInfo.__module__]

__all__ = ["PendingSave", "Series", "TensorFile", "TensorInfo", "create", "info", "load", "save"]

probes.mark(PendingSave, Series, Series.__init__, TensorFile, create, info, load, save)
