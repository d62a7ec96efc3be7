"""Descriptions of the server and its models, in the forms that Triton's clients read."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from hetero import __version__
from hetero.api.codecs.json_bodies import decode_json
from hetero.api.v2.datatypes import BYTES, datatype_of
from hetero.service.served_pipeline import ServedPipeline
from hetero.service.usage import Phases
from hetero.spec import InputSpec

Document = dict[str, Any]

VERSION = "1"
"""A pipeline has one version: a replacement takes its place."""

PLATFORM = "hetero"
SERVER = {
    "name": "hetero",
    "version": __version__,
    "extensions": ["binary_tensor_data", "model_configuration", "model_repository", "statistics"],
}


class _IndexRequest(msgspec.Struct, forbid_unknown_fields=True):
    ready: bool = False


_INDEX_DECODER = msgspec.json.Decoder(_IndexRequest)


async def describe(served: ServedPipeline) -> Document:
    """`properties` names the tensors whose shape is not known until they are sent or computed."""
    spec = served.spec
    needed = spec.needed(spec.outputs)
    inputs = {name: _form_of(spec.inputs[name]) for name in spec.inputs if name in needed}
    outputs = await asyncio.to_thread(served.require_pipeline().blueprint.outputs)
    unknown = [name for name, (_, shape) in (inputs | outputs).items() if shape is None]
    return {
        "name": served.name,
        "versions": [VERSION],
        "platform": PLATFORM,
        "inputs": [_tensor(name, *form) for name, form in inputs.items()],
        "outputs": [_tensor(name, *form) for name, form in outputs.items()],
        "properties": {"unknown_shapes": ",".join(unknown)} if unknown else {},
    }


async def configuration(served: ServedPipeline) -> Document:
    """As in Triton, a model with a `max_batch_size` leaves the row axis out of its `dims`."""
    described = await describe(served)
    batching = served.spec.batching
    has_row_axis = all(
        tensor["shape"][:1] == [-1] for tensor in described["inputs"] + described["outputs"]
    )
    if not has_row_axis:
        batching = None

    def configure(tensor: Document) -> Document:
        datatype = "STRING" if tensor["datatype"] == BYTES else tensor["datatype"]
        dims = tensor["shape"][1:] if batching else tensor["shape"]
        return {"name": tensor["name"], "data_type": f"TYPE_{datatype}", "dims": dims}

    document = {
        "name": served.name,
        "platform": PLATFORM,
        "backend": PLATFORM,
        "max_batch_size": batching.max_size if batching else 0,
        "input": list(map(configure, described["inputs"])),
        "output": list(map(configure, described["outputs"])),
    }
    if batching:
        delay = round(batching.max_wait_ms * 1000)
        document["dynamic_batching"] = {"max_queue_delay_microseconds": delay}
    return document


def statistics(models: Iterable[ServedPipeline]) -> Document:
    return {"model_stats": list(map(_statistics_of, models))}


def index(models: Iterable[ServedPipeline], body: bytearray) -> list[Document]:
    only_ready = bool(body) and decode_json(body, _INDEX_DECODER).ready
    return [
        {"name": served.name, "version": VERSION, "state": "READY"}
        if served.state == "ready"
        else {
            "name": served.name,
            "version": VERSION,
            "state": "UNAVAILABLE",
            "reason": served.failure or served.state,
        }
        for served in models
        if served.state == "ready" or not only_ready
    ]


def _form_of(declared: InputSpec) -> tuple[str | None, Sequence[int] | None]:
    """The protocol has no ragged tensors, so such a row is one text, as in a CSV file."""
    if declared.ragged:
        return "string", [-1]
    is_label = declared.classes is not None and (declared.shape or [])[1:] in ([], [1])
    return "string" if is_label else declared.dtype, declared.shape


def _tensor(name: str, dtype: str | None, shape: Iterable[int] | None) -> Document:
    return {
        "name": name,
        "datatype": datatype_of(dtype) or "INVALID",
        "shape": [-1] if shape is None else list(shape),
    }


def _statistics_of(served: ServedPipeline) -> Document:
    usage = served.usage
    return {
        "name": served.name,
        "version": VERSION,
        "last_inference": round(usage.last_request * 1000),
        "inference_count": sum(rows * count for rows, count in usage.batches.items()),
        "execution_count": usage.batches.total(),
        "inference_stats": {
            "success": _duration(usage.answered, usage.answered_seconds),
            "fail": _duration(usage.failed, usage.failed_seconds),
            "queue": _duration(usage.answered, usage.queue_seconds),
            **_phases(usage.answered, usage.phases_of_requests),
            "cache_hit": _duration(0, 0),  # there is no cache
            "cache_miss": _duration(0, 0),
        },
        "response_stats": {},  # for models that answer several times
        "batch_stats": [
            {"batch_size": rows, **_phases(count, usage.phases_by_rows[rows])}
            for rows, count in sorted(usage.batches.items())
        ],
        "memory_usage": [],
    }


def _phases(count: int, phases: Phases) -> Document:
    return {f"compute_{name}": _duration(count, seconds) for name, seconds in vars(phases).items()}


def _duration(count: int, seconds: float) -> Document:
    return {"count": count, "ns": round(seconds * 1e9)}
