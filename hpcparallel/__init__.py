"""A Python runtime on MPI for tensors too large for one process. Importing it starts no MPI."""

import importlib
from typing import TYPE_CHECKING, Any

from .comm import ANY, Channel, Group, group, world
from .device import DeviceTensor
from .errors import (
    AbandonedError,
    ArgumentError,
    CorruptionError,
    DeviceError,
    Error,
    IndexingError,
    LaunchError,
    LayoutError,
    LostWriteWarning,
    MessageError,
    MismatchError,
    MissingExtraError,
    PipelineError,
    RankLeftError,
    RemoteError,
    Stopped,
    StorageError,
    UnknownNameError,
    UnsupportedError,
    WaitTimeoutError,
)
from .layout import Blocks, Cyclic, Layout, Mesh, Plan, Segments, plan
from .tensor import (
    HaloTensor,
    Redistribution,
    ShardedTensor,
    arange,
    distribute,
    empty,
    from_local,
    fromfunction,
    full,
    linspace,
    migrate,
    ones,
    zeros,
)
from .tensor.ops import fft

if TYPE_CHECKING:
    from . import array_api
    from . import numpy as numpy  # not in __all__, where it would hide NumPy
    from . import random as random  # not in __all__, where it would hide Python's own
    from . import torch as torch  # not in __all__, where it would hide PyTorch
    from .datasets import gather_dataset, open_dataset, save_dataset
    from .fusion import fuse
    from .layout import mindspore
    from .pipeline import DROP, Pipeline, State
    from .split import SplitModel as SplitModel  # not in __all__, as it needs the onnx extra
    from .storage import Series, create, info, load, save
    from .storage.resharding import reshard
    from .tracing import trace

__version__ = "0.1.0"

# Thousands of ranks import from one shared file system at once, so the heavy parts load on first use.
_HOMES = {
    "datasets": ["gather_dataset", "open_dataset", "save_dataset"],
    "fusion": ["fuse"],
    "storage": ["Series", "create", "info", "load", "save"],
    "storage.resharding": ["reshard"],
    "tracing": ["trace"],
    "split": ["SplitModel"],
    "pipeline": ["DROP", "Pipeline", "State"],
}
_MODULES = {"mindspore": "layout.mindspore"} | {
    name: name for name in ("array_api", "numpy", "random", "torch")
}

__all__ = [
    "ANY",
    "DROP",
    "AbandonedError",
    "ArgumentError",
    "Blocks",
    "Channel",
    "CorruptionError",
    "Cyclic",
    "DeviceError",
    "DeviceTensor",
    "Error",
    "Group",
    "HaloTensor",
    "IndexingError",
    "LaunchError",
    "Layout",
    "LayoutError",
    "LostWriteWarning",
    "Mesh",
    "MessageError",
    "MismatchError",
    "MissingExtraError",
    "Pipeline",
    "PipelineError",
    "Plan",
    "RankLeftError",
    "Redistribution",
    "RemoteError",
    "Segments",
    "Series",
    "ShardedTensor",
    "State",
    "Stopped",
    "StorageError",
    "UnknownNameError",
    "UnsupportedError",
    "WaitTimeoutError",
    "arange",
    "array_api",
    "create",
    "distribute",
    "empty",
    "fft",
    "from_local",
    "fromfunction",
    "full",
    "fuse",
    "gather_dataset",
    "group",
    "info",
    "linspace",
    "load",
    "migrate",
    "mindspore",
    "ones",
    "open_dataset",
    "plan",
    "reshard",
    "save",
    "save_dataset",
    "trace",
    "world",
    "zeros",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        globals()[name] = importlib.import_module(f".{_MODULES[name]}", __name__)
    elif home := next((home for home, names in _HOMES.items() if name in names), None):
        globals()[name] = getattr(importlib.import_module(f".{home}", __name__), name)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
