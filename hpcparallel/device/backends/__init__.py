"""One module for each kind of device: cpu.py, cuda.py (with cuda_kernel.py) and ascend.py.

Each has `device_count()` and `open_backend(index)`, and is listed in `_KINDS` in devices.py. A vendor's
library is imported only when its device is first used.
"""
