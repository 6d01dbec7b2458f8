"""The functions of `hp.fft`. They share the descriptions of their parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from ....layout import Layout
from ...docstrings import with_parameters
from ...sharded import ShardedTensor
from .transform import shift, transform

Ints: TypeAlias = int | Sequence[int] | None

_PARAMETERS = {
    "t": "ShardedTensor\n    The input. Its precision is kept, but a transform takes at least single.",
    "type": "{1, 2, 3, 4}\n    The type, as in `scipy.fft`.",
    "n": "int, optional\n    The number of points. The input is first cropped or padded with zeros to suit.",
    "s": "int or sequence of int, optional\n"
    "    The number of points on each of `axes`, or -1 for the input's extent. The input is first cropped\n"
    "    or padded with zeros to suit.",
    "axis": "int\n    The dimension to transform.",
    "axes": "int or sequence of int, optional\n"
    "    The dimensions to work on. None is all of them, or the last `len(s)` if `s` is given.",
    "norm": '{"backward", "ortho", "forward"}, optional\n    The scaling, as in `scipy.fft`.',
    "layout": "Layout, optional\n"
    "    The layout of the result. By default it stays in the layout of the last step.",
}
_described = with_parameters(_PARAMETERS, "ShardedTensor")


@_described
def fftn(
    t: ShardedTensor,
    s: Ints = None,
    axes: Ints = None,
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the discrete Fourier transform.

    Collective.

    Examples
    --------
    >>> t = hp.full((2, 2), 1.0, hp.Layout(world.mesh("x"), "x"))
    >>> abs(hp.fft.fftn(t)).gather()
    array([[4., 0.],
           [0., 0.]])
    """
    return transform("fftn", t, s, axes, norm, layout)


@_described
def ifftn(
    t: ShardedTensor,
    s: Ints = None,
    axes: Ints = None,
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `fftn`.

    Collective.
    """
    return transform("ifftn", t, s, axes, norm, layout)


@_described
def rfftn(
    t: ShardedTensor,
    s: Ints = None,
    axes: Ints = None,
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the Fourier transform of real values.

    Collective. Only the first `n // 2 + 1` entries along the last of `axes` are kept.
    """
    return transform("rfftn", t, s, axes, norm, layout)


@_described
def irfftn(
    t: ShardedTensor,
    s: Ints = None,
    axes: Ints = None,
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `rfftn`.

    Collective. `s` gives the real result's extents. Give it if the last one is odd.
    """
    return transform("irfftn", t, s, axes, norm, layout)


@_described
def fft2(
    t: ShardedTensor,
    s: Ints = None,
    axes: Ints = (-2, -1),
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return `fftn`, by default of the last two dimensions.

    Collective.
    """
    return transform("fft2", t, s, axes, norm, layout)


@_described
def ifft2(
    t: ShardedTensor,
    s: Ints = None,
    axes: Ints = (-2, -1),
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `fft2`.

    Collective.
    """
    return transform("ifft2", t, s, axes, norm, layout)


@_described
def rfft2(
    t: ShardedTensor,
    s: Ints = None,
    axes: Ints = (-2, -1),
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return `rfftn`, by default of the last two dimensions.

    Collective.
    """
    return transform("rfft2", t, s, axes, norm, layout)


@_described
def irfft2(
    t: ShardedTensor,
    s: Ints = None,
    axes: Ints = (-2, -1),
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `rfft2`.

    Collective. `s` gives the real result's extents. Give it if the last one is odd.
    """
    return transform("irfft2", t, s, axes, norm, layout)


@_described
def fft(
    t: ShardedTensor,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the Fourier transform along one dimension.

    Collective.
    """
    return transform("fft", t, n, axis, norm, layout)


@_described
def ifft(
    t: ShardedTensor,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `fft`.

    Collective.
    """
    return transform("ifft", t, n, axis, norm, layout)


@_described
def rfft(
    t: ShardedTensor,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the Fourier transform of real values along one dimension.

    Collective. Only the first `n // 2 + 1` entries are kept.
    """
    return transform("rfft", t, n, axis, norm, layout)


@_described
def irfft(
    t: ShardedTensor,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `rfft`.

    Collective. `n` gives the real result's extent. Give it if that is odd.
    """
    return transform("irfft", t, n, axis, norm, layout)


@_described
def hfft(
    t: ShardedTensor,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the real spectrum of a Hermitian signal, given its first half.

    Collective. `n` gives the real result's extent. Give it if that is odd.
    """
    return transform("hfft", t, n, axis, norm, layout)


@_described
def ihfft(
    t: ShardedTensor,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `hfft`.

    Collective.
    """
    return transform("ihfft", t, n, axis, norm, layout)


@_described
def dctn(
    t: ShardedTensor,
    type: int = 2,
    axes: Ints = None,
    norm: str | None = None,
    *,
    s: Ints = None,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the discrete cosine transform.

    Collective.

    Examples
    --------
    >>> t = hp.full((2, 2), 1.0, hp.Layout(world.mesh("x"), "x"))
    >>> abs(hp.fft.dctn(t)).gather().round(9)
    array([[16.,  0.],
           [ 0.,  0.]])
    """
    return transform("dctn", t, s, axes, norm, layout, type)


@_described
def idctn(
    t: ShardedTensor,
    type: int = 2,
    axes: Ints = None,
    norm: str | None = None,
    *,
    s: Ints = None,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `dctn` of the same type.

    Collective.
    """
    return transform("idctn", t, s, axes, norm, layout, type)


@_described
def dstn(
    t: ShardedTensor,
    type: int = 2,
    axes: Ints = None,
    norm: str | None = None,
    *,
    s: Ints = None,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the discrete sine transform.

    Collective.
    """
    return transform("dstn", t, s, axes, norm, layout, type)


@_described
def idstn(
    t: ShardedTensor,
    type: int = 2,
    axes: Ints = None,
    norm: str | None = None,
    *,
    s: Ints = None,
    layout: Layout | None = None,
) -> ShardedTensor:
    """Return the inverse of `dstn` of the same type.

    Collective.
    """
    return transform("idstn", t, s, axes, norm, layout, type)


def fftshift(t: ShardedTensor, axes: Ints = None) -> ShardedTensor:
    """Move the zero frequency to the middle, in the same layout.

    Collective.

    Parameters
    ----------
    t : ShardedTensor
        The input.
    axes : int or sequence of int, optional
        The dimensions to shift. The default is all of them.

    Returns
    -------
    ShardedTensor
    """
    return shift("fftshift", t, axes)


def ifftshift(t: ShardedTensor, axes: Ints = None) -> ShardedTensor:
    """Return the inverse of `fftshift`.

    Collective.

    Parameters
    ----------
    t : ShardedTensor
        The input.
    axes : int or sequence of int, optional
        The dimensions to shift. The default is all of them.

    Returns
    -------
    ShardedTensor
    """
    return shift("ifftshift", t, axes)
