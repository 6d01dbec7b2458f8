"""Heat, without the torchvision that it imports for its data sets alone."""

import sys
from unittest import mock

for name in ("", ".datasets", ".transforms", ".transforms.functional"):
    sys.modules[f"torchvision{name}"] = mock.MagicMock()
import heat  # noqa: E402

__all__ = ["heat"]
