"""The actors of one split model, one for each device."""

import contextlib
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count, pairwise
from operator import attrgetter
from typing import Any

from hetero.actors.cluster import connect, current_resources
from hetero.actors.crew import Crew, CrewOptions, Listener
from hetero.actors.waiting import Patience, wait_for_room
from hetero.engine.closing import Closer
from hetero.errors import HeteroError, ResourceError, SpecError, UnavailableError, WorkerLostError
from hetero.scheduler import WorkerRequest, fallback_notes, place
from hetero.split.worker import SplitWorker

logger = logging.getLogger(__name__)


class _Releases(Listener):
    """Runs and tensors that were dropped. A finalizer may only queue, so others do the sending."""

    crew: Crew

    def __init__(self) -> None:
        self.queue: deque[tuple[str, int | str]] = deque()

    def on_tick(self) -> None:
        runs = defaultdict(list)
        with contextlib.suppress(IndexError):
            while True:
                address, run = self.queue.popleft()
                runs[address].append(run)
        for address, released in runs.items():
            try:
                self.crew.call(address, "release", released)
            except ResourceError:
                self.queue.extend((address, each) for each in released)
            except HeteroError:
                continue  # a worker that is gone holds nothing


class Team:
    """It closes when nothing refers to it any more. A worker's address is its device."""

    def __init__(
        self,
        modules: Mapping[str, Sequence[str]],
        fallback: str | None,
        address: str | None,
        timeout: float,
    ) -> None:
        """`modules` are the paths that each device is to hold."""
        if fallback not in (None, "cpu"):
            raise SpecError(f"fallback must be 'cpu' or None, not {fallback!r}", "fallback")
        requests = [WorkerRequest(name, name, tuple(paths)) for name, paths in modules.items()]
        fit = partial(place, requests, fallback=fallback, neighbours=list(pairwise(modules)))
        if fallback is None and set(modules) != {"cpu"}:
            fit(current_resources(address))  # with no GPU, refuse before Ray starts
        self.epoch = 0  # changes after anything that may have changed a worker's tensors
        self.before_changes: list[Callable[[], None]] = []
        self._epochs = count(1)
        self._releases = _Releases()
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(connect(address))
            workers, bundles = wait_for_room(
                connection, "the model", requests, fallback, fit, Patience()
            )
            for note in fallback_notes(workers):
                logger.warning(note)
            options = CrewOptions(timeout, may_fall_back=fallback is not None)
            self.crew = self._releases.crew = Crew(connection, SplitWorker, options, self._releases)
            stack.callback(self.crew.close)
            self.crew.assemble(workers, bundles)
            self._closer = Closer(self, stack.pop_all())

    def close(self) -> None:
        self._closer.close()

    def note_change(self) -> None:
        self.epoch = next(self._epochs)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Around the sending of whatever may use or change the workers' tensors."""
        for prepare in self.before_changes:
            prepare()
        try:
            with explaining_absence():
                yield
        finally:
            self.note_change()

    def send(self, address: str, method: str, *arguments: Any) -> Future[Any]:
        """Start a method of the worker, which counts as hung if it outlasts the timeout."""
        with self.changing():
            return self._send(address, method, *arguments)

    def call(self, address: str, method: str, *arguments: Any) -> Any:
        answer = self.send(address, method, *arguments)
        with explaining_absence():
            return answer.result()

    def look(self, address: str, method: str, *arguments: Any) -> Any:
        """As `call`, but the caller's copies of tensors are neither written back nor outdated."""
        with explaining_absence():
            return self._send(address, method, *arguments).result()

    def _send(self, address: str, method: str, *arguments: Any) -> Future[Any]:
        self._releases.on_tick()
        return self.crew.call(address, "apply", _invoke, method, *arguments)

    def release_later(self) -> Callable[[tuple[str, int | str]], None]:
        """A function for finalizers, which takes an address, and a run or a held tensor's key."""
        return self._releases.queue.append

    def ask(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """`function(worker, *arguments)` on every worker at once."""
        with self.changing():
            return self.crew.call_each(list(self.crew.members), "apply", function, *arguments)

    update = check = ask  # unlike a pipeline, a team has no replicas to keep alike

    @property
    def losses(self) -> int:
        return len(self.crew.lost)


@contextlib.contextmanager
def explaining_absence() -> Iterator[None]:
    try:
        yield
    except WorkerLostError as error:
        raise WorkerLostError(
            f"{error}, and its weights went with it; build and split the model again, and load "
            "your last checkpoint"
        ) from None
    except UnavailableError:
        raise UnavailableError(
            "this model's workers are closed, and its remote weights went with them; to keep "
            "using a model, call hetero.gather(model) instead of close()"
        ) from None


def _invoke(worker: SplitWorker, method: str, *arguments: Any) -> Any:
    return attrgetter(method)(worker)(*arguments)
