"""Linear algebra, one module for each job.

`products` and `einsum` label dimensions for `primitives.contraction`. `square` gives whole matrices to NumPy.
`tall` has QR and the SVD, on which `least_squares` and `norms` build.
"""

from . import einsum, least_squares, norms, products, square, tall  # noqa: F401
