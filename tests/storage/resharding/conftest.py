import pytest
from files import on_first


@pytest.fixture
def once(world):
    """Rank 0 makes a call while the others wait, and all get the result."""
    return lambda action, *arguments, **options: on_first(world, lambda: action(*arguments, **options))
