"""cuFFT's plans, by NumPy. Its transforms are not normalised."""

import math

import cupy
import numpy as np

from ..memory import view
from .calls import queued

CUFFT_FORWARD, CUFFT_INVERSE = -1, 1
CUFFT_C2C, CUFFT_R2C, CUFFT_C2R, CUFFT_Z2Z, CUFFT_D2Z, CUFFT_Z2D = 0x29, 0x2A, 0x2C, 0x69, 0x6A, 0x6C

# The dtypes of the input and of the output.
_DTYPES = {
    CUFFT_C2C: "FF",
    CUFFT_R2C: "fF",
    CUFFT_C2R: "Ff",
    CUFFT_Z2Z: "DD",
    CUFFT_D2Z: "dD",
    CUFFT_Z2D: "Dd",
}


def get_current_plan():
    return None


def _get_output_shape_and_dtype(a, fft_type, last_axis, out_size):
    shape, (given, result) = list(a.shape), _DTYPES[fft_type]
    if given != result:
        shape[last_axis] = out_size
    return tuple(shape), np.dtype(result)


class PlanNd:
    gpus = work_area = None

    def __init__(self, shape, inembed, istride, idist, onembed, ostride, odist, fft_type, batch):
        self.shape, self.fft_type, self.batch = shape, fft_type, batch
        self._layouts = (inembed, istride, idist), (onembed, ostride, odist)

    @classmethod
    def _create(cls, *arguments, devices=None):
        return cls(*arguments)

    def fft(self, a, out, direction):
        self._transform(a.data.ptr, out.data.ptr, direction)

    @queued
    def _transform(self, source, target, direction):
        given, result = map(self._laid_out, (source, target), self._layouts, _DTYPES[self.fft_type])
        axes = range(1, given.ndim)
        if given.dtype.kind == "f":
            result[...] = np.fft.rfftn(given, self.shape, axes)
        elif result.dtype.kind == "f":
            result[...] = np.fft.irfftn(given, self.shape, axes, "forward")
        elif direction == CUFFT_FORWARD:
            result[...] = np.fft.fftn(given, self.shape, axes)
        else:
            result[...] = np.fft.ifftn(given, self.shape, axes, "forward")

    def _laid_out(self, address, layout, dtype):
        extents, stride, distance = layout
        steps = [stride * math.prod(extents[dim + 1 :]) for dim in range(len(extents))]
        return view(address, (self.batch, *extents), dtype, (distance, *steps))


class Plan1d(PlanNd):
    def __init__(self, size, fft_type, batch):
        if size < 1:
            raise RuntimeError("CUFFT_INVALID_SIZE")
        given, result = _DTYPES[fft_type]
        # The complex side of a real transform holds half of the spectrum.
        inputs = size // 2 + 1 if result.islower() else size
        self._outputs = outputs = size // 2 + 1 if given.islower() else size
        super().__init__((size,), (inputs,), 1, inputs, (outputs,), 1, outputs, fft_type, batch)

    def get_output_array(self, a):
        return cupy.empty(*_get_output_shape_and_dtype(a, self.fft_type, -1, self._outputs))
