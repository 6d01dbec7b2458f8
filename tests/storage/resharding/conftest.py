import pytest
from files import on_first


@pytest.fixture
def once(world):
    """A function that makes a call on rank 0 only, and returns its result on every rank."""
    return lambda action, *arguments, **options: on_first(world, lambda: action(*arguments, **options))
