"""Keeps the replicas of a worker identical."""

from collections.abc import Mapping
from functools import reduce
from itertools import compress
from typing import Any

import torch

from hetero.runtime.driver import Driver
from hetero.worker.state.module_state import ModuleState
from hetero.worker.state.weights import Weights
from hetero.worker.state.written_weights import WrittenWeights


class Replicas:
    """For the holder of a turn. Each list has, for each such worker, its replicas' addresses."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        groups = driver.replicas
        firsts = [group[0] for group in groups]
        counts = driver.call_each(firsts, Weights.count)
        self.trainable = list(compress(groups, [count[0] for count in counts]))
        self.buffered = list(compress(groups, [count[1] for count in counts]))
        self.with_own_code = list(compress(groups, driver.call_each(firsts, ModuleState.exists)))
        copied = [group for group in groups if len(group) > 1]
        exposed = driver.call_each([group[0] for group in copied], WrittenWeights.exist)
        self._exposed = list(compress(copied, exposed))

    @property
    def share_anything(self) -> bool:
        return any(len(group) > 1 for group in (*self.buffered, *self.with_own_code))

    def sum_gradients(self) -> None:
        """Give every replica of a worker the sum of their gradients, added in replica order."""
        for group in self.trainable:
            if len(group) > 1:
                self._driver.call_each(group, Weights.set_gradients, self.gradients_of(group))

    def gradients_of(self, group: list[str]) -> dict[str, torch.Tensor | None]:
        return reduce(_add_gradients, self._driver.call_each(group, Weights.gradients))

    def share_buffers(self) -> None:
        """Replicas take the first one's, as in DistributedDataParallel, and its attributes too."""
        driver = self._driver
        for first, *others in self.buffered:
            if others:
                buffers = driver.call(first, Weights.buffers).wait()
                driver.call_each(others, Weights.set_buffers, buffers)
        for first, *others in self.with_own_code:
            if others and (state := driver.call(first, ModuleState.whole).wait()):
                driver.call_each(others, ModuleState.load, state)

    def share_written_weights(self) -> None:
        """Before an update. A training forward that writes to a weight runs on the first alone."""
        driver = self._driver
        for (first, *others), names in self._differing():
            values = driver.call(first, WrittenWeights.read, names).wait()
            driver.call_each(others, WrittenWeights.write, values)

    def _differing(self) -> list[tuple[list[str], list[str]]]:
        found = []
        for group in self._exposed:
            first, *others = self._driver.call_each(group, WrittenWeights.checksums)
            if names := [name for name in first if any(e[name] != first[name] for e in others)]:
                found.append((group, names))
        return found


def _add_gradients(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    present = {name: [g for g in (first[name], second[name]) if g is not None] for name in first}
    return {name: reduce(torch.add, terms) if terms else None for name, terms in present.items()}
