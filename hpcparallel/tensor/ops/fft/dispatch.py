"""Fourier transforms.

These are the functions of `np.fft`. Unlike SciPy's, they take `out=`, repeated axes, and None in `s`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ....errors import ArgumentError
from ....layout.shapes import as_dimension, is_list
from ...primitives.elementwise import apply_function
from ...registry import operation
from ...sharded import ShardedTensor
from .transform import shift, transform


def _over_axes(name: str, a: Any, s: Any, axes: Any, norm: Any) -> ShardedTensor:
    if not isinstance(a, ShardedTensor):
        return transform(name, a, s, axes, norm, None)  # This raises.
    s, axes = (each if each is None else list(each) if is_list(each) else [each] for each in (s, axes))
    if axes is None:
        axes = range(a.ndim) if s is None else range(-len(s), 0)
    dims = [as_dimension(axis, a.ndim) for axis in axes]
    is_usual = len(set(dims)) == len(dims) and not any(n is None for n in s or ())
    if is_usual or (s is not None and len(s) != len(dims)):
        return transform(name, a, s, dims, norm, None)
    # NumPy takes the axes one at a time, with lengths that it works out beforehand.
    real = name.rstrip("2n")
    if s is None:
        s = [-1] * (len(dims) - 1) + [2 * (a.shape[dims[-1]] - 1) if real == "irfft" else -1]
    names = [real.replace("r", "")] * (len(dims) - 1) + [real]
    steps = [(each, a.shape[d] if n == -1 else n, d) for each, n, d in zip(names, s, dims, strict=True)]
    for each, n, dim in steps if real == "irfft" else steps[::-1]:
        a = transform(each, a, n, dim, norm, None)
    return a  # type: ignore[no-any-return]


def _delivered(name: str, result: ShardedTensor, a: ShardedTensor, axes: Any, out: Any) -> ShardedTensor:
    if out is None:
        # NumPy keeps half precision if a single step goes from real values to real values.
        is_half = a.dtype.type is np.float16 and result.dtype.kind == "f"
        is_one_step = (a.ndim if axes is None else np.size(axes)) == 1
        return result.astype(np.float16) if is_half and is_one_step else result
    if getattr(out, "shape", result.shape) != result.shape:
        raise ArgumentError(f"The result of {name} has shape {result.shape}, but out= has {out.shape}.")
    return apply_function("positive", result, out=out)


def _declare(name: str) -> None:
    usual_axes = (-2, -1) if name.endswith("2") else None

    def along_one(a: ShardedTensor, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
        return _delivered(name, transform(name, a, n, axis, norm, None), a, axis, out)

    def along_many(
        a: ShardedTensor, s: Any = None, axes: Any = usual_axes, norm: Any = None, out: Any = None
    ) -> Any:
        return _delivered(name, _over_axes(name, a, s, axes, norm), a, s if axes is None else axes, out)

    def shifted(x: ShardedTensor, axes: Any = None) -> Any:
        return shift(name, x, axes)

    function: Any = shifted if "shift" in name else along_one if name.endswith("fft") else along_many
    function.__doc__ = f"Call `hp.fft.{name}`."
    operation(getattr(np.fft, name))(function)


for _stem in ("fft", "ifft", "rfft", "irfft"):
    for _ending in ("", "2", "n"):
        _declare(_stem + _ending)
for _name in ("hfft", "ihfft", "fftshift", "ifftshift"):
    _declare(_name)
