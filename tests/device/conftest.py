import functools
import os

import fake_acl
import pytest

from hpcparallel import DeviceError
from hpcparallel.device import blocks, pool_of
from hpcparallel.device.backends import cuda


@functools.cache
def why_no_gpu():
    try:
        blocks.resolve("cuda:0")
    except DeviceError as error:
        return f"no GPU: {str(error).splitlines()[0]}"
    return None


def pytest_itemcollected(item):
    if "cupy" in item.fixturenames:
        item.add_marker("cuda")


@pytest.fixture
def acl():
    with fake_acl.installed() as fake:
        yield fake


@pytest.fixture
def cupy():
    if reason := why_no_gpu():
        (pytest.fail if os.environ.get("CUDA") else pytest.skip)(reason)
    cuda.make_current(0)
    return cuda.library()


def ready(request):
    if needs := {"ascend": "acl", "cuda": "cupy"}.get(request.param.partition(":")[0]):
        request.getfixturevalue(needs)
    return request.param


@pytest.fixture(params=["cpu", "ascend:1", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request):
    return ready(request)


@pytest.fixture(params=["ascend", pytest.param("cuda", marks=pytest.mark.cuda)])
def accelerator(request):
    """A device without a number, so that each rank picks its own."""
    return ready(request)


@pytest.fixture
def pool(device):
    """The device's pool, with nothing cached."""
    pool = pool_of(device)
    pool.empty_cache()
    pool.reset_peak()
    yield pool
    pool.limit = None
