"""The pipeline spec: its fields, its graph, and how it is read from YAML or JSON."""

from hetero.spec.fields import path_of, source_of
from hetero.spec.loading import load_spec, parse_spec
from hetero.spec.parts import BatchingSpec, InputSpec, ModuleSpec, OptimizerSpec, WorkerSpec
from hetero.spec.pipeline import PipelineSpec

__all__ = [
    "BatchingSpec",
    "InputSpec",
    "ModuleSpec",
    "OptimizerSpec",
    "PipelineSpec",
    "WorkerSpec",
    "load_spec",
    "parse_spec",
    "path_of",
    "source_of",
]
