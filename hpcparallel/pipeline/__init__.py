"""Stages that checkpoint, resume on any rank count, and stop on a signal."""

from .pipelines import Pipeline
from .state import DROP, State

__all__ = ["DROP", "Pipeline", "State"]
