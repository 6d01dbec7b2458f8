"""Modules of kernels, and their launches."""

import ctypes
import itertools
import signal

from . import compiler, devices, streams
from .errors import ILLEGAL_ADDRESS, INVALID_CONFIGURATION, INVALID_HANDLE, LAUNCH_FAILURE, cuda_error
from .hooks import driver_call

_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_FAULTS = {
    signal.SIGSEGV: (ILLEGAL_ADDRESS, "touched memory that its device can't reach"),
    signal.SIGFPE: (LAUNCH_FAILURE, "divided an integer by zero, or overflowed in a division"),
}
_TRAP = LAUNCH_FAILURE, "made a misaligned access, or failed an assertion"

_handles = itertools.count(1)
_modules = {}
_functions = {}


def module_of(source, options=(), *, name_expressions=None, **_):
    """Stand in for CuPy's compiler. A kernel is compiled when it is looked up, since that gives its name."""
    from cupy.cuda.function import Module

    macros = [f"#define {each[2:].replace('=', ' ', 1)}\n" for each in options if each.startswith("-D")]
    module = Module()
    module.load("".join([*macros, source]).encode())
    module._set_mapping({name: name for name in name_expressions or ()})
    return module


@driver_call("moduleLoadData")
def load(image):
    _modules[handle := next(_handles)] = image.decode()
    return handle


@driver_call("moduleUnload")
def unload(module):
    del _modules[module]


@driver_call("moduleGetFunction")
def function_of(module, name):
    from cupy.cuda.compiler import CompileException

    try:
        kernel = compiler.kernel(_modules[module], name)
    except compiler.Failure as error:
        raise CompileException(str(error), _modules[module], name, (), "nvrtc") from None
    _functions[handle := next(_handles)] = name, kernel, devices.current()
    return handle


@driver_call("launchKernel")
def launch(function, *settings):
    *extents, shared, stream, parameters, _ = settings
    name, kernel, device = _functions[function]
    stream = streams.on_current_device(stream)
    if device != stream.device:
        raise cuda_error(INVALID_HANDLE, f"{name} was loaded on device {device}, not {stream.device}")
    if (
        not all(0 < extent <= most for extent, most in zip(extents, _MAX_GRID + _MAX_BLOCK, strict=True))
        or extents[3] * extents[4] * extents[5] > devices.MAX_THREADS
        or shared > devices.MAX_SHARED_MEMORY
    ):
        raise cuda_error(INVALID_CONFIGURATION, f"{name} got {extents} and {shared} bytes of shared memory")
    threads = compiler.threads()
    arguments = threads.copy_arguments(kernel, ctypes.c_void_p(parameters))

    def action():
        if fault := threads.run_grid(kernel, ctypes.c_void_p(arguments), (ctypes.c_uint * 6)(*extents)):
            status, reason = _FAULTS.get(fault, _TRAP)
            raise cuda_error(status, f"kernel {name} {reason}")

    stream.queue(action, reach=frozenset(devices.reachable[device]))
