"""The workers that hold a model's moved parts, and which calls outdate the caller's copies."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from hetero.worker.calls import Caller, Pending

P = ParamSpec("P")
Result = TypeVar("Result")


class PartWorkers:
    """As the process that runs the model's own `forward` sees them: the user's, or a worker."""

    keeps_results = True
    learns_to_send = False
    """A result that the caller or another worker needed last time comes back at once."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.epoch = 0  # changes after anything that may have changed a worker's tensors
        self.forwards = 0  # calls that kept a graph
        self.before_changes: list[Callable[[], None]] = []
        self._epochs = count(1)

    def note_change(self) -> None:
        self.epoch = next(self._epochs)

    def send(
        self,
        address: str,
        function: Callable[Concatenate[Any, P], Result],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Pending[Result]:
        """Start a function that may use or change a worker's tensors."""
        for prepare in self.before_changes:
            prepare()
        try:
            return self.caller.call(address, function, *args, **kwargs)
        finally:
            self.epoch = next(self._epochs)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Around the sending of whatever may use or change the workers' tensors."""
        for prepare in self.before_changes:
            prepare()
        try:
            with self.explaining_absence():
                yield
        finally:
            self.note_change()

    def explaining_absence(self) -> contextlib.AbstractContextManager[None]:
        """Around any call, for the case that its worker is lost or closed."""
        return contextlib.nullcontext()

    def make_room(self, address: str) -> None:
        """Before a worker computes."""

    def has_all_cores(self, address: str) -> bool:
        """Whether this worker shares its cores with others, which are all idle."""
        return False

    def before_write(self, address: str, name: str) -> None:
        """The caller is about to change the values of this weight."""

    def note_use(self, weights: Iterable[Tensor]) -> None:
        """A forward uses these weights."""

    def await_earlier_gradients(self, weights: Iterable[Tensor]) -> None:
        """A backward is about to add to their gradients."""
