"""Who may call: the holder of the token or, with no token, anything but a foreign web page."""

import ipaddress
import secrets
from functools import lru_cache
from urllib.parse import urlsplit

from hetero.errors import NotAllowedError, SpecError, UnauthorizedError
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


class AccessPolicy:
    """Decides by a request's path and headers, before any of its body is read."""

    def __init__(self, settings: Settings) -> None:
        self._token = settings.token.get_secret_value().encode() if settings.token else None
        self._host_names = frozenset(name.lower() for name in [settings.host, *settings.allow_host])
        self._beyond_loopback = not is_loopback(settings.host)
        self._is_own_host = lru_cache(maxsize=64)(self._names_this_server)

    def check(self, path: str, headers: dict[bytes, bytes]) -> None:
        """Raise unless the request is allowed."""
        if self._token is None:
            self._refuse_foreign_page(path, headers)
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        matches = secrets.compare_digest(token.strip(), self._token)
        if not ((matches and scheme.lower() == b"bearer") or is_public(path)):
            raise UnauthorizedError(
                "the token is missing or wrong; send the server's HETERO_TOKEN as "
                "'Authorization: Bearer <token>'"
            )

    def _refuse_foreign_page(self, path: str, headers: dict[bytes, bytes]) -> None:
        """Host shows DNS rebinding; Origin and Sec-Fetch-Site show a cross-site request."""
        host = headers.get(b"host", b"localhost").lower()
        if not self._is_own_host(host):
            raise NotAllowedError(
                f"this server has no token, so it does not answer to the name "
                f"'{host.decode('latin-1')}'; set HETERO_TOKEN, or pass --allow-host"
            )
        origin = headers.get(b"origin")
        foreign_origin = origin is not None and origin.lower().partition(b"://")[2] != host
        foreign_site = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        if foreign_origin or (foreign_site and not is_public(path)):
            raise NotAllowedError(
                "this server has no token, so it refuses requests made by other sites' web pages; "
                "call it directly, or set HETERO_TOKEN"
            )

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
