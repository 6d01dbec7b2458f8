"""Tells a temporary from a value that has a name, by its reference count, as NumPy does to reuse memory.

In `a += f(a)`, the operand still exists while `a` is overwritten, but nothing can read it afterwards. If
such a value is used after all, it raises an error: a mistake here can't give wrong values.
"""

import dis
import sys
from types import FrameType
from typing import Any

from .deferred import DeferredTensor

_ASSIGNMENTS = {dis.opmap[name] for name in ("STORE_SUBSCR", "STORE_SLICE", "BINARY_OP") if name in dis.opmap}


def temporaries(arguments: tuple[Any, ...], caller: FrameType) -> list[DeferredTensor]:
    """Return the temporaries among the `*arguments` of a special method, which `caller` has set off."""
    # A call of the method by its name holds fewer references.
    if caller.f_code.co_code[caller.f_lasti] not in _ASSIGNMENTS:
        return []
    found = [
        arguments[at]
        for at in range(1, len(arguments))
        if sys.getrefcount(arguments[at]) == _REFERENCES and type(arguments[at]) is DeferredTensor
    ]
    if sys.version_info >= (3, 14):  # It doesn't count the operand that a local variable lends.
        found = [each for each in found if not any(each is named for named in caller.f_locals.values())]
    return found


class _ReferenceCounter:
    def __iadd__(*arguments: Any) -> Any:
        return sys.getrefcount(arguments[1])


def _references_to_a_temporary() -> Any:
    counter: Any = _ReferenceCounter()
    counter += object()
    return counter


_REFERENCES = _references_to_a_temporary()
