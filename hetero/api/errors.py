"""The one mapping from errors to HTTP answers."""

import logging

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from hetero import errors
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

_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def status_of(error: HeteroError) -> int:
    return next(STATUS_BY_ERROR[kind] for kind in type(error).__mro__ if kind in STATUS_BY_ERROR)


def has_error_codes(path: str) -> bool:
    """The Open Inference Protocol's errors have a message alone."""
    return path.split("/")[1:2] != ["v2"]


def reply_to_error(error: Exception, request: Request) -> Response:
    """It also logs what the operator should see."""
    method, path = request.method, request.path
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):  # no route or static file fits
        message = f"there is no route {method} {path[:200]}; /docs lists the routes"
        code = "method_not_allowed" if error.status_code == 405 else errors.NotFoundError.code
        return json_reply(_body(path, message, code), error.status_code, error.headers)
    if not isinstance(error, HeteroError):
        logger.error("%s %s failed", method, path, exc_info=error)
        error = HeteroError(f"the server failed with {type(error).__name__}; its log has the cause")
    elif status_of(error) in (500, 507):
        logger.error("%s %s failed: %s", method, path, error)
    elif error.notes:  # the operator's to see, and not the client's
        logger.warning("%s %s failed: %s\n%s", method, path, error, "\n".join(error.notes))
    status, body = status_of(error), _body(path, str(error), error.code, error.field)
    return json_reply(body, status, _HEADERS_BY_STATUS.get(status))


def _body(path: str, message: str, code: str, field: str | None = None) -> dict[str, str]:
    body = {"error": message}
    if has_error_codes(path):
        body |= {"code": code, "field": field} if field else {"code": code}
    # A message may quote a client's lone surrogate, which is not UTF-8.
    return {key: text.encode(errors="replace").decode() for key, text in body.items()}
