"""A timeline of the public calls of all ranks, and a summary of where their time went.

`traces` starts and ends one, and `__main__` does that around a script. `calls` sees each call, with `moves`,
and the `recorder` times it on the ranks' `clock`. Each rank writes its own file (`parts`) as it goes, so a
killed rank loses nothing. `merging` reads them all, and writes the `timeline`, `summary` and `picture`.
"""

from .. import probes
from .traces import RunningTrace, trace

__all__ = ["trace"]

# A trace within another shows as a call at its start and one at its end.
probes.mark(RunningTrace.__init__, RunningTrace.write, name="trace")
