"""How far one run has come at one stage: what has arrived, what is ready, and what is held."""

from dataclasses import dataclass, field

from hetero.scheduler.plan import CALLER
from hetero.transport.messages import Backward, Forward, RunMeta
from hetero.transport.transport import Message
from hetero.transport.values import FlatValue
from hetero.worker.stages.stage import Activations, Stage
from hetero.worker.tasks.schedule import Direction, next_direction


@dataclass(slots=True, eq=False)
class Progress:
    """Micro-batches go by their `number` among those that come to this replica."""

    run: int
    stage: Stage
    count: int
    forwards_begun: int = 0
    forwards_done: int = 0
    backwards_begun: int = 0
    values: dict[int, dict[int, FlatValue]] = field(default_factory=dict)  # by number and source
    gradients: dict[int, dict[int, FlatValue]] = field(default_factory=dict)
    ready_forward: dict[int, RunMeta] = field(default_factory=dict)
    ready_backward: dict[int, Backward] = field(default_factory=dict)
    held: dict[int, Activations] = field(default_factory=dict)
    for_caller: list[Message] = field(default_factory=list)

    @property
    def is_done(self) -> bool:
        return self.forwards_done == self.count and not self.held

    def next_direction(self, most_held: int) -> Direction | None:
        return next_direction(
            self.forwards_begun,
            self.backwards_begun,
            self.ready_forward,
            self.ready_backward,
            most_held,
        )

    def take_values(self, number: int, header: Forward, payload: FlatValue) -> bool:
        """True if that one's forward now has all its inputs."""
        arrivals = self.values.setdefault(number, {})
        arrivals[header.source] = payload
        if len(arrivals) == len(self.stage.wiring.incoming):
            self.ready_forward[number] = header.meta
        return number in self.ready_forward

    def take_gradients(self, number: int, header: Backward, payload: FlatValue | None) -> bool:
        """Likewise. `payload` is None in place of the caller's, when the stage seeds itself."""
        arrivals = self.gradients.setdefault(number, {})
        if payload is not None:
            arrivals[header.source] = payload
        activations = self.held[number]
        seeds_itself = activations.meta.seeds is not None and CALLER in activations.sent
        if len(arrivals) + seeds_itself == len(activations.sent):
            self.ready_backward[number] = header
        return number in self.ready_backward
