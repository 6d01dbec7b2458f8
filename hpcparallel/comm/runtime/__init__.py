"""What every call relies on: MPI itself, waiting, agreeing, and how a call or a job ends.

- Starting: mpi.py loads the library, and launch.py starts it, with launchers.py, threads.py and settings.py.
- A group's state: context.py, with communicators.py, tags.py, cache.py, node.py and shared_memory.py.
- Waiting: progress.py, with requests.py, liveness.py, watchdog.py and observers.py.
- Agreeing: agreement.py and failures.py. control.py, metadata.py and sparse_exchange.py pass small values.
- Ending: lifecycle.py, and children.py for forked processes. recovery.py goes on after an abandoned call.

"Collective, once agreed" marks a collective call that has no vote of its own, so it must follow one.
"""
