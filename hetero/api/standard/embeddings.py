"""`POST /v1/embeddings`."""

import base64
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import orjson
import torch
from torch import Tensor

from hetero.api.codecs.inference import encode_answer
from hetero.api.codecs.json_bodies import Name, decode_body
from hetero.api.openapi import OBJECT, TEXT, described, json_content, list_of, object_schema
from hetero.api.replies import JSON, Reply
from hetero.api.request import Request
from hetero.api.routing import Operation, Routes
from hetero.api.standard.bodies import check_count, decode_rows, read
from hetero.api.standard.models import TAG, find_model
from hetero.api.standard.texts import Keywords, compute_rows, prompt_keywords
from hetero.errors import InputError
from hetero.service.signatures import Values
from hetero.spec import PipelineSpec
from hetero.spec.tasks import readers_of, task_inputs

MOST_IDS = 300_000  # in a request, as in OpenAI's API

_WANTED = "a text, a list of texts, a list of token ids, or a list of such lists"
_COUNT = {"type": "integer", "minimum": 1}
_IDS = list_of({"type": "integer"})
_REQUEST = object_schema(
    {"model": TEXT, "input": {"anyOf": [TEXT, list_of(TEXT), _IDS, list_of(_IDS)]}},
    encoding_format={"enum": ["float", "base64"]},
    dimensions=described(_COUNT, "Keeps the first so many. A vector of length 1 keeps it."),
    prompt_name=described(TEXT, "One of the model's own prompts, such as `query`."),
    user=TEXT,
)
_EMBED = Operation(
    TAG,
    json_content(object_schema({"data": list_of(OBJECT), "model": TEXT, "usage": OBJECT})),
    errors=(404, 503, 504),
    body=json_content(_REQUEST, example={"model": "all-MiniLM-L6-v2", "input": ["A delight."]}),
)


class Body(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    input: msgspec.Raw
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    prompt_name: Name | None = None
    user: str | None = None  # it has no effect on the answer


_BODY = msgspec.json.Decoder(Body)

routes = Routes()


@routes.add("POST", "/v1/embeddings", _EMBED)
async def embed(request: Request) -> Reply:
    """A vector for each text, from a pipeline with `task: embeddings`."""
    body, texts, are_ids = await read(request, _decode)
    served = find_model(request, body.model, "embeddings")
    keywords = prompt_keywords(served.spec, body.prompt_name)
    if are_ids:
        keywords = _keywords_for_ids(served.spec, body.prompt_name)
    vectors, tokens = await request.unless_client_leaves(compute_rows(served, [texts], keywords))
    if (body.dimensions or 0) > vectors.shape[1]:
        raise InputError(
            f"dimensions is {body.dimensions:,}, and the model's vectors have "
            f"{vectors.shape[1]:,}; ask for at most that many",
            "dimensions",
        )
    return await encode_answer(request, {"vectors": vectors}, partial(_encode, body, tokens))


def _decode(request: Request, content: bytearray) -> tuple[Body, list[str], bool]:
    """The texts, and whether they are token ids, which reach the tokenizer written out."""
    body = decode_body(content, _BODY)
    raw = bytes(body.input)
    are_ids = raw.lstrip(b"[ \t\r\n")[:1] != b'"'
    if are_ids and raw.count(b",") >= MOST_IDS:
        raise InputError(f"'input' has over {MOST_IDS:,} token ids; send fewer at a time", "input")
    kind = list[int | Annotated[list[int], msgspec.Meta(min_length=1)]]
    rows = decode_rows(request, "input", body.input, kind if are_ids else str | list[str], _WANTED)
    kinds = set(map(type, rows)) if are_ids else set()
    if len(kinds) > 1:
        raise InputError(f"'input' has the wrong form; send {_WANTED}", "input")
    if isinstance(rows, str) or kinds == {int}:
        rows = [rows]
    check_count(request, "input", len(rows))
    return body, [" ".join(map(str, ids)) for ids in rows] if are_ids else rows, are_ids


def _keywords_for_ids(spec: PipelineSpec, prompt_name: str | None) -> Keywords:
    """Any other step that reads the texts, or a prompt, would be passed over."""
    readers = readers_of(spec, task_inputs(spec)[0])
    is_plain = [module.type for module in readers] == ["hf.Tokenizer"]
    if not is_plain or prompt_name or readers[0].args.get("prompt_name"):
        raise InputError(
            f"pipeline '{spec.name}' adds a prompt to a text, or does more than tokenize it, so it "
            "takes no token ids; send the text itself",
            "input",
        )
    return {readers[0].name: {"as_ids": True}}


def _encode(body: Body, tokens: int, request: Request, values: Values, size: int) -> Reply:
    vectors = _shortened(values["vectors"], body.dimensions).float().contiguous().numpy()
    rows: Any
    if body.encoding_format == "base64":
        rows = [base64.b64encode(row.data).decode() for row in vectors.astype("<f4", copy=False)]
    else:
        rows = vectors.astype("float64")  # which any client reads back exactly
    data = [{"object": "embedding", "index": at, "embedding": row} for at, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    answer = {"object": "list", "data": data, "model": body.model, "usage": usage}
    return Reply([orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY)], JSON)


def _shortened(vectors: Tensor, dimensions: int | None) -> Tensor:
    if dimensions in (None, vectors.shape[1]):
        return vectors
    slack = max(2 * torch.finfo(vectors.dtype).eps, 1e-5)
    is_unit = (vectors.float().norm(dim=1, keepdim=True) - 1).abs() <= slack
    kept = vectors[:, :dimensions].float()
    return torch.where(is_unit, torch.nn.functional.normalize(kept, dim=1), kept)
