"""Run by each process that the tests start."""

import gc
import os

gc.set_threshold(100_000)  # collecting garbage during imports takes a tenth of the time

if os.environ.get("CUDA") == "emulated":
    import emulate_on_import  # noqa: F401
