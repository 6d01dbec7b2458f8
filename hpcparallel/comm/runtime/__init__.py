"""What every call relies on: MPI itself, waiting, agreeing, and how a call or a job ends."""
