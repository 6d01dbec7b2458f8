"""ONNX graphs: loading a model, and building and running smaller ones. No MPI.

lazy_onnx.py parses a file without its large weights, and weights.py reads those on demand. nodes.py sorts the
nodes into a `Graph`, and values.py records the shapes and constants in it. builder.py builds the graph of one
tile, and sessions.py runs a graph in ONNX Runtime.
"""
