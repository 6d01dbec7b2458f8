"""A Python runtime on MPI for tensors too large for one process. Importing it starts no MPI."""

import importlib
from typing import Any

from .errors import (
    ArgumentError,
    CorruptionError,
    DeviceError,
    Error,
    IndexingError,
    LaunchError,
    LayoutError,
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

__version__ = "0.1.0"

# Thousands of ranks import from one shared file system at once, so each part loads on first use.
_HOMES = {
    "device": ["DeviceTensor"],
    "comm": ["ANY", "Channel", "Group", "group", "world"],
    "tensor": ["ShardedTensor", "distribute", "empty", "from_local", "fromfunction", "full", "zeros"],
    "storage": ["create", "info", "load", "save"],
    "storage.resharding": ["reshard"],
    "split": ["SplitModel"],
    "pipeline": ["DROP", "Pipeline", "State"],
}
_MODULES = {"fft": "tensor.fft", "mindspore": "layout.mindspore"}

__all__ = [
    "ArgumentError",
    "Blocks",
    "CorruptionError",
    "Cyclic",
    "DeviceError",
    "Error",
    "IndexingError",
    "LaunchError",
    "Layout",
    "LayoutError",
    "Mesh",
    "MessageError",
    "MismatchError",
    "MissingExtraError",
    "PipelineError",
    "Plan",
    "RankLeftError",
    "RemoteError",
    "Segments",
    "Stopped",
    "StorageError",
    "UnknownNameError",
    "UnsupportedError",
    "WaitTimeoutError",
    "plan",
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
