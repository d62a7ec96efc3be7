"""The pipeline spec: its fields, its graph, and how it is read from YAML or JSON."""

from hetero.spec.fields import path_of, source_of
from hetero.spec.loading import load_spec, parse_spec
from hetero.spec.parts import (
    BatchingSpec,
    InputSpec,
    MetricSpec,
    ModuleOptimizerSpec,
    ModuleSpec,
    OptimizerSpec,
    ScheduleSpec,
    WorkerSpec,
)
from hetero.spec.pipeline import PipelineSpec

__all__ = [
    "BatchingSpec",
    "InputSpec",
    "MetricSpec",
    "ModuleOptimizerSpec",
    "ModuleSpec",
    "OptimizerSpec",
    "PipelineSpec",
    "ScheduleSpec",
    "WorkerSpec",
    "load_spec",
    "parse_spec",
    "path_of",
    "source_of",
]
