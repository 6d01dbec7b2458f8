"""Decides which rank computes which rows. No MPI: every rank makes the same plan from the same settings.py.

tracing.py follows the input shapes through the graph, and cut_dims.py picks the dimension to cut in each
operator. receptive_field.py finds the input rows that some output rows need. pieces.py uses that to group the
operators into pieces, and schedule.py gives each rank its rows, tiles and halos. auto_mode.py compares the
modes, bands.py divides a large file into bands, and explain.py describes the result.
"""
