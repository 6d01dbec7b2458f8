"""Arithmetic on raw addresses, and NumPy arrays over those in host memory."""

from collections.abc import Sequence

import numpy as np

from ..dtypes import Array
from ..layout.shapes import c_strides
from .memory import Strided


class _Lender:
    """The base of an array over foreign memory. It holds whatever keeps that memory alive."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, False),
        }


def host_bytes(address: int, nbytes: int, owner: object) -> Array:
    """Host memory as an array. `owner` lives as long as any view of it."""
    return np.asarray(_Lender(address, nbytes, owner))


def owner_of(array: Array) -> object:
    """The owner that `host_bytes` was given, if this is a view of its result."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base.owner if isinstance(base, _Lender) else None


def address_of(array: Array) -> int:
    return array.ctypes.data


def bounds(part: Strided) -> tuple[int, int]:
    """The offset of a part's lowest byte, and the one after its highest. The part isn't empty."""
    reaches = [(extent - 1) * stride for extent, stride in zip(part.shape, part.strides, strict=True)]
    low = part.offset + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + part.width


def packed(part: Strided, offset: int) -> Strided:
    """Where the runs of `part` lie once they are laid end to end from `offset`."""
    return Strided(offset, part.shape, c_strides(part.shape, part.width), part.width)


def is_row_major(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether items follow one another without gaps."""
    steps = zip(shape, strides, c_strides(shape, itemsize), strict=True)
    return 0 in shape or all(extent == 1 or stride == dense for extent, stride, dense in steps)


def is_one_run(part: Strided) -> bool:
    return not part.shape or is_row_major(part.shape, part.strides, part.width)
