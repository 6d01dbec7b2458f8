"""CUDA's error codes, raised as CuPy raises them."""

from cupy_backends.cuda.api import runtime

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
INVALID_CONFIGURATION = 9
INVALID_PITCH = 12
INVALID_DEVICE = 101
INVALID_CONTEXT = 201
INVALID_HANDLE = 400
NOT_READY = 600
ILLEGAL_ADDRESS = 700
PEER_ACCESS_ALREADY_ENABLED = 704
ALREADY_REGISTERED = 712
NOT_REGISTERED = 713
LAUNCH_FAILURE = 719


def cuda_error(status, reason):
    error = runtime.CUDARuntimeError(status)
    error.args = (f"{error} (emulated: {reason})",)
    return error
