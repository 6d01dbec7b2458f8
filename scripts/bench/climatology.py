"""The climatology on 2 ranks, beside xarray alone and with Dask: python scripts/bench/climatology.py

It is that part of whole_programs.py, and needs the xarray extra, and dask, distributed and flox.
"""

from programs.libraries import DASK, NUMPY, OURS
from timing import Targets
from whole_programs import measure, show

figures = measure("climatology", [NUMPY, DASK, OURS], repeats=3)
show({"climatology": figures})
alone, dasks, ours = figures.values()
targets = Targets()
targets.at_least("Speed-up over one process", alone.seconds / ours.seconds, 1.3)
targets.at_least("Speed-up over Dask at its best", dasks.seconds / ours.seconds, 1)
targets.at_most("A rank's peak over the one process's", ours.peak_mib / alone.peak_mib, 0.6)
targets.show()
