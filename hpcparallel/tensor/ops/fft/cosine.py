"""The cosine and sine transforms of a vector that is cut, by way of its Fourier transform.

Types 2 to 4 take one of the same length (Makhoul's method), and type 1 one of twice the length.
"""

from typing import Any

import numpy as np

from ...sharded import ShardedTensor
from .four_step import as_complex, forward, padded, twist
from .local import working_dtype
from .pencils import FftSpec


def cosine_vector(job: FftSpec, t: ShardedTensor) -> Any:
    """Return the cosine or sine transform of a vector. Collective."""
    if t.dtype.kind == "c":
        result = as_complex(cosine_vector(job, t.real))
        result += 1j * cosine_vector(job, t.imag)
        return result
    (length,), is_sine, is_ortho = job.lengths.values(), "dst" in job.kind, job.norm == "ortho"
    order = 5 - job.type if job.is_inverse and job.type in (2, 3) else job.type
    x = padded(t.astype(working_dtype(t.dtype)), length)
    real = x.dtype.type
    # A sine transform of type 2 to 4 is the cosine transform, with one side reversed and the other's signs
    # alternating.
    if is_sine and order != 1:
        x = _alternated(x) if order == 2 else x[::-1]
    ends = slice(None, None, length - 1) if order == 1 and not is_sine else None
    if is_ortho and (scaled := slice(1) if order == 3 else ends):
        x[scaled] *= np.sqrt(real(2))
    x = _sine_1(x) if is_sine and order == 1 else _COSINES[order](x, length)
    if is_ortho and (scaled := slice(1) if order == 2 else ends):
        x[scaled] /= np.sqrt(real(2))
    if is_sine and order != 1:
        x = x[::-1] if order == 2 else _alternated(x)
    x /= job.divisor(real(2 * length + (order == 1) * (2 if is_sine else -2)))
    return x


def _alternated(x: Any) -> Any:
    x[1::2] *= -1
    return x


def _joined(*parts: Any) -> Any:
    """Return the parts end to end, as a complex vector in even blocks."""
    joined = np.concatenate(parts, dtype=np.result_type(parts[0].dtype, np.complex64))
    return padded(joined, joined.size)


def _odd_backwards(length: int) -> slice:
    return slice(length - 1 - length % 2, 0, -2)


def _sine_1(x: Any) -> Any:
    zero = np.zeros(1, x.dtype)
    return forward(_joined(zero, -x, zero, x[::-1]))[1 : x.size + 1].imag


def _cosine_1(x: Any, n: int) -> Any:
    return forward(_joined(x, x[-2:0:-1]))[:n].real


def _cosine_2(x: Any, n: int) -> Any:
    return 2 * twist(forward(_joined(x[::2], x[_odd_backwards(n)])), lambda k: k, 4 * n).real


def _cosine_3(x: Any, n: int) -> Any:
    x[:1] /= 2
    folded = 2 * forward(twist(_joined(x), lambda k: k, 4 * n)).real
    x[::2], x[_odd_backwards(n)] = folded[: (n + 1) // 2], folded[(n + 1) // 2 :]
    return x


def _cosine_4(x: Any, n: int) -> Any:
    spectrum = forward(twist(_joined(x[::2], -x[_odd_backwards(n)]), lambda m: m, 2 * n))
    return 2 * twist(spectrum, lambda k: 2 * k + 1, 8 * n).real


_COSINES: dict[int | None, Any] = {1: _cosine_1, 2: _cosine_2, 3: _cosine_3, 4: _cosine_4}
