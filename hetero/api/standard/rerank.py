"""`POST /v1/rerank`, as Cohere and Jina have it."""

from functools import partial
from typing import Annotated, Any

import msgspec

from hetero.api.codecs.inference import encode_answer
from hetero.api.codecs.json_bodies import Name, decode_body
from hetero.api.openapi import OBJECT, TEXT, json_content, list_of, object_schema
from hetero.api.replies import Reply, json_reply
from hetero.api.request import Request
from hetero.api.routing import Operation, Routes
from hetero.api.standard.bodies import check_count, decode_rows, read
from hetero.api.standard.models import TAG, find_model
from hetero.api.standard.texts import compute_rows, prompt_keywords
from hetero.errors import TooLargeError
from hetero.service.signatures import Values

_DOCUMENT = {"anyOf": [TEXT, object_schema({"text": TEXT})]}
_REQUEST = object_schema(
    {"model": TEXT, "query": TEXT, "documents": list_of(_DOCUMENT)},
    top_n={"type": "integer", "minimum": 1},
    return_documents={"type": "boolean"},
    prompt_name=TEXT,
)
_RESULT = object_schema(
    {"index": {"type": "integer"}, "relevance_score": {"type": "number"}}, document=OBJECT
)
_EXAMPLE = {"model": "ms-marco-MiniLM-L6-v2", "query": "Who purrs?", "documents": ["Cats", "Dogs"]}
_RERANK = Operation(
    TAG,
    json_content(object_schema({"results": list_of(_RESULT), "model": TEXT, "usage": OBJECT})),
    errors=(404, 503, 504),
    body=json_content(_REQUEST, example=_EXAMPLE),
)


class Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class Body(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    query: str
    documents: msgspec.Raw
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool | None = None
    prompt_name: Name | None = None


_BODY = msgspec.json.Decoder(Body)

routes = Routes()


@routes.add("POST", "/v1/rerank", _RERANK)
async def rerank(request: Request) -> Reply:
    """The documents' scores for a query, best first, from a pipeline with `task: rerank`."""
    body, documents = await read(request, _decode)
    served = find_model(request, body.model, "rerank")
    keywords = prompt_keywords(served.spec, body.prompt_name)
    work = compute_rows(served, [[body.query] * len(documents), documents], keywords)
    scores, tokens = await request.unless_client_leaves(work)
    values = {"scores": scores, "documents": documents if body.return_documents else []}
    return await encode_answer(request, values, partial(_encode, body, tokens))


def _decode(request: Request, content: bytearray) -> tuple[Body, list[str]]:
    body = decode_body(content, _BODY)
    wanted = 'a list of texts, or of objects such as {"text": "…"}'
    rows = decode_rows(request, "documents", body.documents, list[str | Document], wanted)
    check_count(request, "documents", len(rows))
    if len(body.query) * len(rows) > (most := request.service.settings.max_body_bytes):
        raise TooLargeError(
            f"the query, once for each document, is larger than the limit of {most:,} bytes; "
            "shorten it, or raise HETERO_MAX_BODY_BYTES",
            "query",
        )
    return body, [row if isinstance(row, str) else row.text for row in rows]


def _encode(body: Body, tokens: int, request: Request, values: Values, size: int) -> Reply:
    scores = values["scores"][:, 0].tolist()
    results: list[dict[str, Any]] = []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]:
        results.append({"index": index, "relevance_score": scores[index]})
        if body.return_documents:
            results[-1]["document"] = {"text": values["documents"][index]}
    return json_reply({"model": body.model, "results": results, "usage": {"total_tokens": tokens}})
