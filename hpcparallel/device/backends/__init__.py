"""One module for each kind of device: cpu.py, cuda.py and ascend.py, with further modules named after them.

Each has `device_count()` and `open_backend(index)`, and is listed in `_KINDS` in devices.py. A vendor's
library is imported only when its device is first used.
"""
