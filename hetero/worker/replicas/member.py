"""One replica's side of what the replicas do together. `pipeline/state/replicas.py` leads it.

A call waits only briefly for a collective, and the caller then asks again. So a replica whose peer
hangs does not look hung itself, and can be told to give up.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from hetero.errors import ClusterError, summarize
from hetero.worker.replicas.gradient_sum import GradientSum
from hetero.worker.replicas.group import Group, Operation, Terms, Work
from hetero.worker.state.weights import Weights

_PATIENCE_SECONDS = 0.25
_MEETING_SECONDS = 0.005
_NAP_SECONDS = 1e-4, 1e-3  # the shortest and the longest between two looks at a collective


class Member:
    """An operation is `start`, `advance` until it gives True, and `adopt` once all members' do.

    A member that drops one half done leaves the group, since the others cannot know how far it got.
    """

    def __init__(
        self, weights: Weights, rank: int, host: str, device: torch.device, may_wait: bool
    ) -> None:
        """`may_wait` is False where all members share one thread."""
        self._weights = weights
        self._rank = rank
        self._host = host
        self._device = device
        self._patience = _PATIENCE_SECONDS * may_wait
        self._group: Group | None = None
        self._sum: GradientSum | None = None
        self._operation: Operation | None = None
        self._awaited: Work | None = None
        self._outcome: Callable[[], None] | None = None

    @property
    def has_group(self) -> bool:
        return self._group is not None

    def gpu(self) -> str | None:
        """What tells this worker's GPU from every other."""
        if self._device.type != "cuda":
            return None
        return str(torch.cuda.get_device_properties(self._device).uuid)

    def join(self, terms: Terms) -> None:
        self.leave()
        self._group = Group(self._rank, terms, self._host, self._device)

    def meet(self, known: Mapping[str, bytes]) -> tuple[bool, dict[str, bytes]]:
        assert self._group is not None
        with self._explaining_errors():
            is_formed, new = self._group.meet(known, _MEETING_SECONDS)
        if is_formed:
            self._sum = GradientSum(self._group, self._weights)
        return is_formed, new

    def leave(self) -> None:
        group, self._group, self._sum = self._group, None, None
        self._operation = self._awaited = self._outcome = None
        if group is not None:
            group.close()

    def drop_unfinished(self) -> None:
        if self._operation is not None or (self._sum is not None and self._sum.is_under_way):
            self.leave()

    def share_of(self, values: Tensor) -> Tensor:
        """This member's part of what all have alike."""
        if self._group is None:
            return values
        return values.tensor_split(self._group.size)[self._rank]

    def during_last_backward(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._sum is None else self._sum.during_last_backward()

    def start_sum(self) -> bool:
        """Of the gradients, some of which the last backward may have sent already."""
        if self._operation is not None:
            self.leave()
        if self._sum is None:
            raise ClusterError("one of them is in no group")
        self._operation = self._sum.finish()
        return self.advance()

    def start(self, operation: Callable[[Group], Operation]) -> bool:
        self.drop_unfinished()
        if self._sum is None or self._group is None:
            raise ClusterError("one of them is in no group")
        self._operation = operation(self._group)
        return self.advance()

    def advance(self) -> bool:
        assert self._operation is not None
        started = time.monotonic()
        while self._outcome is None:
            if self._awaited is not None:
                if not self._has_ended(self._awaited, started):
                    return False
                with self._explaining_errors():
                    self._awaited.wait()
            try:
                self._awaited = next(self._operation)
            except StopIteration as end:
                self._awaited, self._outcome = None, end.value
        return True

    def adopt(self) -> None:
        assert self._group is not None and self._outcome is not None
        outcome, self._outcome, self._operation = self._outcome, None, None
        self._group.settle()
        outcome()

    def _has_ended(self, work: Work, started: float) -> bool:
        """It looks, since a `wait` that times out ends NCCL's group."""
        shortest, longest = _NAP_SECONDS
        while not work.is_completed():
            waited = time.monotonic() - started
            time.sleep(min(shortest + waited / 20, longest))
            if waited >= self._patience:
                return False
        return True

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            raise ClusterError(f"the one at {self._host} got {summarize(error)}") from error
