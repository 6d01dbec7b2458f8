"""Two GPUs, each of which can be given access to the other's memory."""

import threading

from cupy_backends.cuda.api import runtime

from .errors import INVALID_DEVICE, PEER_ACCESS_ALREADY_ENABLED, cuda_error
from .hooks import driver_call, runtime_call

COUNT = 2
MEMORY = 4 << 30
MAX_PITCH = 2**31 - 1
MAX_THREADS = 1024
MAX_SHARED_MEMORY = 48 << 10
_MAJOR, _MINOR = 9, 0
_CUDA_VERSION = 12090
_ATTRIBUTES = {
    75: _MAJOR,  # CuPy exports no names for the compute capability
    76: _MINOR,
    runtime.cudaDevAttrMaxPitch: MAX_PITCH,
    runtime.cudaDevAttrMaxThreadsPerBlock: MAX_THREADS,
    runtime.cudaDevAttrMaxSharedMemoryPerBlock: MAX_SHARED_MEMORY,
    runtime.cudaDevAttrMultiProcessorCount: 1,
    runtime.cudaDevAttrWarpSize: 32,
    runtime.cudaDevAttrUnifiedAddressing: 1,
    runtime.cudaDevAttrHostRegisterSupported: 1,
}

# For each device, those whose memory its kernels may touch.
reachable = [{device} for device in range(COUNT)]
_thread = threading.local()


def checked(device):
    if not 0 <= device < COUNT:
        raise cuda_error(INVALID_DEVICE, f"there is no device {device}")
    return device


@runtime_call("getDevice")
@driver_call("ctxGetDevice")
def current():
    return getattr(_thread, "device", 0)


@runtime_call("setDevice")
def make_current(device):
    _thread.device = checked(device)


@runtime_call("getDeviceCount")
def count():
    return COUNT


@runtime_call("driverGetVersion", "runtimeGetVersion")
def version():
    return _CUDA_VERSION


@runtime_call("_ensure_context")
def ensure_context():
    """Do nothing, since each device's primary context always exists."""


@driver_call("ctxGetCurrent")
def context():
    return 0x1000 + current()


@runtime_call("deviceGetAttribute")
def attribute(which, device):
    checked(device)
    return _ATTRIBUTES.get(which, 0)


@runtime_call("getDeviceProperties")
def properties(device):
    return {
        "name": b"Emulated GPU",
        "uuid": b"emulated-gpu-%03d" % checked(device),
        "totalGlobalMem": MEMORY,
        "major": _MAJOR,
        "minor": _MINOR,
        "multiProcessorCount": 1,
        "warpSize": 32,
        "pciDomainID": 0,
        "pciBusID": device,
        "pciDeviceID": 0,
    }


@runtime_call("deviceGetPCIBusId")
def bus_id(device):
    return f"0000:{checked(device):02X}:00.0"


@runtime_call("deviceGetByPCIBusId")
def with_bus_id(wanted):
    for device in range(COUNT):
        if bus_id(device) == wanted:
            return device
    raise cuda_error(INVALID_DEVICE, f"there is no device at {wanted}")


@runtime_call("deviceCanAccessPeer")
def can_access_peer(device, peer):
    return int(checked(device) != checked(peer))


@runtime_call("_deviceEnsurePeerAccess")
def ensure_peer_access(peer):
    if not can_access_peer(current(), peer):
        raise cuda_error(INVALID_DEVICE, "a device is not its own peer")
    reachable[current()].add(peer)


@runtime_call("deviceEnablePeerAccess")
def enable_peer_access(peer):
    if peer != current() and peer in reachable[current()]:
        raise cuda_error(PEER_ACCESS_ALREADY_ENABLED, f"device {current()} already reaches {peer}")
    ensure_peer_access(peer)


@runtime_call("deviceDisablePeerAccess")
def disable_peer_access(peer):
    reachable[current()] -= {peer} - {current()}
