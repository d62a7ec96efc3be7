"""How far one run has come at one stage: what has arrived, what is ready, and what is held."""

from dataclasses import dataclass, field

from hetero.actors.exchange import Message
from hetero.actors.schedule import Direction, next_direction
from hetero.actors.stage import Activations, Stage
from hetero.scheduler.plan import CALLER
from hetero.wire.messages import Backward, Forward, Ticket
from hetero.wire.values import Parcel


@dataclass(slots=True, eq=False)
class Progress:
    """A turn counts the micro-batches that come to this replica."""

    run: int
    stage: Stage
    turns: int
    forwards_done: int = 0
    backwards_done: int = 0
    values: dict[int, dict[int, Parcel]] = field(default_factory=dict)  # by turn and source
    gradients: dict[int, dict[int, Parcel]] = field(default_factory=dict)
    ready_forward: dict[int, Ticket] = field(default_factory=dict)
    ready_backward: dict[int, Backward] = field(default_factory=dict)
    held: dict[int, Activations] = field(default_factory=dict)
    for_caller: list[Message] = field(default_factory=list)

    @property
    def is_done(self) -> bool:
        return self.forwards_done == self.turns and not self.held

    def next_direction(self, most_held: int) -> Direction | None:
        return next_direction(
            self.forwards_done,
            self.backwards_done,
            self.ready_forward,
            self.ready_backward,
            most_held,
        )

    def take_values(self, turn: int, header: Forward, parcel: Parcel) -> bool:
        """True if that turn's forward now has all its inputs."""
        arrivals = self.values.setdefault(turn, {})
        arrivals[header.source] = parcel
        if len(arrivals) == len(self.stage.junction.incoming):
            self.ready_forward[turn] = header.ticket
        return turn in self.ready_forward

    def take_gradients(self, turn: int, header: Backward, parcel: Parcel | None) -> bool:
        """Likewise. `parcel` is None in place of the caller's, when the stage seeds itself."""
        arrivals = self.gradients.setdefault(turn, {})
        if parcel is not None:
            arrivals[header.source] = parcel
        activations = self.held[turn]
        seeds_itself = activations.ticket.seeds is not None and CALLER in activations.sent
        if len(arrivals) + seeds_itself == len(activations.sent):
            self.ready_backward[turn] = header
        return turn in self.ready_backward
