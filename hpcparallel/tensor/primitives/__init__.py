"""The few algorithms that the array operations are built from. None of them is public.

`operands` checks and aligns the operands of a call, and `replicated` serves those that every rank has whole.
On top of these are `elementwise`, `reduction`, `slices`, `matmul`, and `callbacks` for users' functions.
"""
