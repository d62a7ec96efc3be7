"""The one mapping from errors to HTTP answers."""

import logging

import orjson
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hetero import errors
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


def error_response(error: HeteroError, path: str) -> Response:
    return _respond(path, status_of(error), str(error), error.code, error.field)


async def answer_error(request: Request, error: HeteroError | ClientDisconnect) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    return response_to(error, request.method, request.scope["path"])


def response_to(error: BaseException, method: str, path: str) -> Response:
    """Any other error than a `HeteroError` becomes a 500, and the caller logs its traceback."""
    if not isinstance(error, HeteroError):
        error = HeteroError(f"the server failed with {type(error).__name__}; its log has the cause")
    elif status_of(error) in (500, 507):
        logger.error("%s %s failed: %s", method, path, error)
    elif error.notes:  # the operator's to see, and not the client's
        logger.warning("%s %s failed: %s\n%s", method, path, error, "\n".join(error.notes))
    return error_response(error, path)


def install(app: FastAPI) -> None:
    app.exception_handler(HeteroError)(answer_error)
    app.exception_handler(HTTPException)(_answer_unknown_route)
    app.exception_handler(ClientDisconnect)(answer_error)
    app.exception_handler(Exception)(_answer_bug)


def _respond(path: str, status: int, message: str, code: str, field: str | None = None) -> Response:
    body = {"error": message}
    if path.split("/")[1:2] != ["v2"]:  # the Open Inference Protocol's errors have this key alone
        body |= {"code": code, "field": field} if field else {"code": code}
    # A message may quote a client's lone surrogate, which is not UTF-8.
    body = {key: text.encode(errors="replace").decode() for key, text in body.items()}
    return Response(orjson.dumps(body), status, _HEADERS_BY_STATUS.get(status), "application/json")


async def _answer_unknown_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    message = f"there is no route {request.method} {path[:200]}; /docs lists the routes"
    code = "method_not_allowed" if error.status_code == 405 else errors.NotFoundError.code
    response = _respond(path, error.status_code, message, code)
    response.headers.update(error.headers or {})
    return response


async def _answer_bug(request: Request, error: Exception) -> Response:
    """Starlette raises the error again after this, and uvicorn logs its traceback."""
    return response_to(error, request.method, request.scope["path"])
