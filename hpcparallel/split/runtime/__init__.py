"""Runs a schedule on the ranks of a group.

executor.py keeps a schedule for each input shape, and runner.py exchanges the halos and computes the tiles,
whose graphs come from programs.py. arguments.py checks the caller's inputs, files.py reads and writes tensors
in files, spills.py keeps them in scratch files, and resources.py finds the cores and memory that a rank
may use.
"""
