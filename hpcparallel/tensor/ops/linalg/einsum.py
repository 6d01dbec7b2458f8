"""Einstein summation."""

from __future__ import annotations

import collections
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ....errors import UnsupportedError
from ...primitives.contraction import contract
from ...primitives.operands import TensorOrScalar, as_tensors, scalar_if_0d, tensors_in
from ...registry import operation


@operation(np.einsum)
def einsum(
    *operands: Any, optimize: Any = False, dtype: DTypeLike | None = None, casting: Any = "safe"
) -> TensorOrScalar:
    """Sum products over labelled dimensions. It chooses the order itself, whatever `optimize` says."""
    is_text = isinstance(operands[0], str)
    places = range(1, len(operands)) if is_text else range(0, len(operands) - 1, 2)
    if next(tensors_in(operands), None) is None:
        raise UnsupportedError(
            "An einsum of arrays can't be written into a ShardedTensor.\nUse t[...] = np.einsum(...)."
        )
    tensors = as_tensors("einsum", *(operands[at] for at in places))
    # NumPy checks the subscripts and the casts on operands of one element.
    tiny = {at: np.zeros((1,) * t.ndim, t.dtype) for at, t in zip(places, tensors, strict=True)}
    trial = [tiny.get(at, each) for at, each in enumerate(operands)]
    result_dtype = np.einsum(*trial, dtype=dtype, casting=casting).dtype  # type: ignore[arg-type]
    if is_text:
        terms = operands[0].replace(" ", "").replace("...", ".").replace("->", ",").split(",")
    else:
        lists = [*operands[1::2], *operands[2 * len(tensors) :]]
        terms = [["." if label is ... else operator.index(label) for label in each] for each in lists]
    if len(terms) == len(tensors):
        counts = collections.Counter(label for term in terms for label in term if label != ".")
        terms.append([".", *sorted(label for label, count in counts.items() if count == 1)])
    hidden = [t.ndim - len(term) + ("." in term) for t, term in zip(tensors, terms, strict=False)]
    *labels, output = map(_expanded, terms, [*hidden, max(hidden)])
    return scalar_if_0d(contract("einsum", tensors, labels, output, result_dtype))


def _expanded(term: Sequence[Any], count: int) -> list[Any]:
    """Replace an ellipsis with negative numbers, which line its dimensions up from the right."""
    return [label for each in term for label in (range(-count, 0) if each == "." else [each])]
