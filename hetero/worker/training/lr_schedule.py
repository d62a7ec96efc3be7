"""An optimizer's settings at any step of its schedule, so that no checkpoint need hold them."""

from typing import Any

import torch

from hetero.errors import ModuleError, summarize
from hetero.spec import ModuleOptimizerSpec, ScheduleSpec


class Schedule:
    """It steps the scheduler on an optimizer of its own. Going back means starting again."""

    def __init__(self, optimizer: ModuleOptimizerSpec, spec: ScheduleSpec) -> None:
        self._optimizer_spec = optimizer
        self._spec = spec
        self._start()

    def settings_at(self, step: int) -> dict[str, Any]:
        """For the step that follows this many. A scheduler may change more than the rate."""
        warmup = self._spec.warmup_steps
        if self._scheduler is not None:
            self._advance_to(max(step - warmup, 0))
        settings = {k: v for k, v in self._optimizer.param_groups[0].items() if k != "params"}
        return (
            settings | {"lr": settings["lr"] * (step + 1) / warmup} if step < warmup else settings
        )

    def settings_at_peak(self) -> dict[str, Any]:
        """With the highest rate that the spec names."""
        settings = self.settings_at(self._spec.warmup_steps)
        highest = self._spec.args.get("max_lr", 0)
        rates = highest if isinstance(highest, list | tuple) else [highest]
        return settings | {"lr": max(settings["lr"], settings.get("initial_lr", 0), *rates)}

    def _start(self) -> None:
        kind, spec = getattr(torch.optim, self._optimizer_spec.type), self._spec
        self._optimizer = kind([torch.zeros(2, 2, requires_grad=True)], **self._optimizer_spec.args)
        self._scheduler: Any = None
        if spec.type is not None:
            scheduler_class = getattr(torch.optim.lr_scheduler, spec.type)
            self._scheduler = scheduler_class(self._optimizer, **spec.args)
        self._optimizer.step()  # with no gradient; or the scheduler would warn of the order
        self._steps = 0

    def _advance_to(self, steps: int) -> None:
        if steps < self._steps:
            self._start()
        try:
            while self._steps < steps:
                self._steps += 1
                self._scheduler.step()
        except Exception as error:
            self._start()
            raise ModuleError(
                f"{self._spec.type} raised {summarize(error)}; correct the schedule's args",
                "optimizer.schedule",
            ) from error
