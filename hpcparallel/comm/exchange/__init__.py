"""The exchange, which moves the data of arrays between ranks.

Every move is a `PreparedMove` (prepared.py, or persistent.py for one that runs many times). schedule.py cuts
its transfers into chunks and rounds. A `Transport` (transport.py) carries them: messages.py by MPI messages,
native.py by MPI's collectives, shared.py through shared memory, and ipc.py between the GPUs of a node.
reductions.py says how values are combined.
"""
