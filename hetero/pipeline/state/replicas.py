"""Keeps the replicas of a worker identical."""

from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import chain, compress
from typing import Any

import torch

from hetero.runtime.driver import Driver
from hetero.worker.state.module_state import ModuleState
from hetero.worker.state.weights import Weights
from hetero.worker.state.written_weights import WrittenWeights


class Addresses:
    """Of some workers' replicas."""

    def __init__(self, groups: Iterable[list[str]]) -> None:
        self.groups = list(groups)  # one for each worker
        self.all = list(chain(*self.groups))
        self.firsts = [group[0] for group in self.groups]
        self.replicated = [group for group in self.groups if len(group) > 1]


class Replicas:
    """Call its methods within `Supervisor.exclusively`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        groups, firsts = driver.replicas, driver.first_replicas
        counts = driver.call_each(firsts, Weights.count)
        self.trainable = Addresses(compress(groups, [parameters for parameters, _ in counts]))
        self.buffered = Addresses(compress(groups, [buffers for _, buffers in counts]))
        self.stateful = Addresses(compress(groups, map(any, counts)))
        self.with_own_code = Addresses(
            compress(groups, driver.call_each(firsts, ModuleState.exists))
        )
        self._writable = Addresses(compress(groups, driver.call_each(firsts, WrittenWeights.exist)))

    def sum_gradients(self) -> None:
        """Give every replica of a worker the sum of their gradients, added in replica order."""
        for group in self.trainable.replicated:
            self._driver.call_each(group, Weights.set_gradients, self.gradients_of(group))

    def gradients_of(self, group: list[str]) -> dict[str, torch.Tensor | None]:
        return reduce(_add_gradients, self._driver.call_each(group, Weights.gradients))

    def share_buffers(self) -> None:
        """Replicas take the first one's, as in DistributedDataParallel, and its attributes too."""
        driver = self._driver
        for first, *others in self.buffered.replicated:
            buffers = driver.call(first, Weights.buffers).wait()
            driver.call_each(others, Weights.set_buffers, buffers)
        for first, *others in self.with_own_code.replicated:
            if state := driver.call(first, ModuleState.whole).wait():
                driver.call_each(others, ModuleState.load, state)

    def share_written_weights(self) -> None:
        """Before an update. A training forward that writes to a weight runs on the first alone."""
        driver = self._driver
        for group in self._writable.replicated:
            first, *others = driver.call_each(group, WrittenWeights.checksums)
            if names := [name for name in first if any(o[name] != first[name] for o in others)]:
                values = driver.call(group[0], WrittenWeights.read, names).wait()
                driver.call_each(group[1:], WrittenWeights.write, values)


def _add_gradients(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    present = {name: [g for g in (first[name], second[name]) if g is not None] for name in first}
    return {name: reduce(torch.add, terms) if terms else None for name, terms in present.items()}
