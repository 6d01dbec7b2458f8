"""Keeps plans loading that were pickled when the planner's modules were directly in `hpcparallel.layout`.

A pickle names each class by its module, so those modules are registered here under their old names. Such a
pickle also holds the plan's moves. They are dropped, because `Plan.__setstate__` plans them again.
"""

import sys
from types import ModuleType
from typing import Any

from .planner import costs, index_maps, plans, transfer


class _DroppedType(type):
    def __getattr__(cls, name: str) -> None:
        # Some versions of Python pickle a member of an enum as an attribute of its class.
        if name.startswith("_"):
            raise AttributeError(name)


class _Dropped(metaclass=_DroppedType):
    """A stand-in for any part of a pickled move."""

    def __init__(self, *_: object) -> None:
        pass


_OLD_MODULES: dict[str, dict[str, Any]] = {
    "plans": {"Plan": plans.Plan},
    "costs": {"Costs": costs.Costs},
    "transfer": {
        "Transfer": transfer.Transfer,
        "Span": transfer.Span,
        "Walk": transfer.LocalIndexer,
        "CountedSpans": transfer.LazySpans,
    },
    "mapping": {"Identity": _Dropped, "_common_spans": index_maps._common_spans},
    "moves": dict.fromkeys(["Call", "Collective", "Lines", "Move", "Summation"], _Dropped),
    "pairing": dict.fromkeys(["_InTurn", "_Nearest"], _Dropped),
    "reshaping": dict.fromkeys(["Reshaping", "_Flattening"], _Dropped),
}


def register() -> None:
    """Make the old module names importable."""
    for name, members in _OLD_MODULES.items():
        module = ModuleType(f"{__package__}.{name}")
        vars(module).update(members)
        sys.modules[module.__name__] = module
