"""Who may call: the holder of the token or, with no token, anything but a foreign web page."""

import ipaddress
import secrets
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from hetero.api.errors import error_response
from hetero.errors import HeteroError, NotAllowedError, SpecError, UnauthorizedError
from hetero.service.settings import Settings

HEALTH_CHECKS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_PAGES_WITHOUT_DATA = frozenset({"/", "/docs"})


def is_public(path: str) -> bool:
    """Whether the path needs no token."""
    return path in HEALTH_CHECKS or path in _PAGES_WITHOUT_DATA or path.startswith("/static/")


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return host == "localhost" if address is None else address.is_loopback


def check_exposure(settings: Settings) -> None:
    """Refuse to listen beyond loopback without a token, unless the operator allows it."""
    if not (settings.token or settings.allow_no_token or is_loopback(settings.host)):
        raise SpecError(
            f"listening on '{settings.host}' with no token would let anyone who reaches it run and "
            "change pipelines; set HETERO_TOKEN, or pass --allow-no-token"
        )


class AccessMiddleware:
    """ASGI middleware. It decides before any of the body is read."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._policy = AccessPolicy(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (
            refusal := self._policy.refusal(scope["path"], dict(scope["headers"]))
        ):
            await error_response(refusal, scope["path"])(scope, receive, send)
        else:
            await self._app(scope, receive, send)


class AccessPolicy:
    """Decides by a request's path and headers alone, so the express lane may cache its answer."""

    def __init__(self, settings: Settings) -> None:
        self._token = settings.token.get_secret_value().encode() if settings.token else None
        self._host_names = frozenset(name.lower() for name in [settings.host, *settings.allow_host])
        self._beyond_loopback = not is_loopback(settings.host)
        self._is_own_host = lru_cache(maxsize=64)(self._names_this_server)

    def refusal(self, path: str, headers: dict[bytes, bytes]) -> HeteroError | None:
        """The error to answer with, or None if the request is allowed."""
        if self._token is None:
            return self._refuse_foreign_page(headers, path)
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        matches = secrets.compare_digest(token.strip(), self._token)
        if (matches and scheme.lower() == b"bearer") or is_public(path):
            return None
        return UnauthorizedError(
            "the token is missing or wrong; send the server's HETERO_TOKEN as "
            "'Authorization: Bearer <token>'"
        )

    def _refuse_foreign_page(self, headers: dict[bytes, bytes], path: str) -> HeteroError | None:
        """Host shows DNS rebinding; Origin and Sec-Fetch-Site show a cross-site request."""
        host = headers.get(b"host", b"localhost").lower()
        if not self._is_own_host(host):
            return NotAllowedError(
                f"this server has no token, so it does not answer to the name "
                f"'{host.decode('latin-1')}'; set HETERO_TOKEN, or pass --allow-host"
            )
        origin = headers.get(b"origin")
        foreign_origin = origin is not None and origin.lower().partition(b"://")[2] != host
        foreign_site = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        if foreign_origin or (foreign_site and not is_public(path)):
            return NotAllowedError(
                "this server has no token, so it refuses requests made by other sites' web pages; "
                "call it directly, or set HETERO_TOKEN"
            )
        return None

    def _names_this_server(self, host: bytes) -> bool:
        try:
            name = urlsplit("//" + host.decode("latin-1")).hostname or ""
        except ValueError:
            return False
        if name in self._host_names or is_loopback(name):
            return True
        # Only a name can be pointed elsewhere after its page has loaded; an address cannot.
        return self._beyond_loopback and _ip_address(name) is not None


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
