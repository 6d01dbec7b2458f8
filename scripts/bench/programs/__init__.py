"""Whole programs, each written for NumPy, Dask, Heat and hpcparallel. `../whole_programs.py` times them.

A program's module has:

- `TITLE`, and `TOLERANCE`: the most that a result may differ from NumPy's, over its largest magnitude.
- `MEMORY_GIB`, which is well above what any library holds at its best settings.
- `write_inputs(folder, is_small)`. The small inputs are for warming up.
- `with_numpy`, `with_dask`, `with_heat` and `with_hpcparallel`. Each takes that folder and its settings,
  loads the inputs, and returns the function to time. That returns the computed results by name.
- `CHOICES`: the values that each library's settings can take, beside those of `libraries.py`.

`trial.py` runs one of them once, and `best.json` has the fastest settings that the last search found.
"""

from . import climatology, pca, sort, spectral, stencil

PROGRAMS = {
    "stencil": stencil,
    "climatology": climatology,
    "sort": sort,
    "pca": pca,
    "spectral": spectral,
}
