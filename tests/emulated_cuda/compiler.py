"""Compiles kernels for the CPU with g++. All processes share the results, under EMULATED_CUDA_CACHE."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

_HERE = Path(__file__).parent
_INCLUDE = _HERE / "include"
_CUPY_INCLUDE = Path(importlib.util.find_spec("cupy_backends").origin).parents[1] / "cupy/_core/include"

_FLAGS = ["-std=c++17", "-fPIC", "-pipe", f"-I{_INCLUDE}"]
# Compiling takes far longer than running, so nothing is optimized, and what isn't called isn't compiled.
_KERNEL_FLAGS = [
    *_FLAGS,
    *["-O0", "-w", "-fwhole-program", "-ftoplevel-reorder", "-fno-exceptions", "-fno-rtti"],
    *["-fno-threadsafe-statics", "-fno-asynchronous-unwind-tables", "-fsigned-char", "-Wno-narrowing"],
    f"-I{_CUPY_INCLUDE}",
    *(f"-I{_CUPY_INCLUDE}/cupy/_cccl/{name}" for name in ("libcudacxx", "thrust")),
]
# A GPU faults on a misaligned access. CuPy's own kernels are trusted, since the check slows the compiler.
_ALIGNMENT_FLAGS = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]

_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+([^;]+?)\s*(\w+)\[\];")


class Failure(Exception):
    """g++ refused the source."""


@functools.cache
def _folder():
    """Return a folder of the cache that only this compiler, with these files, has written to."""
    if not (compiler := shutil.which("g++")):
        raise RuntimeError("The emulation of CUDA needs g++.")
    files = [Path(__file__), *sorted(_INCLUDE.iterdir())]
    state = os.stat(compiler).st_mtime, _CUPY_INCLUDE.stat().st_mtime, [file.read_text() for file in files]
    folder = Path(os.environ["EMULATED_CUDA_CACHE"], _digest(repr(state)))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _built(name, arguments, source):
    """Return the path of g++'s output. If several processes want it, one makes it while the others wait."""
    path = _folder() / name
    if not path.exists():
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                command = ["g++", *arguments, "-o", f"{path}.partial"]
                done = subprocess.run(command, input=source, text=True, capture_output=True, timeout=120)
                if done.returncode:
                    raise Failure(done.stderr)
                os.rename(f"{path}.partial", path)
    return path


def host_library(source, mode=ctypes.RTLD_LOCAL):
    # Fortified builds refuse the jumps between stacks.
    arguments = [*_FLAGS, "-O2", "-U_FORTIFY_SOURCE", "-shared", "-xc++", "-"]
    return ctypes.CDLL(_built(f"{_digest(source)}.so", arguments, source), mode)


@functools.cache
def threads():
    """Return the library that runs a kernel's threads. Kernels find its symbols as they are loaded."""
    library = host_library((_HERE / "threads.cpp").read_text(), ctypes.RTLD_GLOBAL)
    library.copy_arguments.restype = ctypes.c_void_p
    return library


@functools.cache
def _starting_with(header, *flags):
    """Precompile a header, and return the flags of a kernel that starts with it."""
    path = _built(f"{header}.gch", [*_KERNEL_FLAGS, *flags, "-xc++-header", _INCLUDE / header], "")
    return [*_KERNEL_FLAGS, *flags, "-include", path.with_suffix("")]


@functools.cache
def kernel(source, name):
    """Return a pointer to the `Kernel` of threads.h for a function of this CUDA source."""
    if "#include <cupy/" in source:
        # g++ would read these again, since `#pragma once` knows nothing of a precompiled header.
        for included in re.findall(r"#include <(cupy/.*)>", (_INCLUDE / "cupy_prelude.h").read_text()):
            source = re.sub(f'#include [<"]{included}[>"]', "", source)
        flags = _starting_with("cupy_prelude.h")
    else:
        flags = _starting_with("prelude.h", *_ALIGNMENT_FLAGS)
    source = _DYNAMIC_SHARED.sub(r"\1 *\2 = (\1 *)emulated::dynamic_shared;", source)
    # A kernel may share its name with a function that it calls.
    source, renamed = re.subn(rf"(__global__\s+void\s+){re.escape(name)}\b", r"\1the_kernel", source)
    source += f"\nEXPORT_KERNEL({'the_kernel' if renamed else name})\n"
    arguments = [*flags, "-shared", "-nostdlib", "-xc++", "-", "-lgcc"]
    threads()
    library = ctypes.CDLL(_built(f"{_digest(source)}.so", arguments, source))
    return ctypes.byref(ctypes.c_char.in_dll(library, "exported_kernel"))
