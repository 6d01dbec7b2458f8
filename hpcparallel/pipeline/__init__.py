"""Stages that checkpoint, resume on any rank count, and stop on a signal.

`Pipeline` (pipelines.py) declares the stages (state.py), and runs.py steps through them, with signals.py.
checkpoints.py writes and restores the state in a work directory (workdir.py). encoding.py and decoding.py
turn it into datasets and a manifest (manifests.py), and back. parts.py and memory.py keep what else a resumed
job needs to give the same bits.
"""

from .. import probes
from .pipelines import Pipeline
from .runs import PipelineRun
from .state import DROP, State

__all__ = ["DROP", "Pipeline", "State"]

probes.mark(Pipeline.run)
probes.mark(PipelineRun.resume, PipelineRun._checkpoint, is_phase=True)
probes.mark(PipelineRun.complete, name=lambda run, stage, report: f"stage {stage.name}", is_phase=True)
