"""PyTorch's tensors as NumPy or CuPy arrays, and back, through DLPack. Neither way copies.

NumPy's DLPack has no bfloat16 or float8, so those cross as integers of their width.
"""

import sys
from typing import Any

import numpy as np

from ..dtypes import DType, as_dtype, is_extended
from ..errors import ArgumentError, UnsupportedError, import_extra
from .backends import cuda
from .interop import import_array


def is_torch_tensor(value: Any) -> bool:
    """Return whether `value` is a torch tensor. This never imports PyTorch."""
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ()))


def dtype_of(tensor: Any) -> DType:
    return as_dtype(str(tensor.dtype).removeprefix("torch."))


def is_virtual(tensor: Any) -> bool:
    """Return whether a tensor's memory doesn't hold its values.

    PyTorch only marks a tensor as conjugated, as negated or, for some gradients, as all zeros.
    """
    return bool(tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())


def can_be_written(tensor: Any) -> bool:
    """Return whether each element has memory of its own, which holds its value."""
    is_expanded = any(
        not step and extent > 1 for step, extent in zip(tensor.stride(), tensor.shape, strict=True)
    )
    return not (is_virtual(tensor) or (is_expanded and tensor.numel()))


def materialized(tensor: Any) -> Any:
    """Return a copy in memory of its own. A clone of a tensor that is marked as zeros would have none."""
    return (
        sys.modules["torch"]
        .empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        .copy_(tensor.detach())
    )


def array_of(tensor: Any) -> Any:
    """Return a view of a tensor's values, which autograd knows nothing of, or a copy if it `is_virtual`."""
    torch, kind = sys.modules["torch"], type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnsupportedError(
            f"A {kind.__name__} has no memory of its own.\n"
            "Pass a plain tensor, such as a DTensor's to_local()."
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(
            f"A torch tensor must be dense, and on the CPU or a CUDA device. This is "
            f"{'nested' if tensor.is_nested else tensor.layout}, on {tensor.device}.\n"
            "Convert it with to_dense() or cpu()."
        )
    dtype, plain = dtype_of(tensor), materialized(tensor) if is_virtual(tensor) else tensor.detach()
    if plain.numel() and not plain.untyped_storage().nbytes():
        raise ArgumentError(
            "This torch tensor's memory has been freed, as FSDP frees a parameter's between uses."
        )
    if is_extended(dtype):
        plain = plain.view(getattr(torch, _integers(dtype)))
    if tensor.is_cuda:
        array = cuda.as_array(plain)
    else:
        array = import_array(plain)
        if tensor.requires_grad or not can_be_written(tensor):  # Autograd would miss a write to the first.
            array.flags.writeable = False
        elif not array.flags.writeable:  # Older releases can't say through DLPack that memory is writable.
            array = plain.numpy()
    return array.view(dtype) if is_extended(dtype) else array


def tensor_of(array: Any) -> Any:
    """Return a torch tensor that views an array or, if PyTorch has no such views, a copy of it."""
    torch, dtype = import_extra("torch", "torch", "A torch tensor"), array.dtype
    if not isinstance(getattr(torch, dtype.name, None), torch.dtype):
        raise UnsupportedError(f"PyTorch has no dtype like {dtype}. Convert the array first.")
    is_read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    if is_read_only or not dtype.isnative or any(step < 0 or step % dtype.itemsize for step in array.strides):
        array = array.astype(dtype := dtype.newbyteorder("="), order="C")
    if not is_extended(dtype):
        return torch.from_dlpack(array)
    return torch.from_dlpack(array.view(_integers(dtype))).view(getattr(torch, dtype.name))


def _integers(dtype: DType) -> str:
    return f"int{8 * dtype.itemsize}"
