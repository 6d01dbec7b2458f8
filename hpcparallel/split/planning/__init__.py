"""Decides which rank computes which rows. No MPI: all ranks make the same choices from the same settings.py.

tracing.py follows the input shapes through the graph, and unmerging.py keeps flattened images in their
dimensions. cut_dims.py picks the dimension to cut in each operator. Where an operator takes statistics across
that cut, lowering.py writes them out, and passes.py orders the work around them. receptive_field.py finds the
input rows that some output rows need, and costs.py prices them. pieces.py uses that to group the operators
into pieces. schedule.py gives a rank its share of the domain (domain.py), its tiles (tiling.py) and its halos
(placements.py). auto_mode.py compares the modes, bands.py divides a large file into bands, and explain.py
describes the result.
"""
