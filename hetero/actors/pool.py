"""Copies of one object as Ray actors, each of which takes the next item whenever it is free.

It is Ray's `ActorPool`, but for what that lacks: it notices an actor that is lost or silent, gives
that one's item to another, and replaces it where there is room.
"""

import contextlib
import logging
import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import cloudpickle
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hetero.actors.cluster import Connection, handed_down
from hetero.actors.node_check import check_nodes
from hetero.actors.reservation import has_reserved
from hetero.errors import HeteroError, PlacementError, UnavailableError, WorkerLostError
from hetero.scheduler.plan import Node

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_START_SECONDS = 600.0
_LEAST_SILENCE_SECONDS = 20.0
_REPLACE_SECONDS = 3.0  # between two looks for room
_CLOSE_SECONDS = 10.0
_LOSSES_EACH = 3  # with no item finished in between


class PoolActor:
    """Its object has a method `close`, and tells how far it is by calling its `report`."""

    def __init__(self) -> None:
        self._report: Any = None
        sys.stdout = sys.stderr  # Ray copies both to the caller, whose stdout is for results

    def set_up(
        self, own: dict[str, str], workers: dict[str, str], paths: list[str], folder: str
    ) -> None:
        """`own` are this process's variables, and `workers` also those of workers it starts."""
        os.environ.update(own | workers)
        handed_down.update(workers)
        sys.path += [path for path in paths if path not in sys.path]
        if not ray.get_runtime_context().runtime_env.get("working_dir"):
            with contextlib.suppress(OSError):  # a path that needs it will not be found
                os.chdir(folder)

    def load(self, pickled: bytes) -> None:
        self._object = pickle.loads(pickled)
        self._object.report = partial(setattr, self, "_report")

    def call(self, method: str, *arguments: Any) -> Any:
        """Ray would wrap a raised error, so it is returned."""
        try:
            return getattr(self._object, method)(*arguments)
        except HeteroError as error:
            return error
        finally:
            self._report = None

    @ray.method(concurrency_group="poll")
    def poll(self) -> tuple[Any, bool]:
        return self._report, has_reserved.is_set()


@cache
def _actor_class() -> Any:
    options = {"num_cpus": 0, "concurrency_groups": {"poll": 1}, "enable_task_events": False}
    return ray.remote(**options)(PoolActor)


class _Step(NamedTuple):
    """What each actor does once, before it takes an item."""

    send: Callable[[Any], Any]
    on_result: Callable[[Any], None] = lambda _: None
    reserves: bool = False


@dataclass(eq=False)
class _Member:
    actor: Any
    node: Node
    steps: deque[_Step]
    call: Any = None  # under way, for its first step or else for its item
    item: Any = None
    poll: Any = None
    has_reserved: bool = False
    silent_at: float = field(default_factory=lambda: time.monotonic() + _START_SECONDS)

    @property
    def is_placing(self) -> bool:
        is_starting = self.call is not None and bool(self.steps) and self.steps[0].reserves
        return is_starting and not self.has_reserved


class Pool:
    """`find_room` gives a node for one more actor, or None. `variables` go to the actors alone."""

    def __init__(
        self,
        connection: Connection,
        nodes: Sequence[Node],
        find_room: Callable[[], Node | None],
        variables: Mapping[str, str],
        timeout: float,
    ) -> None:
        self._connection = connection
        self._nodes = nodes
        self._find_room = find_room
        self._variables = dict(variables)
        self._patience = max(timeout, _LEAST_SILENCE_SECONDS)
        self._members: list[_Member] = []
        self._steps: list[_Step] = []
        self._waiting: deque[Any] = deque()
        self._losses = 0
        self._last_loss, self._lost_at, self._next_look = "", 0.0, 0.0

    def open(self, runner: Any, most: int) -> None:
        pickled = ray.put(cloudpickle.dumps(runner))
        self._steps.append(_Step(lambda actor: actor.load.remote(pickled)))
        self._nodes = self._nodes[:most]
        self._add(self._nodes)

    def prepare(
        self, method: str, on_result: Callable[[Any], None], reserves: bool = False
    ) -> None:
        """Every actor calls this before its next item, and so does any that replaces one.

        It waits for all of them, unless the method `reserves` room in the cluster. Those on one
        node do that in turn, so that each plans with what the last has left, and finds its own GPU.
        """
        self._steps.append(step := _Step(lambda a: a.call.remote(method), on_result, reserves))
        for member in self._members:
            member.steps.append(step)
        while not reserves and any(member.steps for member in self._members):
            self._advance(method, lambda _: None)

    def map(
        self, method: str, items: Sequence[Any], on_report: Callable[[Any], None]
    ) -> Iterator[tuple[Any, Any]]:
        """Each item with its result, as they come. An item may be begun more than once."""
        self._waiting = deque(items)
        while self._waiting or any(member.item is not None for member in self._members):
            yield from self._advance(method, on_report)
            self._replace_lost()

    def close(self) -> None:
        """What a busy actor has reserved is freed once it is dead."""
        members, self._members = self._members, []
        idle = [member for member in members if member.call is None and not member.steps]
        try:
            if closing := [member.actor.call.remote("close") for member in idle]:
                ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        finally:
            for member in members:
                ray.kill(member.actor)

    def _add(self, nodes: Sequence[Node]) -> None:
        here = ray.get_runtime_context().get_node_id()
        check_nodes({node.id: node for node in nodes if node.id != here}.values(), lambda: None)
        for node in nodes:
            place = NodeAffinitySchedulingStrategy(node.id, soft=False)
            actor = _actor_class().options(scheduling_strategy=place).remote()
            steps = deque([_Step(partial(self._set_up, node)), *self._steps])
            self._members.append(_Member(actor, node, steps))

    def _set_up(self, node: Node, actor: Any) -> Any:
        """By a call, since Ray's head would keep a constructor's arguments, and these hold keys."""
        workers = self._connection.worker_environment()
        paths = self._connection.import_paths(node.id)
        return actor.set_up.remote(self._variables, workers, paths, os.getcwd())

    def _advance(self, method: str, on_report: Callable[[Any], None]) -> list[tuple[Any, Any]]:
        for member in self._members:
            self._send(member, method)
        if calls := [member.call for member in self._members if member.call is not None]:
            ray.wait(calls, timeout=_TICK_SECONDS)
        else:
            time.sleep(_TICK_SECONDS)
        sent = [ref for m in self._members for ref in (m.call, m.poll) if ref is not None]
        ready = set(ray.wait(sent, num_returns=len(sent), timeout=0)[0]) if sent else set()
        finished = []
        for member in list(self._members):
            try:
                self._listen(member, ready, on_report)
                finished += self._collect(member) if member.call in ready else []
            except RayTaskError:
                raise
            except RayError:
                self._lose(member, "its process or its node is gone")
            except (PlacementError, UnavailableError) as error:
                self._lose(member, str(error))
        return finished

    def _send(self, member: _Member, method: str) -> None:
        if member.call is None and member.steps:
            is_held_up = member.steps[0].reserves and any(
                other.is_placing and other.node.id == member.node.id for other in self._members
            )
            if not is_held_up:
                member.call = member.steps[0].send(member.actor)
        elif member.call is None and self._waiting:
            member.item = self._waiting.popleft()
            member.call = member.actor.call.remote(method, member.item)
        if member.poll is None:
            member.poll = member.actor.poll.remote()
            member.silent_at = max(member.silent_at, time.monotonic() + self._patience)

    def _listen(self, member: _Member, ready: set[Any], on_report: Callable[[Any], None]) -> None:
        if member.poll in ready:
            report, member.has_reserved = ray.get(member.poll)
            member.poll, member.silent_at = None, 0.0
            if report is not None:
                on_report(report)
        elif time.monotonic() > member.silent_at:
            raise UnavailableError(f"it gave no sign of life for {self._patience:g} s")

    def _collect(self, member: _Member) -> list[tuple[Any, Any]]:
        if isinstance(result := ray.get(member.call), HeteroError):
            raise result
        item, member.item, member.call = member.item, None, None
        if item is None:
            member.steps.popleft().on_result(result)
            return []
        member.poll, self._losses = None, 0  # what that poll says is out of date
        return [(item, result)]

    def _lose(self, member: _Member, cause: str) -> None:
        self._members.remove(member)
        ray.kill(member.actor)
        if member.item is not None:
            self._waiting.appendleft(member.item)
        self._last_loss = f"a pipeline on {member.node.host} was lost ({cause})"
        self._losses, self._lost_at = self._losses + 1, time.monotonic()
        self._next_look = self._lost_at + _REPLACE_SECONDS
        if self._losses >= _LOSSES_EACH * len(self._nodes):
            raise WorkerLostError(
                f"{self._last_loss}, as were {self._losses - 1} before it with nothing finished "
                "in between; see Ray's logs there, and run the same command to go on"
            )
        logger.warning("%s; its work goes to the others, or to a new one", self._last_loss)

    def _replace_lost(self) -> None:
        now = time.monotonic()
        if len(self._members) == len(self._nodes) or not self._waiting or now < self._next_look:
            return
        if any(member.steps and not member.has_reserved for member in self._members):
            return  # the room that seems free may be that one's
        self._next_look = now + _REPLACE_SECONDS
        if (node := self._find_room()) is not None:
            self._add([node])
        elif not self._members and now > self._lost_at + self._patience:
            raise WorkerLostError(
                f"{self._last_loss}, and the cluster has had no room for another for "
                f"{self._patience:g} s; add a node, and run the same command to go on"
            )
