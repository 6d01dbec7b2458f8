"""Checks and makes the torch tensors that hold shards."""

from typing import Any

import torch

from ..comm import CommContext, check_collective
from ..comm.messaging.wire import as_plain_block
from ..comm.runtime import control
from ..device import DeviceTensor, blocks
from ..device.torch_tensors import dtype_of, tensor_of
from ..errors import LayoutError, UnsupportedError
from ..layout import Layout, Shape
from ..tensor import ShardedTensor
from ..tensor.lost_writes import stop_watching


def as_tensor(array: Any) -> torch.Tensor:
    """Return a torch tensor that shares the memory of an array, or of this rank's shard.

    Not collective. Unlike `torch.from_dlpack`, it takes NumPy's bfloat16 and float8 too. An array that is
    read-only, reversed or byte-swapped is copied.

    Parameters
    ----------
    array : array or ShardedTensor
        A NumPy or CuPy array, or a tensor whose `.local` is one.

    Returns
    -------
    torch.Tensor

    Examples
    --------
    >>> hp.torch.as_tensor(hp.ones(4, hp.Layout(world.mesh("x"), "x"), "bfloat16"))
    tensor([1., 1.], dtype=torch.bfloat16)
    """
    if isinstance(array, torch.Tensor):
        return array
    if isinstance(array, ShardedTensor):
        stop_watching(array)  # The user may read it through the result.
        array = array.local
    if isinstance(block := as_plain_block(array), DeviceTensor):
        raise UnsupportedError(f"PyTorch can't view memory on {block.device}. Copy it to the CPU first.")
    tensor: torch.Tensor = tensor_of(block)
    return tensor


def require_tensor(x: Any, call: str) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise UnsupportedError(
            f"{call} takes this rank's part as a torch tensor, not a {type(x).__name__}.\n"
            "Convert an array, or a ShardedTensor's shard, with hp.torch.as_tensor."
        )
    return x


def empty(shape: Shape, like: torch.Tensor) -> torch.Tensor:
    if like.device.type != "cpu":
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    # PyTorch gives a large block back to the kernel, which then has to clear the pages of the next.
    tensor: torch.Tensor = tensor_of(blocks.empty_shard(shape, dtype_of(like), "cpu"))
    return tensor


def widened(x: torch.Tensor) -> torch.Tensor:
    """Return a tensor to add up. Floats narrower than float32 would lose the later addends."""
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def shard_in(layout: Layout, shape: Shape, x: Any, context: CommContext, call: str) -> torch.Tensor:
    """Return `x`, or outside the mesh a shard without elements. Collective if there are such ranks."""
    if layout.mesh.size == context.size:
        return require_tensor(x, call)
    is_member = layout.mesh.position(context.rank) is not None
    if not is_member and x is not None and require_tensor(x, call).numel():
        raise LayoutError(
            f"rank {context.rank} is outside the mesh of {layout!r}, but passed a tensor of shape "
            f"{tuple(x.shape)}.\nPass None there, or a tensor without elements."
        )
    _, dtype, device = described_by(layout.mesh.ranks[0], x, context, call)
    if is_member:
        return require_tensor(x, call)
    return absent(x, layout.local_shape(shape, context.rank), dtype, device)


def described_by(root: int, x: Any, context: CommContext, call: str) -> tuple[Shape, torch.dtype, str]:
    """Return the shape, dtype and kind of device of the root's tensor. Collective."""
    with check_collective(context, call) as agreement:
        agreement["root"], told = root, None
        if context.rank == root:
            told = require_tensor(x, call).shape, str(x.dtype).removeprefix("torch."), x.device.type
        agreement.then(lambda: control.broadcast_json(context, told, root))
    shape, dtype, device = agreement.result
    return tuple(shape), getattr(torch, dtype), device


def absent(x: torch.Tensor | None, shape: Shape, dtype: torch.dtype, device: str) -> torch.Tensor:
    """Return a shard without elements. It depends on `x`, so that a backward pass goes on through that."""
    if x is None:
        return torch.empty(shape, dtype=dtype, device=device)
    return x.reshape(-1)[:0].to(dtype).reshape(shape)
