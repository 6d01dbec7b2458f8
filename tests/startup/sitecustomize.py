"""Run by each process that the tests start. Collecting garbage during imports takes a tenth of its time."""

import gc

gc.set_threshold(100_000)
