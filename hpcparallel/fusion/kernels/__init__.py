"""Compiled loops over strided memory. Nothing here knows of ranks or tensors.

`text` writes the loop for a list of instructions, and `compiler` hands it to Numba. Functions other than
plain arithmetic run through NumPy's own loops (`numpy_loops`). `binding` ties a kernel to a table of tiles.
"""
