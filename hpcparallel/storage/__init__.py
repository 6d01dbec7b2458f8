"""Tensors in files: HDF5, .npy and safetensors."""

from .formats import info
from .loading import load
from .saving import PendingSave, TensorFile, create, save
from .stored import TensorInfo

__all__ = ["PendingSave", "TensorFile", "TensorInfo", "create", "info", "load", "save"]
