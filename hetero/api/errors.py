"""The one mapping from errors to HTTP answers."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from hetero import errors
from hetero.api.dialects import dialect_of
from hetero.api.replies import json_reply
from hetero.api.request import Request
from hetero.errors import HeteroError

logger = logging.getLogger(__name__)

STATUS_BY_ERROR: dict[type[HeteroError], int] = {
    errors.UnreadableError: 400,
    errors.UnauthorizedError: 401,
    errors.NotAllowedError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.PlacementError: 409,
    errors.TooLargeError: 413,
    errors.UserError: 422,
    errors.QueueFullError: 429,
    errors.UnavailableError: 503,
    errors.WorkerLostError: 503,
    errors.ClusterError: 503,
    errors.ResourceError: 503,
    errors.DeadlineError: 504,
    errors.StorageError: 507,
    errors.GpuMemoryError: 507,
    HeteroError: 500,
}
CLIENT_LEFT = 499
"""nginx's status for a request that its client gave up. Only logs and metrics see it."""

_OPENAI_CODES = {(401, ""): "invalid_api_key", (404, "model"): "model_not_found"}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def status_of(error: HeteroError) -> int:
    return next(STATUS_BY_ERROR[kind] for kind in type(error).__mro__ if kind in STATUS_BY_ERROR)


def status_on(path: str, status: int) -> int:
    """OpenAI's clients know a wrong request by 400."""
    return 400 if status == 422 and dialect_of(path) == "openai" else status


def error_body(
    path: str, status: int, message: str, code: str, field: str | None = None
) -> dict[str, Any]:
    # A message may quote a client's lone surrogate, which is not UTF-8.
    message, field = (text.encode(errors="replace").decode() for text in (message, field or ""))
    match dialect_of(path):
        case "triton":
            return {"error": message}
        case "openai":
            usual = "invalid_request_error" if status < 500 else "server_error"
            kind = "rate_limit_error" if status == 429 else usual
            code = _OPENAI_CODES.get((status, field), code)
            return {
                "error": {"message": message, "type": kind, "param": field or None, "code": code}
            }
    return {"error": message, "code": code} | ({"field": field} if field else {})


def reply_to_error(error: Exception, request: Request) -> Response:
    method, path = request.method, request.path
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):  # no route or static file fits
        message = f"there is no route {method} {path[:200]}; /docs lists the routes"
        code = "method_not_allowed" if error.status_code == 405 else errors.NotFoundError.code
        return json_reply(
            error_body(path, error.status_code, message, code), error.status_code, error.headers
        )
    status, body = explain(error, request)
    return json_reply(body, status, _HEADERS_BY_STATUS.get(status))


def explain(error: Exception, request: Request) -> tuple[int, dict[str, Any]]:
    """Its status and its body. It also logs what the operator should see."""
    method, path = request.method, request.path
    if not isinstance(error, HeteroError):
        logger.error("%s %s failed", method, path, exc_info=error)
        error = HeteroError(f"the server failed with {type(error).__name__}; its log has the cause")
    elif status_of(error) in (500, 507):
        logger.error("%s %s failed: %s", method, path, error)
    elif error.notes:  # the operator's to see, and not the client's
        logger.warning("%s %s failed: %s\n%s", method, path, error, "\n".join(error.notes))
    status = status_on(path, status_of(error))
    return status, error_body(path, status, str(error), error.code, error.field)
