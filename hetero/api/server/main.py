"""The server process: its socket, its signals, and the order in which things start and stop."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import FrameType

import uvicorn
import uvloop
from starlette.types import ASGIApp

from hetero.actors.autoscaling import shutting_down
from hetero.api.access import check_exposure
from hetero.api.app import create_app
from hetero.api.server.connection import BoundedConnection, watch_for_stalls
from hetero.errors import ConflictError, SpecError, summarize
from hetero.service.service import Service
from hetero.service.settings import Settings
from hetero.spec import PipelineSpec

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SWITCH_INTERVAL_SECONDS = 0.001
"""How long the event loop waits for the GIL, each time, while a thread decodes a large body."""
_YOUNG_OBJECTS = 5000  # before a collection; the default of 700 is only a dozen requests in hand


def run_server(settings: Settings, specs: Sequence[PipelineSpec]) -> None:
    """Serve until SIGINT or SIGTERM. The port opens once the pipelines are up."""
    check_exposure(settings)
    service = Service(settings)
    config = _configure_uvicorn(create_app(service), settings)
    _exit_on_stop_signals()
    with _bind(settings) as listener, closing(service):
        service.start(specs)
        # torch and Ray leave about a million objects that each full collection would walk.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        uvloop.run(_serve(config, listener, settings))


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        shutting_down.set()  # or a pipeline that waits for nodes would hold up the exit
        super().handle_exit(sig, frame)


async def _serve(config: uvicorn.Config, listener: socket.socket, settings: Settings) -> None:
    # A pipeline's slow calls take one thread at a time; the default pool could be all theirs.
    threads = ThreadPoolExecutor(2 * settings.max_pipelines + 16, "hetero-service")
    asyncio.get_running_loop().set_default_executor(threads)
    listener.listen(config.backlog)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    scheme = "https" if config.is_ssl else "http"
    logger.info("serving on %s://%s:%d", scheme, host, listener.getsockname()[1])
    server = _Server(config)
    watch_for_stalls(server.server_state.connections)
    await server.serve([listener])


def _configure_uvicorn(app: ASGIApp, settings: Settings) -> uvicorn.Config:
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise SpecError("--ssl-keyfile needs its certificate; pass --ssl-certfile too")
    password = settings.ssl_keyfile_password
    config = uvicorn.Config(
        app,
        http=partial(BoundedConnection, settings.deadline),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=int(settings.deadline) + 5,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_keyfile_password=password.get_secret_value() if password else None,
    )
    try:
        config.load()
    except OSError as error:
        raise SpecError(
            f"the TLS certificate or key cannot be loaded ({summarize(error)}); "
            "give --ssl-certfile and --ssl-keyfile a matching pair in PEM"
        ) from None
    return config


def _bind(settings: Settings) -> socket.socket:
    """Bind before anything slow starts, so that a port in use is told at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise ConflictError(
            f"cannot listen on {settings.host}:{settings.port} ({error.strerror}); "
            "choose another --host or --port"
        ) from None
    return listener


def _exit_on_stop_signals() -> None:
    """While it serves, uvicorn takes these over, finishes its requests and raises them again."""

    def exit_cleanly(number: int, frame: FrameType | None) -> None:
        for stop_signal in STOP_SIGNALS:  # a second one must not cut the clean-up short
            signal.signal(stop_signal, signal.SIG_IGN)
        sys.exit(0)

    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, exit_cleanly)
