"""Plans which rank reads or writes which part of a file, and when. It does no I/O.

`tiles` has the arithmetic of boxes and blocks. `batches` shares a file's blocks among the ranks, and `rounds`
plans the moves between those batches and the shards. `regions` narrows this to a part of the tensor.
`bands` shares the blocks in another way, by which a rank reads only those that its shard needs.
"""
