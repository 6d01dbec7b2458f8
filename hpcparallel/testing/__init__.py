"""Tools for testing code that runs on several ranks: `assert_allclose`, and a pytest plugin.

`pytest -p hpcparallel.testing` loads the plugin. Importing this package needs no pytest.

PYTEST_DONT_REWRITE, or pytest warns if the package was imported before it.
"""

from .. import probes
from .assertions import assert_allclose

__all__ = ["assert_allclose"]

pytest_plugins = ["hpcparallel.testing.plugin"]

probes.mark(assert_allclose)
