"""Everything that talks to MPI."""
