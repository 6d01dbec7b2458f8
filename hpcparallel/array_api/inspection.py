"""The standard's way to ask a library what it can do."""

from typing import Any

import numpy as np

from ..device.backends import cuda
from ..errors import DeviceError, MissingExtraError
from ..layout.limits import MAX_DIMENSIONS


class __array_namespace_info__:
    """The capabilities, devices and dtypes of `hp.array_api`. Not collective."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_DIMENSIONS}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> list[str]:
        try:
            return ["cpu", *(f"cuda:{index}" for index in range(cuda.device_count()))]
        except (DeviceError, MissingExtraError):
            return ["cpu"]

    def default_dtypes(self, *, device: str | None = None) -> dict[str, Any]:
        return dict(np.__array_namespace_info__().default_dtypes())

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, Any]:
        return dict(np.__array_namespace_info__().dtypes(kind=kind))
