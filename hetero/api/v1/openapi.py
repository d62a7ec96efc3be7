"""The named schemas and the examples of /v1 in the OpenAPI document.

The examples work in order: create the pipeline `example`, then run it and train it.
"""

import yaml

from hetero.api.openapi import EXAMPLE_NAME, OBJECT, TEXT, list_of, object_schema
from hetero.api.routing import Schema
from hetero.spec import PipelineSpec

EXAMPLE_SPEC = {
    "name": EXAMPLE_NAME,
    "fallback": "cpu",
    "inputs": {"x": {"dtype": "float32", "shape": [-1, 2]}},
    "modules": [
        {"name": "scaled", "type": "Scale", "args": {"factor": 0.5}, "device": "cpu"},
        {
            "name": "code",
            "type": "Linear",
            "args": {"in_features": 2, "out_features": 3},
            "device": "cuda",
        },
        {"name": "cost", "type": "L1Cost"},
    ],
    "outputs": ["code", "cost"],
    "loss": {"cost": 1.0},
    "optimizer": {"type": "SGD", "args": {"lr": 0.01}},
}
EXAMPLE_YAML = yaml.safe_dump(EXAMPLE_SPEC, sort_keys=False, default_flow_style=None)
EXAMPLE_INPUTS = {"x": [[1.0, 2.0], [3.0, 4.0]]}


def schemas() -> Schema:
    spec = PipelineSpec.model_json_schema(ref_template="#/components/schemas/{model}")
    description = object_schema(
        {
            "name": TEXT,
            "state": {"enum": ["ready", "recovering", "failed"]},
            "failure": {"type": ["string", "null"]},
            "step": {"type": ["integer", "null"]},
            "weights_digest": {"type": ["string", "null"]},
            "spec": OBJECT,
            "plan": {"type": ["object", "null"]},
            "workers": list_of(OBJECT),
        }
    )
    return {**spec.pop("$defs", {}), "Spec": spec, "Description": description}
