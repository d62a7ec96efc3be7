"""Lets a worker take up another task while one waits for a peer, in the middle of a user's code.

Each such task has a thread, for its stack and for torch's thread-local modes. But only one of them
ever runs, and only while the worker's own thread waits for it. So nothing here needs a lock.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from hetero.modules.construction.generators import fork_python

_threads = ThreadPoolExecutor(1 << 10, "hetero-task")


class Cancelled(BaseException):
    """Raised in a coroutine whose run has ended. A user's `except Exception` lets it pass."""


class Coroutine:
    """A function that can `wait_until` something holds, and is `resume`d from there."""

    def __init__(
        self, function: Callable[[], None], device: torch.device, may_wait: bool, is_seeded: bool
    ) -> None:
        """Unless it `may_wait`, it needs no thread of its own.

        One that `is_seeded` keeps its place in Python's and NumPy's generators, as well as torch's.
        """
        self._fork = fork_python if is_seeded else contextlib.nullcontext
        self.thread: int | None = None  # None until it has started
        self.is_done = False
        self.may_go_on: Callable[[], bool] = lambda: True
        self._function = function
        self._may_wait = may_wait
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._is_cancelled = False
        self._error: BaseException | None = None
        self._resumed, self._suspended = threading.Lock(), threading.Lock()
        self._resumed.acquire()
        self._suspended.acquire()

    def resume(self) -> None:
        """Run it until it waits or ends, and raise what it raises."""
        if not self._may_wait:
            self._run()
        elif self.thread is None:
            _threads.submit(self._run)
        else:
            self._resumed.release()
        self._suspended.acquire()
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None

    def cancel(self) -> None:
        self._is_cancelled = True
        if self.thread is not None and not self.is_done:
            self.resume()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """For the function itself. It goes on with the random numbers that it would have had."""
        if not (self._is_cancelled or condition()):
            self.may_go_on = condition
            states = [generator.get_state() for generator in self._generators]
            with self._fork():
                self._suspended.release()
                self._resumed.acquire()
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
        if self._is_cancelled:
            raise Cancelled

    def _run(self) -> None:
        self.thread = threading.get_ident()
        try:
            # Else a GPU's backward would run on torch's one thread for it, and wait there.
            with torch.autograd.set_multithreading_enabled(False):
                self._function()
        except BaseException as error:
            self._error = None if self._is_cancelled else error
        finally:
            del self._function
            self.is_done = True
            self._suspended.release()
