"""Transforms a vector that is cut. It has no other dimension to move the cut to.

The vector is folded into a matrix (the four-step method). If its length has no suitable factor, the transform
becomes a convolution of a length that has one (Bluestein's method). A rank then holds 8 to 15 shards.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....device import blocks
from ....dtypes import Array
from ....layout import Layout
from ....layout.propagation import even_blocks
from ....layout.runs import indices_at
from ...creation import zeros
from ...sharded import ShardedTensor, in_layout
from .local import working_dtype
from .pencils import FftSpec, transform_pencils

_TWISTED_AT_ONCE = 1 << 14


def fourier_vector(job: FftSpec, t: ShardedTensor) -> Any:
    """Return the Fourier transform of a vector, in even blocks. Collective."""
    (length,) = job.lengths.values()
    result = forward(_full_input(job, t, length))
    if job.is_inverse:
        np.conjugate(result, out=result)
    if (divisor := job.divisor(np.finfo(result.dtype).dtype.type(length))) != 1:
        result /= divisor
    if job.kind == "rfftn":
        return result[: length // 2 + 1]
    return result.real if job.kind == "irfftn" else result


def _full_input(job: FftSpec, t: ShardedTensor, length: int) -> Any:
    """Return all `length` complex points. An inverse is the forward transform between two conjugations."""
    values = as_complex(t)
    if job.kind == "irfftn":
        values = padded(values, length // 2 + 1)
        values = np.concatenate([values, values[(length - 1) // 2 : 0 : -1].conj()])
    return padded(np.conjugate(values, out=values) if job.is_inverse else values, length)


def as_complex(t: ShardedTensor) -> Any:
    """Return a complex copy."""
    return t.astype(np.result_type(working_dtype(t.dtype), np.complex64))


def forward(t: Any) -> Any:
    """Return the unscaled transform of a complex vector in even blocks.

    Each step replaces `t`, so a caller that keeps no reference to it saves a shard.
    """
    (length,), by_rows = t.shape, t.layout
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if rows < min(by_rows.mesh.size, math.isqrt(length) // 2):
        return _by_convolution(t)
    t = t.reshape(rows, -1, layout=Layout(by_rows.mesh, None, "x"))
    t = twist(_along(t, 0), lambda row, column: row * column, length)
    t = _along(t, 1)
    t = t.T
    return t.reshape(length, layout=by_rows)


def _along(matrix: ShardedTensor, dim: int) -> Any:
    spec = FftSpec("fftn", {dim: matrix.shape[dim]}, None, None)
    return transform_pencils(spec, matrix, may_overwrite=True)


def _by_convolution(t: Any) -> Any:
    (length,) = t.shape
    room = 1 << (2 * length - 2).bit_length()

    def chirped(values: Any) -> Any:
        return twist(values, lambda index: _square_modulo(index, 2 * length), 2 * length)

    def kernel() -> Any:
        values = padded(chirped(np.ones_like(t)).conj(), room)
        values[: room - length : -1] = values[1:length]
        return values

    product = forward(kernel())
    product *= forward(padded(chirped(t.copy()), room))
    return chirped(forward(np.conjugate(product, out=product))[:length].conj()) / room


def twist(t: Any, steps: Callable[..., Array], period: int) -> Any:
    """Multiply `t` in place by exp(-2 pi i steps / period), where `steps` is a function of the indices."""
    block, region = t.local, t.layout.place(t.shape).region_of(t.group.rank)
    if not block.size:
        return t
    real, xp = np.result_type(np.finfo(t.dtype).dtype, np.float64).type, blocks.namespace(t.device)
    unit, columns = -8j * np.arctan(real(1)) / period, [t.coords(dim) for dim in range(1, t.ndim)]
    count = max(1, _TWISTED_AT_ONCE * len(block) // block.size)
    for start in range(0, len(block), count):
        rows = indices_at(region[0], np.arange(start, min(start + count, len(block))))
        block[start : start + count] *= xp.asarray(np.exp(unit * steps(*np.ix_(rows, *columns))))
    blocks.synchronize(t.device)
    return t


def _square_modulo(numbers: Array, modulus: int) -> Array:
    """Square in digits of 16 bits, because the square of an index can overflow."""
    total = np.zeros_like(numbers)
    for shift in (32, 16, 0):
        total = ((total << 16) + numbers * (numbers >> shift & 0xFFFF)) % modulus
    return total


def padded(t: Any, length: int) -> Any:
    """Return the vector cropped or padded with zeros, in even blocks."""
    layout = even_blocks(t.layout.mesh, (length,), [0])
    if t.shape[0] >= length:
        return in_layout(t if t.shape[0] == length else t[:length], layout)
    result = zeros(length, layout, t.dtype, group=t.group, device=t.device)
    result[: t.shape[0]] = t
    return result
