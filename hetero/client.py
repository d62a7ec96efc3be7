"""The REST routes from Python, with tensors in and out."""

import json
import math
import os
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx
import numpy as np
import torch

from hetero.data import dump_json
from hetero.data.safetensors_bytes import SAFETENSORS, pack_tensors, unpack_answer, unpack_tensors
from hetero.errors import HeteroError, InputError, UnavailableError, summarize
from hetero.spec import PipelineSpec
from hetero.spec.loading import SpecSource
from hetero.spec.text import read_bytes

Values = Mapping[str, Any]

RETRY_PAUSE_SECONDS = 1.0

_FAULTS_OF_THE_CALLER = (httpx.LocalProtocolError, httpx.UnsupportedProtocol)
_NOT_FOR_A_HEADER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")


class Client:
    """A connection to `hetero serve`, which several threads may share.

    An error of the server is raised as the `HeteroError` that it was there. `run`, `gradients`
    and `train` are tried again, up to `retries` times, if the server is overloaded or cannot be
    reached. Other keywords, such as `verify`, go to `httpx.Client`.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        token: str | None = None,
        *,
        timeout: float | None = 600.0,
        retries: int = 0,
        **httpx_options: Any,
    ) -> None:
        self._retries = retries
        headers = httpx.Headers(httpx_options.pop("headers", None))
        if token and (token := token.strip()):  # one from a file often ends with a line break
            headers.update({b"Authorization": b"Bearer " + _header_value(token, "token")})
        self._http = httpx.Client(base_url=url, timeout=timeout, headers=headers, **httpx_options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def ready(self) -> bool:
        """Whether the server can be reached and all its pipelines are ready."""
        try:
            self._send("GET", "/readyz")
        except UnavailableError:
            return False
        return True

    def plan(self, spec: SpecSource) -> dict[str, Any]:
        return self._send("POST", "/v1/plan", **_spec_body(spec)).json()

    def create(self, spec: SpecSource) -> dict[str, Any]:
        """Start a pipeline, and return its description once it is ready."""
        return self._send("POST", "/v1/pipelines", **_spec_body(spec)).json()

    def pipelines(self) -> list[dict[str, Any]]:
        return self._send("GET", "/v1/pipelines").json()

    def describe(self, name: str) -> dict[str, Any]:
        return self._send("GET", _path(name)).json()

    def replace(self, name: str, spec: SpecSource, *, reset: bool = False) -> dict[str, Any]:
        """It keeps what the pipeline has learned, or is refused, unless it is to `reset`."""
        return self._send("PUT", _path(name) + "?reset=true" * reset, **_spec_body(spec)).json()

    def delete(self, name: str) -> None:
        self._send("DELETE", _path(name))

    def run(
        self,
        name: str,
        /,
        inputs: Values | None = None,
        *,
        outputs: Sequence[str] | None = None,
        **named_inputs: Any,
    ) -> dict[str, Any]:
        """The outputs. Inputs are tensors, arrays or lists, in a mapping or as keywords."""
        options = {} if outputs is None else {"outputs": list(outputs)}
        response = self._compute(f"{_path(name)}/run", {**(inputs or {}), **named_inputs}, options)
        return unpack_answer(response.content)["outputs"]

    def gradients(
        self, name: str, inputs: Values, of: str, wrt: Sequence[str]
    ) -> tuple[dict[str, Any], dict[str, torch.Tensor | None]]:
        """The outputs, and the gradients of output `of` with respect to the inputs `wrt`."""
        options = {"gradients": {"of": of, "wrt": [wrt] if isinstance(wrt, str) else list(wrt)}}
        answer = unpack_answer(self._compute(f"{_path(name)}/run", inputs, options).content)
        return answer["outputs"], answer["gradients"]

    def train(
        self, name: str, inputs: Values, micro_batches: int = 1, *, key: str | None = None
    ) -> dict[str, Any]:
        """One step, applied once per `key`. Retries share a key, so they cannot repeat it."""
        options = {"micro_batches": micro_batches}
        headers = {"Idempotency-Key": _header_value(key or str(uuid.uuid4()), "key")}
        result = self._compute(f"{_path(name)}/train", inputs, options, headers).json()
        return result | {"grad_norm": math.inf} if result.get("skipped") else result

    def state_dict(self, name: str) -> dict[str, torch.Tensor]:
        return unpack_tensors(self._send("GET", f"{_path(name)}/weights").content)

    def load_state_dict(self, name: str, weights: Mapping[str, torch.Tensor]) -> None:
        headers = {"Content-Type": SAFETENSORS}
        self._send("PUT", f"{_path(name)}/weights", content=pack_tensors(weights), headers=headers)

    def _compute(
        self, path: str, inputs: Values, options: Values, headers: Values | None = None
    ) -> httpx.Response:
        """Tensors travel as safetensors; texts, plain lists and jagged tensors need JSON."""
        inputs = {name: _tensor_if_array(value) for name, value in inputs.items()}
        if all(map(_is_dense_tensor, inputs.values())):
            media_type, content = SAFETENSORS, pack_tensors(inputs)
            query = dict(options)
            query |= query.pop("gradients", {})
        else:
            media_type, content = "application/json", dump_json({"inputs": inputs, **options})
            query = {}
        headers = {"Content-Type": media_type, "Accept": SAFETENSORS, **(headers or {})}
        return self._send(
            "POST", path, self._retries, content=content, params=query, headers=headers
        )

    def _send(self, method: str, path: str, retries: int = 0, **arguments: Any) -> httpx.Response:
        while True:
            try:
                response = self._http.request(method, path, **arguments)
            except httpx.TransportError as error:
                if retries <= 0 or isinstance(error, _FAULTS_OF_THE_CALLER):
                    raise self._no_answer(error) from error
            else:
                if response.is_success:
                    return response
                if retries <= 0 or response.status_code not in (429, 502, 503):
                    raise _error_from(response)
            retries -= 1
            time.sleep(RETRY_PAUSE_SECONDS)

    def _no_answer(self, error: httpx.TransportError) -> UnavailableError:
        if isinstance(error, _FAULTS_OF_THE_CALLER):
            fix = "give the client an http:// or https:// address, and headers of one line"
        elif isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout | httpx.PoolTimeout):
            fix = "the server may be busy or frozen, so check it, or raise the client's `timeout`"
        else:
            fix = "check that `hetero serve` is running there"
        return UnavailableError(f"no answer from {self._http.base_url} ({summarize(error)}); {fix}")


def _header_value(text: str, name: str) -> bytes:
    """In UTF-8, as curl would send it. The message leaves the text out, since it may be secret."""
    if text != text.strip(" \t") or _NOT_FOR_A_HEADER.search(text):
        raise InputError(
            f"the {name} has a control character, or a space at one end, which a header cannot "
            "carry; leave that out",
            name,
        )
    return text.encode()


def _path(name: str) -> str:
    return f"/v1/pipelines/{quote(name, safe='')}"


def _spec_body(spec: SpecSource) -> dict[str, Any]:
    """A file goes as it is, so that the server's reading of it is the only one."""
    if isinstance(spec, str | os.PathLike):
        return {"content": read_bytes(Path(spec)), "headers": {"Content-Type": "application/yaml"}}
    fields = spec.model_dump(mode="json") if isinstance(spec, PipelineSpec) else spec
    return {
        "content": json.dumps(dict(fields), default=str),
        "headers": {"Content-Type": "application/json"},
    }


def _is_dense_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested


def _tensor_if_array(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return torch.from_numpy(value.copy()) if value.dtype.kind in "biuf" else value.tolist()


def _error_from(response: httpx.Response) -> HeteroError:
    try:
        body = response.json()
        return HeteroError.from_code(body["code"], body["error"], body.get("field"))
    except (ValueError, KeyError, TypeError):
        return HeteroError(
            f"{response.url} answered {response.status_code}, and not as hetero does; "
            "check the address and any proxy on the way"
        )
