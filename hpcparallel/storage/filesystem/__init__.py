"""Safe use of shared file systems, for every format.

`atomic` replaces a file in one step, and `locks` keeps other jobs out. `extents` reads and writes arrays at
an offset, and `pages` lets many ranks do that in one file.
"""
