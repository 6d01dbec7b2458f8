"""Transforms a vector that is cut. It has no other dimension to move the cut to.

The vector is folded into a matrix (the four-step method). If its length has no suitable factor, the transform
becomes a convolution of a length that has one (Bluestein's method). A rank then holds about 12 shards.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....device import blocks
from ....dtypes import Array
from ....layout import Layout
from ....layout.propagation import even_blocks, resized
from ...creation import fromfunction, zeros
from ...sharded import ShardedTensor, in_layout
from .local import working_dtype
from .pencils import FftSpec, transform_pencils


def transform_vector(kind: str, t: ShardedTensor, length: int, norm: str | None) -> ShardedTensor:
    """Return the transform, cut like `t`. Collective."""
    is_inverse = kind in ("ifftn", "irfftn")
    values: Any = t.astype(np.result_type(working_dtype(t.dtype), np.complex64))
    if kind == "irfftn":
        half = _padded(values, length // 2 + 1)
        values = np.concatenate([half, half[(length - 1) // 2 : 0 : -1].conj()])
    values = _padded(values, length)
    result: Any = _forward(values.conj()).conj() if is_inverse else _forward(values)
    if norm == "ortho" or is_inverse != (norm == "forward"):
        points = np.finfo(result.dtype).dtype.type(length)
        result /= np.sqrt(points) if norm == "ortho" else points
    result = result[: length // 2 + 1] if kind == "rfftn" else result.real if kind == "irfftn" else result
    return in_layout(result, resized(t.layout, t.shape, result.shape))


def _forward(t: ShardedTensor) -> Any:
    (length,) = t.shape
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if rows < min(t.layout.mesh.size, math.isqrt(length) // 2):
        return _by_convolution(t)
    by_rows = t.layout
    matrix = _along(t.reshape(rows, -1, layout=Layout(by_rows.mesh, None, "x")), 0)
    matrix *= _twiddles(matrix, lambda row, column: row * column, length)
    return _along(matrix, 1).T.reshape(length, layout=by_rows)


def _along(matrix: ShardedTensor, dim: int) -> Any:
    spec = FftSpec("fftn", {dim: matrix.shape[dim]}, None, None)
    return transform_pencils(spec, matrix, may_overwrite=False)


def _by_convolution(t: ShardedTensor) -> Any:
    (length,) = t.shape
    chirp: Any = _twiddles(t, lambda index: _square_modulo(index, 2 * length), 2 * length)
    room = 1 << (2 * length - 2).bit_length()
    kernel = _padded(chirp.conj(), room)
    kernel[: room - length : -1] = kernel[1:length]
    product = _forward(_padded(t * chirp, room)) * _forward(kernel)
    return _forward(product.conj())[:length].conj() * chirp / room


def _twiddles(like: ShardedTensor, steps: Callable[..., Array], period: int) -> ShardedTensor:
    """Return exp(-2 pi i steps / period), where `steps` is a function of the indices."""
    real = np.result_type(np.finfo(like.dtype).dtype, np.float64).type
    unit = -8j * np.arctan(real(1)) / period
    return fromfunction(
        lambda *indices: np.exp(unit * steps(*indices)),
        like.shape,
        like.layout,
        like.dtype,
        group=like.group,
        device=blocks.device_of(like.local),
    )


def _square_modulo(numbers: Array, modulus: int) -> Array:
    """Square in digits of 16 bits, because the square of an index can overflow."""
    total = np.zeros_like(numbers)
    for shift in (32, 16, 0):
        total = ((total << 16) + numbers * (numbers >> shift & 0xFFFF)) % modulus
    return total


def _padded(t: Any, length: int) -> ShardedTensor:
    """Return the vector cropped or padded with zeros, in even blocks."""
    layout = even_blocks(t.layout.mesh, (length,), [0])
    if t.shape[0] >= length:
        return in_layout(t if t.shape[0] == length else t[:length], layout)
    result = zeros(length, layout, t.dtype, group=t.group, device=t.device)
    result[: t.shape[0]] = t
    return result
