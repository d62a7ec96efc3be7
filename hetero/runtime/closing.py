"""Closing what holds actors: when asked, when it is dropped, or when the program ends."""

import atexit
import threading
import weakref
from contextlib import ExitStack


class Closer:
    """Closes `resources` once. They must not refer to `owner`, or it would never be dropped."""

    def __init__(self, owner: object, resources: ExitStack) -> None:
        self._resources = resources
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(owner, self._close_elsewhere)
        self._finalizer.atexit = False
        atexit.register(self.close)  # later than Ray's own, and so run before it

    def close(self) -> None:
        self._finalizer.detach()
        with self._lock:
            self._resources.close()
        atexit.unregister(self.close)

    def _close_elsewhere(self) -> None:
        """The garbage collector may run on any thread, under any lock."""
        threading.Thread(target=self.close, name="hetero-closing", daemon=True).start()
