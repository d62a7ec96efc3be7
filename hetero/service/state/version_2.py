"""A state folder of version 1 or 2 knew the command line's last spec only by two digests."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from hetero.errors import ConflictError
from hetero.pipeline.state.manager import digest_of_file
from hetero.service.state.store import Given
from hetero.spec import PipelineSpec

_NOT_OF_THE_MODEL: dict[str, Any] = {
    **dict.fromkeys(["fallback", "outputs", "workers", "batching", "weights", "metrics"], True),
    "max_memory": True,
    "modules": {"__all__": {"device", "worker", "shards", "device_map", "overlap"}},
    "optimizer": {"allow_inexact_micro_batches"},
    "inputs": {"__all__": {"columns", "separator"}},
}


def given_in_version_2(
    stored: PipelineSpec, model: str, command_line: str | None, now: PipelineSpec
) -> Given:
    """`model` is the digest of the stored spec and its weights file, as they were."""
    if not (model or command_line):
        return Given(stored)
    own = _model_digest(now)
    if whole_digest(own, now) == command_line:
        return Given(now, digest_of_file(now.weights))
    if own != model and command_line not in (None, whole_digest(model, stored)):
        raise ConflictError(
            f"pipeline '{now.name}' was replaced by PUT under an earlier hetero, and its spec on "
            "the command line has changed too; start once with that spec as it was, or without it"
        )
    has_same_start = _model_digest(stored.model_copy(update={"weights": now.weights})) == model
    return Given(stored, digest_of_file(now.weights) if has_same_start else "another")


def _model_digest(spec: PipelineSpec) -> str:
    fields = spec.model_dump(mode="json", exclude=_NOT_OF_THE_MODEL, exclude_defaults=True)
    if spec.weights is not None:
        with suppress(OSError), open(spec.weights, "rb") as file:
            fields["weights"] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def whole_digest(model: str, spec: PipelineSpec) -> str:
    fields = spec.model_dump_json(
        exclude_defaults=True, exclude={"modules": {"__all__": {"overlap"}}}
    )
    return hashlib.sha256((model + fields).encode()).hexdigest()
