"""Forwards that wait for their tokens, and the steps that make those for all of them at once."""

import time
from collections.abc import Generator
from dataclasses import dataclass

from hetero.modules.hf.continuous import Engine, Generation
from hetero.transport.messages import RunMeta
from hetero.transport.values import FlatValue
from hetero.worker.stages.progress import Progress
from hetero.worker.stages.stage import Activations

Results = tuple[dict[int, FlatValue], Activations | None]


@dataclass(eq=False)
class SuspendedForward:
    progress: Progress
    number: int
    meta: RunMeta
    work: Generator[Generation, None, Results]
    generation: Generation | None = None
    seconds: float = 0.0  # its own, and its share of each step

    def go_on(self) -> Results | None:
        """None if it now waits for a generation."""
        try:
            self.generation = next(self.work)
        except StopIteration as end:
            return end.value
        return None


class Generating:
    def __init__(self) -> None:
        self._waiting: dict[Generation, SuspendedForward] = {}
        self._ready: list[SuspendedForward] = []
        self.is_stepping = False

    def __bool__(self) -> bool:
        return bool(self._waiting or self._ready)

    def add(self, forward: SuspendedForward) -> None:
        assert forward.generation is not None
        self._waiting[forward.generation] = forward

    def take_ready(self) -> SuspendedForward | None:
        return self._ready.pop(0) if self._ready else None

    def oldest(self) -> SuspendedForward | None:
        return next(iter(self._waiting.values()), None)

    def cancel(self, run: int) -> None:
        self._ready = [forward for forward in self._ready if forward.meta.run != run]
        for generation, forward in list(self._waiting.items()):
            if forward.meta.run == run:
                generation.engine.remove(generation)
                del self._waiting[generation]

    def step(self) -> None:
        """One for each model that generates."""
        self.is_stepping = True
        try:
            for engine in dict.fromkeys(generation.engine for generation in self._waiting):
                self._step(engine)
        finally:
            self.is_stepping = False

    def _step(self, engine: Engine) -> None:
        started = time.perf_counter()
        generations = engine.step()
        share = (time.perf_counter() - started) / len(generations)
        for generation in generations:
            self._waiting[generation].seconds += share
            if generation.has_ended:
                self._ready.append(self._waiting.pop(generation))
            else:
                generation.report()
