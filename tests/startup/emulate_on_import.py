"""Installs the emulation of CUDA when CuPy is first imported, so that other processes pay nothing for it."""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class CupyLoader(SourceFileLoader):
    def exec_module(self, module):
        import emulated_cuda

        emulated_cuda.before_cupy()
        super().exec_module(module)
        emulated_cuda.after_cupy()


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "emulated_cuda":  # the rest of tests/ stays off the path
            return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(__file__))])
        if name == "cupy" and (spec := PathFinder.find_spec(name)):
            spec.loader = CupyLoader(name, spec.origin)
            return spec
        return None


sys.meta_path.insert(0, Finder)
