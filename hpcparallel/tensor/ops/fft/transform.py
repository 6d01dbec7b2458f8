"""Checks the arguments of a transform, and picks the method that suits the layout."""

from typing import Any

import numpy as np

from ....comm import check_collective
from ....device.backends.cuda_calls import lacking
from ....dtypes import DType, accumulation_dtype
from ....errors import ArgumentError, UnsupportedError
from ....layout import Layout, Shape
from ....layout.propagation import cut_dims, even_blocks, have_equal_shards, resized
from ....layout.shapes import as_dimension, is_list, whole_number
from ...primitives.operands import as_dimensions, namespace_for
from ...primitives.slices import allocate
from ...redistribution import redistribute_often
from ...sharded import ShardedTensor, in_layout, resolved
from .cosine import cosine_vector
from .four_step import fourier_vector
from .pencils import FftSpec, transform_pencils

_NORMS = (None, "backward", "ortho", "forward")
_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}
# Each of these is the other, with the complex side conjugated and the opposite norm.
_HERMITIAN = {"hfft": "irfftn", "ihfft": "rfftn"}
# A shorter line is not worth its own collective calls, and may become whole on a rank.
_SHORTEST_LINE = 1 << 16


def transform(
    name: str, t: ShardedTensor, s: Any, axes: Any, norm: Any, layout: Layout | None, type: Any = None
) -> ShardedTensor:
    """Run the function of `hp.fft` that is called `name`. Collective."""
    context = _context_of(name, t)
    with check_collective(context, name) as agreement:
        xp = namespace_for(name, t.device, t)
        kind = _HERMITIAN.get(name) or name.rstrip("2n") + "n"
        _check_values(name, kind, t.dtype, norm)
        if name.endswith("fft"):
            s, axes = None if s is None else whole_number(s, "n", 1), as_dimension(axes, t.ndim)
        lengths = _lengths(name, kind, t.shape, s, axes)
        type = None if "fft" in kind else _checked_type(name, type, lengths)
        if xp is not np and type in (1, 4):
            raise lacking(f"{name} of type {type}")
        job = FftSpec(kind, lengths, _OPPOSITE_NORMS[norm] if name in _HERMITIAN else norm, layout, type)
        if layout is not None:
            context.check_layout(layout).place(job.shape_after(t.shape, list(lengths)))
        agreement.update(shape=t.shape, dtype=t.dtype, src=t.layout, dst=layout)
        agreement.update(lengths=tuple(lengths.items()), norm=norm, type=type)
    with check_collective(context, f"the end of {name}"):
        result: Any = _run(job, t.conj() if name == "hfft" and t.dtype.kind == "c" else t)
        if name == "ihfft":
            np.conjugate(result, out=result)
    return result  # type: ignore[no-any-return]


def shift(name: str, t: Any, axes: Any) -> ShardedTensor:
    """Run `fftshift` or `ifftshift`. Collective."""
    with check_collective(_context_of(name, t), name):
        listed = range(t.ndim) if axes is None else axes if is_list(axes) else [axes]
        dims = [as_dimension(axis, t.ndim) for axis in listed]
    sign = 1 if name == "fftshift" else -1
    return np.roll(t, [sign * (t.shape[dim] // 2) for dim in dims], dims)  # type: ignore[no-any-return]


def _context_of(name: str, t: Any) -> Any:
    if not isinstance(t, ShardedTensor):
        raise UnsupportedError(
            f"hp.fft.{name} takes a ShardedTensor, not a {type(t).__name__}.\nUse scipy.fft."
        )
    return t.group.context


def _run(job: FftSpec, t: ShardedTensor) -> ShardedTensor:
    work, dims = resolved(t) if job.lengths else t.astype(t.dtype), list(job.lengths)
    if any(_must_stay_cut(job, work, dim) for dim in dims):
        for dim in dims[::-1] if job.kind == "rfftn" else dims:
            step = job.along([dim])
            if _must_stay_cut(step, work, dim):
                work = _line_by_line(step, work, dim)
            else:
                work = transform_pencils(step, work, may_overwrite=work is not t)
    else:
        work = transform_pencils(job, work, may_overwrite=work is not t)
    if job.layout is None or have_equal_shards(work.layout, job.layout, work.shape):
        return ShardedTensor(work.local, work.shape, job.layout or work.layout, t.group)
    return redistribute_often(work, job.layout)


def _must_stay_cut(job: FftSpec, t: ShardedTensor, dim: int) -> bool:
    """Return whether `dim` is cut, and the others are too short to take its cut."""
    if dim not in cut_dims(t.layout, t.shape):
        return False
    if not (others := t.shape[:dim] + t.shape[dim + 1 :]):
        return True
    is_long = max(t.shape[dim], job.lengths[dim]) >= _SHORTEST_LINE
    return is_long and all(others) and 2 * max(others) <= t.layout.place(t.shape).cell_count


def _line_by_line(job: FftSpec, t: ShardedTensor, dim: int) -> ShardedTensor:
    """Transform each line along `dim` as a vector that is cut."""
    vector, shape = cosine_vector if job.type else fourier_vector, job.shape_after(t.shape, [dim])
    if t.ndim == 1:
        return in_layout(vector(job, t), resized(t.layout, t.shape, shape))
    result = None
    for at in np.ndindex(*shape[:dim], *shape[dim + 1 :]):
        index = (*at[:dim], slice(None), *at[dim:])
        line = vector(job, t[index])
        if result is None:
            result = allocate(t, shape, even_blocks(t.layout.mesh, shape, [dim]), line.dtype)
        result[index] = line
    assert result is not None
    return result


def _check_values(name: str, kind: str, dtype: DType, norm: Any) -> None:
    if not isinstance(norm, str | None) or norm not in _NORMS:
        raise ArgumentError(f"norm is one of {list(_NORMS)}, not {norm!r}.")
    if accumulation_dtype(dtype).kind not in "biufc":
        raise UnsupportedError(f"{name} needs numbers, not values of dtype {dtype}.")
    if kind == "rfftn" and dtype.kind == "c":
        complex_one = name.replace("r", "").replace("h", "")
        raise UnsupportedError(f"{name} needs real values, not {dtype}.\nUse {complex_one}, or pass t.real.")


def _checked_type(name: str, given: Any, lengths: dict[int, int]) -> int:
    if (number := whole_number(given, "type", None)) not in (1, 2, 3, 4):
        raise ArgumentError(f"The type of {name} is 1, 2, 3 or 4, not {number}.")
    if number == 1 and "dct" in name and 1 in lengths.values():
        raise ArgumentError(
            f"{name} of type 1 needs at least two points on each axis, but axes {tuple(lengths)} have "
            f"{list(lengths.values())}.\nLeave the short ones out of axes=."
        )
    return number


def _lengths(name: str, kind: str, shape: Shape, s: Any, axes: Any) -> dict[int, int]:
    given = None if s is None else [whole_number(n, "Each of s", -1) for n in (s if is_list(s) else [s])]
    dims = as_dimensions(range(-len(given), 0) if axes is None and given is not None else axes, len(shape))
    if given is not None and len(given) != len(dims):
        raise ArgumentError(f"s={s} and axes={axes} differ in length.\nGive one extent for each axis.")
    if not dims and kind in ("rfftn", "irfftn"):
        raise ArgumentError(f"{name} needs at least one axis, but got none of shape {shape}.")
    lengths = {
        dim: shape[dim] if n == -1 else n for dim, n in zip(dims, given or [-1] * len(dims), strict=True)
    }
    if kind == "irfftn" and given is None:
        lengths[dims[-1]] = 2 * (shape[dims[-1]] - 1)
    if any(length < 1 for length in lengths.values()):
        raise ArgumentError(
            f"{name} needs at least one point on each axis, but axes {dims} have {list(lengths.values())}.\n"
            f"Give the extents as {'n' if name.endswith('fft') else 's'}=."
        )
    return lengths
