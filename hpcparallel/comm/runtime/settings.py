"""Settings from the environment."""

import math
import os

from ...errors import ArgumentError

_DEFAULT_TIMEOUT = 3600.0


def switch(name: str) -> bool:
    """Return whether an on-off setting is on, which it is unless it is set to 0."""
    text = os.environ.get(name, "").strip() or "1"
    if text not in ("0", "1"):
        raise ArgumentError(f"{name} must be 0 or 1, not {text!r}.")
    return text == "1"


def cuda_aware_mpi() -> bool:
    return os.environ.get("HPCPARALLEL_CUDA_AWARE_MPI") == "1"


def longest_wait() -> float:
    """Return HPCPARALLEL_TIMEOUT in seconds, or infinity if it is 0."""
    text = os.environ.get("HPCPARALLEL_TIMEOUT", "").strip()
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ArgumentError(
            f"HPCPARALLEL_TIMEOUT must be a number of seconds, or 0 for no limit, not {text!r}."
        )
    return seconds or math.inf
