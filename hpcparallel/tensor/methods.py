"""The class that the registry adds methods to. Type checkers read `methods.pyi`, which lists them."""

from numpy.lib.mixins import NDArrayOperatorsMixin


class ArrayMethods(NDArrayOperatorsMixin):
    """The operators and methods of ShardedTensor that are declared with `@operation`."""
