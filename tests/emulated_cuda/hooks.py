"""Puts our functions in place of CuPy's bindings of the CUDA runtime and driver.

Python code finds a binding as an attribute of its module. Compiled code finds it in a capsule, whose name is
its C signature. A ctypes callback there would swallow exceptions, so we compile a C function that passes
them on.
"""

import ctypes
import functools
import gc
import re
import threading

import cuda.bindings.driver
from cupy_backends.cuda.api import driver, runtime

from . import compiler

_replacements = []
_lock = threading.RLock()

# Each C type's code in Py_BuildValue.
_CODES = {"int": "i", "unsigned int": "I", "intptr_t": "l", "size_t": "k", "void *": "O"}
# For each type of result: its conversion from an object, and the value that tells CuPy to look for an error.
_RESULTS = {
    "void *": ("Py_NewRef", "0"),
    "int": ("PyLong_AsLong", "-1"),
    "unsigned int": ("PyLong_AsLong", "0"),
    "intptr_t": ("PyLong_AsLong", "0"),
    "float": ("PyFloat_AsDouble", "0"),
}
_HEADER = """
#include <stddef.h>
#include <stdint.h>
extern "C" {
void *PyObject_CallFunction(void *, const char *, ...), *Py_NewRef(void *), *Py_BuildValue(const char *, ...);
void Py_DecRef(void *);
long PyLong_AsLong(void *);
double PyFloat_AsDouble(void *);
int Py_IsInitialized();
}
"""
# CuPy still frees things while Python shuts down, when our modules may be gone.
_HOOK = """
void *python_{name};
extern "C" {result} hook_{name}({parameters}) {{
    if (!Py_IsInitialized()) return {nothing};
    void *object = PyObject_CallFunction(python_{name}, "({codes})"{arguments});
    if (!object) return {failure};
    {result} result = {conversion}(object);
    Py_DecRef(object);
    return result;
}}
"""


def atomic(function):
    """Let no other call interrupt this one, from another thread or from the garbage collector."""

    @functools.wraps(function)
    def call(*arguments, **options):
        with _lock:
            collecting = gc.isenabled()
            gc.disable()
            try:
                return function(*arguments, **options)
            finally:
                if collecting:
                    gc.enable()

    return call


def _replacing(module, *names):
    def register(function):
        _replacements.extend((module, name, atomic(function)) for name in names)
        return function

    return register


runtime_call = functools.partial(_replacing, runtime)
driver_call = functools.partial(_replacing, driver)
binding_call = functools.partial(_replacing, cuda.bindings.driver)  # for the calls that CuPy lacks


def install():
    compiled = []
    for module, name, function in _replacements:
        capsule = getattr(module, "__pyx_capi__", {}).get(name)
        assert capsule or hasattr(module, name), f"{module.__name__} has no {name}"
        setattr(module, name, function)
        if capsule:
            compiled.append((name, capsule, function))
    source = _HEADER + "".join(_hook(name, _signature(capsule)) for name, capsule, _ in compiled)
    library = compiler.host_library(source)
    for name, capsule, function in compiled:
        ctypes.py_object.in_dll(library, f"python_{name}").value = function
        ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), library[f"hook_{name}"])


def _signature(capsule):
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    return name_of(capsule).decode()


def _hook(name, signature):
    result, parameters = re.fullmatch(r"(.*?) ?\((.*)\)", signature).groups()
    result = _plain(result)
    parameters = re.sub(r"__pyx_t_\w+", "int", parameters)  # enumerations
    # Cython's own parameters come last, and a C function may ignore those.
    types = [_plain(each) for each in parameters.split(", ") if each != "void" and "__pyx_" not in each]
    conversion, failure = _RESULTS[result]
    return _HOOK.format(
        name=name,
        result=result,
        parameters=", ".join(f"{type} a{i}" for i, type in enumerate(types)),
        codes="".join(_CODES[type] for type in types),
        arguments="".join(f", a{i}" for i in range(len(types))),
        conversion=conversion,
        failure=failure,
        nothing='Py_BuildValue("")' if result == "void *" else "0",
    )


def _plain(type):
    return "void *" if "*" in type else type
