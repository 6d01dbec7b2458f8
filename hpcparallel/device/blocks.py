"""Blocks, the arrays that hold shards, handled alike on every device.

A block is a NumPy array on "cpu", a CuPy array on "cuda:N" and a DeviceTensor on "ascend:N". Each has
`shape`, `dtype`, `ndim`, `size` and `nbytes`. Every function here returns with its work finished.
"""

import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from ..dtypes import Array, DType
from ..layout.shapes import Shape
from . import copies, cupy_namespace, recycling
from .backends import ascend, cuda
from .devices import open_device
from .devices import set_place_on_node as set_place_on_node
from .host import HostMemory
from .memory import Memory, Strided, bounds
from .tensor import DeviceTensor
from .torch_tensors import array_of, is_torch_tensor

Block: TypeAlias = Any

# NumPy's scalars count as 0-d blocks, because its operations return them.
_HOST = (np.ndarray, np.generic)


def resolve(device: str) -> str:
    """Return the full name of a device that is present, such as "cuda:1" for "cuda"."""
    return "cpu" if device == "cpu" else open_device(device).name


def may_be_on_gpu() -> bool:
    """Return quickly whether any block of this process can be on a GPU."""
    return "cupy" in sys.modules


def is_block(value: Any) -> bool:
    """Return whether `value` is an array on some device, which `as_block` takes without a copy."""
    if isinstance(value, (np.ndarray, DeviceTensor)) or is_torch_tensor(value):
        return True
    return hasattr(value, "__cuda_array_interface__")


def as_block(value: Any) -> Block:
    """Return `value` as a block on the device where it already is, without a copy if possible."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, DeviceTensor):
        value.synchronize()
        return value if value.device.startswith("ascend") else value.as_array()
    if is_torch_tensor(value):
        return array_of(value)
    if hasattr(value, "__cuda_array_interface__"):
        return cuda.as_array(value)
    if isinstance(value, list | tuple) and value and is_torch_tensor(value[0]):
        return np.asarray([array_of(each) if is_torch_tensor(each) else each for each in value])
    return np.asarray(value)


def device_of(block: Block) -> str:
    if isinstance(block, _HOST):
        return "cpu"
    return block.device if isinstance(block, DeviceTensor) else f"cuda:{block.device.id}"


def memory_of(block: Block) -> Memory:
    if isinstance(block, np.ndarray):
        return HostMemory(block)
    if isinstance(block, DeviceTensor):
        return block.memory()
    return open_device(device_of(block)).backend.memory(cuda.raw_array_of(block), None)


def empty(shape: Shape, dtype: DType, device: str) -> Block:
    """Allocate a row-major block."""
    if device == "cpu":
        return np.empty(shape, dtype)
    opened = open_device(device)
    if opened.kind != "cuda":
        return DeviceTensor.empty(shape, dtype, device)
    try:
        return cuda.empty(shape, np.dtype(dtype), opened.index)
    except MemoryError:
        opened.pool.empty_cache()  # CuPy has emptied its own cache, but doesn't know of ours
        opened.synchronize()  # this frees the targets that peers have closed
    return cuda.empty(shape, np.dtype(dtype), opened.index)


def empty_shard(shape: Shape, dtype: DType, device: str) -> Block:
    """Allocate a block as `empty` does. On the host, a large one reuses the memory of a freed block."""
    return recycling.empty(shape, dtype) if device == "cpu" else empty(shape, dtype, device)


def staging(nbytes: int, device: str) -> Array:
    """Return host bytes that `device` copies to and from at full speed.

    They last as long as any view of them.
    """
    return np.empty(nbytes, np.uint8) if device == "cpu" else open_device(device).staging(nbytes)


def fill(block: Block, value: Any) -> None:
    """Set every element to a scalar, or to a host array that broadcasts to the block."""
    if isinstance(block, np.ndarray):
        block[...] = value
        return
    # A tuple may be one structured value.
    seed = np.empty(() if isinstance(value, tuple) and block.dtype.names else np.shape(value), block.dtype)
    seed[...] = value
    while seed.ndim > block.ndim and len(seed) == 1:  # NumPy's assignment drops these
        seed = seed[0, ...]
    strides = np.broadcast_to(seed, block.shape).strides
    if seed.size == block.size:
        assign(block, seed.reshape(block.shape))
    elif block.size:
        source = memory_of(copy_to(seed, device_of(block)))
        source.strides = strides
        copies.copy_within(memory_of(block), source, block.shape, seed.itemsize)


def overwrite(block: Block, values: Any) -> None:
    """Do `block[...] = values`, with values on any device."""
    device = device_of(block)
    origin = device_of(values := as_block(values)) if is_block(values) else "cpu"
    if origin == device and device.startswith("cuda"):
        namespace(device)
        block[...] = values
        synchronize(device)
    else:
        fill(block, values if origin == "cpu" else on_host(values))


def assign(target: Block, source: Block) -> None:
    """Copy between two blocks of one shape and dtype that don't overlap, on any devices."""
    assert (target.shape, target.dtype) == (source.shape, source.dtype)
    to, origin, itemsize = device_of(target), device_of(source), target.dtype.itemsize
    if to == origin == "cpu":
        target[...] = source
    elif origin == "cpu":
        copies.upload(memory_of(target), np.asarray(source), open_device(to))
    elif to == "cpu":
        copies.download(target, memory_of(source), open_device(origin))
    elif to == origin:
        copies.copy_within(memory_of(target), memory_of(source), target.shape, itemsize)
    else:
        # CUDA copies from any host memory, but Ascend queues copies only from memory that it pinned.
        via = open_device(to if to.startswith("ascend") else origin)
        copies.copy_across(memory_of(target), memory_of(source), target.shape, itemsize, via)


def view(block: Block, index: tuple[slice, ...]) -> Block:
    """Return a view of part of a block."""
    return block[(*index, ...)]


def is_contiguous(block: Block) -> bool:
    """Return whether the block is row-major without gaps."""
    if type(block) is not np.ndarray and isinstance(block, DeviceTensor):
        return block.is_contiguous
    return bool(block.flags.c_contiguous)


def is_writable(block: Block) -> bool:
    if isinstance(block, _HOST):
        return bool(block.flags.writeable)
    if isinstance(block, DeviceTensor):
        return block.writable
    if block.flags.c_contiguous:
        return True
    # CuPy has no read-only arrays. Where elements share memory, as after a broadcast, writes would race.
    low, high = _address_range(block)
    return bool(high - low >= block.nbytes)


def may_overlap(a: Block, b: Block) -> bool:
    if isinstance(a, _HOST) and isinstance(b, _HOST):
        return bool(np.may_share_memory(a, b))
    if device_of(a) != device_of(b) or a.size == 0 or b.size == 0:
        return False
    (a_low, a_high), (b_low, b_high) = _address_range(a), _address_range(b)
    return a_low < b_high and b_low < a_high


def copy_to(block: Block, device: str) -> Block:
    """Return a new row-major copy, on any device."""
    if device == "cpu" and isinstance(block, _HOST):
        return np.array(block, order="C")
    source = as_block(block)
    copy = empty(source.shape, source.dtype, device)
    assign(copy, source)
    return copy


def on_host(block: Block) -> Array:
    """Return the block itself if it is a NumPy array, and otherwise a copy on the host."""
    if isinstance(block, _HOST) or not is_block(block):
        return np.asarray(block)
    copy: Array = copy_to(block, "cpu")
    return copy


def namespace(device: str) -> ModuleType:
    """Return NumPy, or its twin on CuPy, to compute on a device's blocks. Raise if neither can.

    That GPU becomes CuPy's current device, so that results are made on the device of their operands. This
    waits for it, as the user may have queued work on a stream that CuPy's current one doesn't wait for.
    """
    if device == "cpu":
        return np
    opened = open_device(device)
    if opened.kind != "cuda":
        raise ascend.cannot_compute(opened.name)
    cuda.make_current(opened.index)
    opened.synchronize()
    return cupy_namespace


def synchronize(device: str) -> None:
    """Wait for what `namespace(device)` has queued."""
    if device != "cpu":
        open_device(device).synchronize()


def _address_range(block: Block) -> tuple[int, int]:
    address = block.address if isinstance(block, DeviceTensor) else cuda.raw_array_of(block).address
    return bounds(Strided(address, block.shape, block.strides, block.dtype.itemsize))
