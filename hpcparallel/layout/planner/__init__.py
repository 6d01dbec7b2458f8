"""The planner: what each rank sends and receives to get from one placement to another.

A `Plan` (plans.py) is one or two moves, which steps.py picks. A `Move` (move.py) intersects a rank's region
with those of its peers, through an index map (index_maps.py, reshape.py, halo.py). pairing.py decides which
replica sends. The result is one `Transfer` (transfer.py) for each peer. costs.py adds them up over the job.
stencil.py is the move that brings a rank only what a stencil reads beyond its shard.
transpose.py runs any move backwards, for gradients.
"""
