"""The few algorithms that the array operations are built from. None of them is public.

`operands` checks and aligns the operands of a call, and `replicated` serves those that every rank has whole.
`elementwise`, `reduction`, `scan`, `slices`, `lanes` and `matmul` move data as the planner says, and
`callbacks` runs users' functions. Where the data decides what moves, `rows` counts first; `lookup` and
`ordering` build on it, and `picking` takes masks and integer arrays. `contraction`, `stacks`, `tsqr` and
`cholesky_qr` serve linear algebra, and `tiles` keeps work on a block within the cache.
"""
