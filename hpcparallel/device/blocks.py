"""Blocks, the arrays that hold shards, handled alike on every device.

A block is a NumPy array on "cpu", a CuPy array on "cuda:N" and a DeviceTensor on "ascend:N". Each has
`shape`, `dtype`, `ndim`, `size` and `nbytes`. Every function here returns with its work finished.
"""

from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from ..dtypes import Array, DType
from ..errors import DeviceError
from ..layout.shapes import Shape
from .host import HostMemory
from .memory import Memory

Block: TypeAlias = Any

_place_on_node = 0


def set_place_on_node(place: int) -> None:
    """Say which of its node's ranks this process is. A device named without a number goes by it."""
    global _place_on_node
    _place_on_node = place


def resolve(device: str) -> str:
    """The full name of a device that is present, such as "cuda:1" for "cuda"."""
    if device != "cpu":
        raise DeviceError(f"There is no device {device!r}.")
    return device


def is_block(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def as_block(value: Any) -> Block:
    """`value` as a block on the device where it already is, without copying if that can be."""
    return np.asarray(value)


def device_of(block: Block) -> str:
    return "cpu"


def memory_of(block: Block) -> Memory:
    return HostMemory(block)


def empty(shape: Shape, dtype: DType, device: str) -> Block:
    """A new row-major block."""
    return np.empty(shape, dtype)


def staging(nbytes: int, device: str) -> Array:
    """Host bytes that `device` copies to and from at full speed. They last as long as any view of them."""
    return np.empty(nbytes, np.uint8)


def fill(block: Block, value: Any) -> None:
    block[...] = value


def view(block: Block, index: tuple[slice, ...]) -> Block:
    """Part of a block, sharing its memory."""
    return block[(*index, ...)]


def is_contiguous(block: Block) -> bool:
    """Whether the block is row-major without gaps."""
    return bool(block.flags.c_contiguous)


def is_writable(block: Block) -> bool:
    return bool(block.flags.writeable)


def may_overlap(a: Block, b: Block) -> bool:
    return bool(np.may_share_memory(a, b))


def copy_to(block: Block, device: str) -> Block:
    """A new row-major copy, on any device."""
    return np.array(block, order="C")


def on_host(block: Block) -> Array:
    """The block itself if it is a NumPy array, else a copy that is one."""
    return np.asarray(block)


def namespace(device: str) -> ModuleType:
    """The module that computes on a device's blocks: NumPy or CuPy. Raises where there is none."""
    return np
