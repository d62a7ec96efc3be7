"""Decides from a request's head whether it may take the express lane."""

import re
from dataclasses import dataclass
from functools import lru_cache

from hetero.api.codecs.interface import InferenceCodec
from hetero.api.middleware.access import AccessPolicy
from hetero.api.middleware.recording import client_request_id
from hetero.api.monitoring.recorder import RequestLabels
from hetero.api.server.express.heads import plain_head
from hetero.api.v1.codec import RunCodec
from hetero.api.v2.codec import InferCodec
from hetero.api.v2.metadata import VERSION
from hetero.errors import HeteroError
from hetero.service.settings import Settings

_CACHED_HEADS = 1024
_NAME = r"([\w.-]+)"
_ROUTES: list[tuple[str, re.Pattern[str], type[InferenceCodec]]] = [
    (route, re.compile(route.format(name=_NAME, version=VERSION), re.ASCII), codec_type)
    for route, codec_type in [
        ("/v1/pipelines/{name}/run", RunCodec),
        ("/v2/models/{name}/infer", InferCodec),
        ("/v2/models/{name}/versions/{version}/infer", InferCodec),
    ]
]


@dataclass(frozen=True, slots=True)
class RouteMatch:
    """What the lane needs from a head that is plain, authorized and for one of its routes."""

    labels: RequestLabels
    body_length: int
    request_id: bytes | None  # if the client sent one
    codec: InferenceCodec


class ExpressRouter:
    """`match` takes the bytes of a head. It is cached, since a client repeats the same head."""

    def __init__(self, settings: Settings) -> None:
        self.match = lru_cache(_CACHED_HEADS)(self._match)
        self._settings = settings
        self._access = AccessPolicy(settings)

    def _match(self, text: bytes) -> RouteMatch | None:
        head = plain_head(text)
        if head is None or head.body_length > self._settings.max_body_bytes:
            return None
        if self._access.refusal(head.path, head.headers):
            return None
        for route, pattern, codec_type in _ROUTES:
            if found := pattern.fullmatch(head.path):
                try:
                    codec = codec_type(head.header, self._settings.max_depth)
                except HeteroError:
                    return None
                labels = RequestLabels("POST", route, head.path, pipeline=found[1])
                request_id = client_request_id(head.headers.items())
                return RouteMatch(labels, head.body_length, request_id, codec)
        return None
