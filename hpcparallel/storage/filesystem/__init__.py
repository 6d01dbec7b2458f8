"""Safe use of shared file systems, for every format.

`atomic` replaces a file in one step, `folders` replaces a folder, and `twins` edits a file atomically.
`locks` keeps other jobs out. `extents` reads and writes arrays at an offset, and `pages` lets many ranks do
that in one file. `paths` and `json_io` check what users give, and `mounts` finds a path's file system.
"""
