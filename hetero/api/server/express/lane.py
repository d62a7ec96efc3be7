"""Which requests may take the lane. A client sends the same head again and again."""

import re
from dataclasses import dataclass
from functools import lru_cache

from fastapi import FastAPI

from hetero.api.middleware.access import Gate
from hetero.api.middleware.budgets import Budget
from hetero.api.middleware.recording import given_id
from hetero.api.monitoring.recorder import RequestRecorder, Target
from hetero.api.server.express.dialects import Dialect, Infer, Run
from hetero.api.server.express.heads import plain_head
from hetero.api.v2.metadata import VERSION
from hetero.errors import HeteroError
from hetero.service.service import Service

_REMEMBERED_HEADS = 1024
_NAME = r"([\w.-]+)"
_ROUTES: list[tuple[str, re.Pattern[str], type[Dialect]]] = [
    (route, re.compile(route.format(name=_NAME, version=VERSION), re.ASCII), dialect)
    for route, dialect in [
        ("/v1/pipelines/{name}/run", Run),
        ("/v2/models/{name}/infer", Infer),
        ("/v2/models/{name}/versions/{version}/infer", Infer),
    ]
]


@dataclass(frozen=True, slots=True)
class Pass:
    """All that follows from a head that has passed every check."""

    target: Target
    body_length: int
    given_id: bytes | None
    dialect: Dialect


class Lane:
    def __init__(self, app: FastAPI) -> None:
        self.service: Service = app.state.service
        self.recorder: RequestRecorder = app.state.recorder
        self.answers: Budget = app.state.budgets.answers
        self.pass_for = lru_cache(_REMEMBERED_HEADS)(self._judge)
        self._gate = Gate(self.service.settings)

    def _judge(self, text: bytes) -> Pass | None:
        head, settings = plain_head(text), self.service.settings
        if head is None or head.body_length > settings.max_body_bytes:
            return None
        for route, pattern, kind in _ROUTES:
            if (match := pattern.fullmatch(head.path)) and not self._gate.refusal(
                head.path, head.headers
            ):
                try:
                    dialect = kind(head, settings.max_depth)
                except HeteroError:
                    return None
                request_id = given_id(head.headers.items())
                target = Target("POST", route, head.path, match[1])
                return Pass(target, head.body_length, request_id, dialect)
        return None
