"""PyTorch's tensors as NumPy or CuPy arrays, and back, through DLPack. Neither way copies.

NumPy's DLPack has no bfloat16 or float8, so those cross as integers of their width.
"""

import sys
from typing import Any

from ..dtypes import DType, as_dtype, is_extended
from ..errors import UnsupportedError, import_extra
from .backends import cuda
from .interop import import_array


def is_torch_tensor(value: Any) -> bool:
    """Return whether `value` is a torch tensor. This never imports PyTorch."""
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ()))


def dtype_of(tensor: Any) -> DType:
    return as_dtype(str(tensor.dtype).removeprefix("torch."))


def is_marked(tensor: Any) -> bool:
    """Return whether a view is only marked as conjugated or negated, which DLPack can't say."""
    return bool(tensor.is_conj() or tensor.is_neg())


def array_of(tensor: Any) -> Any:
    """Return a view of a tensor's values, which autograd knows nothing of, or a copy if it `is_marked`."""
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
    dtype, plain = dtype_of(tensor), tensor.detach().resolve_conj().resolve_neg()
    if is_extended(dtype):
        plain = plain.view(getattr(torch, _integers(dtype)))
    if tensor.is_cuda:
        array = cuda.as_array(plain)
    else:
        array = import_array(plain)
        if is_marked(tensor) or tensor.requires_grad:  # A write would be lost, or autograd would miss it.
            array.flags.writeable = False
        elif not array.flags.writeable:  # Older releases can't say through DLPack that memory is writable.
            array = plain.numpy()
    return array.view(dtype) if is_extended(dtype) else array


def tensor_of(array: Any) -> Any:
    """Return a torch tensor that views a writable array without negative strides."""
    torch, dtype = import_extra("torch", "torch", "A torch tensor"), array.dtype
    if not is_extended(dtype):
        return torch.from_dlpack(array)
    return torch.from_dlpack(array.view(_integers(dtype))).view(getattr(torch, dtype.name))


def _integers(dtype: DType) -> str:
    return f"int{8 * dtype.itemsize}"
