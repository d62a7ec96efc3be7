"""Whether Ray's head answers. Ray itself says nothing for a minute, and then ends the process."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import grpc
import ray

from hetero.actors import compat
from hetero.errors import ClusterError

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5
_ANSWER_SECONDS = 1.5
_MISSES = 2  # in a row, since one may only show that this process was held up


class HeadWatch:
    """`fault` is None while the head answers, and while nobody watches it."""

    fault: str | None = None

    def check(self) -> None:
        """Call it before asking the head for anything: Ray's own calls would wait for it."""
        if fault := self.fault:
            raise ClusterError(fault)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Enter it once this process is connected to Ray."""
        address, stop = ray.get_runtime_context().gcs_address, threading.Event()
        thread = threading.Thread(
            target=self._watch, args=(address, stop), name="hetero-head", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            self.fault = None

    def _watch(self, address: str, stop: threading.Event) -> None:
        misses = 0
        while not stop.wait(_PAUSE_SECONDS):
            try:
                compat.ping_head(address, _ANSWER_SECONDS)
            except grpc.RpcError:
                if (misses := misses + 1) == _MISSES:
                    self.fault = (
                        f"Ray's head at {address} does not answer, so no worker can start; "
                        "check the head and the network to it"
                    )
                    logger.error("%s", self.fault)
            else:
                if self.fault:
                    logger.info("Ray's head answers again")
                misses, self.fault = 0, None


head = HeadWatch()
"""A process is on one cluster at a time."""
