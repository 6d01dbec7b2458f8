"""Buffers on CPU, CUDA and Ascend, and the few things that the runtime asks of a device. No MPI."""
