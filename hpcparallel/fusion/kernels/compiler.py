"""Compiles kernels with Numba. This is the only module that imports it.

Nothing is kept on disk, so ranks that start together share no files. Kernels take addresses as integers: then
one serves any number of dimensions, and a call costs no look at its arguments' types.
"""

import math
import threading
import warnings
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .text import DTYPES

# Numba never frees machine code, which takes about half a MiB a kernel. So dropping old ones would not help.
MOST_KERNELS = 1024

# The words of a bound kernel's header.
KERNEL, FRAME, TABLE, DIMENSIONS, POINTERS, STARTS, BASES = range(7)

_WORD: Any = types.int64
_kernels: dict[str, Any] = {}
_lock = threading.Lock()


@intrinsic  # type: ignore[untyped-decorator]
def pointer(_: Any, address: Any, element: Any) -> Any:
    """Return an address as a pointer. Numba can't store a boolean through one, so those are bytes."""
    result = types.CPointer(types.uint8 if element.instance_type == types.boolean else element.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(_WORD, element), generate


@intrinsic  # type: ignore[untyped-decorator]
def select(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Choose without a branch, which compiles faster, and leaves the loop fit to be vectorised."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*arguments)

    return chosen(types.boolean, chosen, chosen), generate


@intrinsic  # type: ignore[untyped-decorator]
def invoke(_: Any, function: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    """Call a C function of five words. Both NumPy's loops and our kernels are such functions."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * 5)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.int32(*[_WORD] * 6), generate


def _run_tiles(header_at: int, first: int, last: int) -> None:
    """Call the kernel for each plane of some tiles.

    A row of the table has a tile's extents, each pointer's base and offset, and its strides by dimension.
    """
    header = pointer(header_at, _WORD)
    dims, count = header[DIMENSIONS], header[POINTERS]
    starts = pointer(header[STARTS], _WORD)
    for number in range(first, last):
        at = header[TABLE] + 8 * number * (dims + count * (2 + dims))
        tile, strides_at = pointer(at, _WORD), at + 8 * (dims + 2 * count)
        strides, planes = pointer(strides_at, _WORD), 1
        for dim in range(dims - 2):
            planes *= tile[dim]
        for plane in range(planes):
            for k in range(count):
                starts[k] = header[BASES + tile[dims + k]] + tile[dims + count + k]
            rest = plane
            for dim in range(dims - 3, -1, -1):
                index, rest = rest % tile[dim], rest // tile[dim]
                for k in range(count):
                    starts[k] += index * strides[dim * count + k]
            last_two = strides_at + 8 * (dims - 2) * count
            invoke(header[KERNEL], header[STARTS], last_two, tile[dims - 2], tile[dims - 1], header[FRAME])


def _compile(function: Any, signature: Any) -> Any:
    return numba.cfunc(signature, error_model="numpy", boundscheck=False)(function)


_driver = _compile(_run_tiles, types.void(_WORD, _WORD, _WORD))
run_tiles = _driver.ctypes

_NAMES = {"pointer": pointer, "select": select, "invoke": invoke, "sqrt": math.sqrt}
_NAMES |= {"boolean": types.boolean} | {each.name: numba.from_dtype(each) for each in DTYPES}


def kernel_for(text: str) -> int | None:
    """Return the address of the compiled kernel, or None if there is no room for another."""
    with _lock:
        if text not in _kernels:
            if len(_kernels) >= MOST_KERNELS:
                warnings.warn(
                    f"hp.fuse has compiled {MOST_KERNELS} kernels, which is its limit. Expressions of any "
                    "other structure now run as usual.",
                    RuntimeWarning,
                    stacklevel=1,
                )
                return None
            names = dict(_NAMES)
            exec(text, names)
            _kernels[text] = _compile(names["kernel"], types.int32(*[_WORD] * 5))
        return int(_kernels[text].address)
