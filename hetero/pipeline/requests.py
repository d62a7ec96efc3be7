"""Checks what a caller asks of a pipeline, and turns it into a run or a batch."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import adapt
from hetero.data import conform_inputs
from hetero.errors import InputError, SpecError, did_you_mean
from hetero.modules.hf.chat import DATE
from hetero.runtime.runs import Deadline, GradientRun
from hetero.scheduler.plan import CALLER, Plan
from hetero.spec import PipelineSpec
from hetero.transport.messages import RunMeta
from hetero.worker.stages.wiring import StageWiring, wire

_CPU = torch.device("cpu")


class Requests:
    def __init__(self, spec: PipelineSpec, plan: Plan) -> None:
        self.spec = spec
        self._outputs = tuple(spec.outputs)

        @lru_cache(maxsize=64)
        def caller(wanted: tuple[str, ...]) -> StageWiring:
            return wire(spec, plan, wanted)[CALLER]

        self.caller = caller
        self._needed = lru_cache(maxsize=64)(spec.needed)

    def name(self, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """Positional inputs go by the spec's order."""
        if not positional:
            return named
        names = list(self.spec.inputs)
        if len(positional) > len(names) or named.keys() & set(names[: len(positional)]):
            raise InputError(f"pipeline '{self.spec.name}' takes each of {names} once")
        return dict(zip(names, positional, strict=False)) | named

    def wanted(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        if not outputs or outputs is self._outputs:
            return self._outputs
        for name in outputs:
            self._check_among(name, self._outputs, "an output", "outputs")
        return tuple(dict.fromkeys(outputs))

    def inputs_for(self, wanted: tuple[str, ...], inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs that these results need, in their declared types and on the CPU."""
        values = conform_inputs(self.spec, inputs, self._needed(wanted))
        for name, value in values.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                values[name] = adapt(value, _CPU)
        return values

    def differentiation(
        self, inputs: Mapping[str, Any], of: str, wrt: Sequence[str], deadline: Deadline
    ) -> GradientRun:
        self._check_among(of, self._outputs, "an output", "gradients.of")
        values = _detached(self.inputs_for(self._outputs, inputs))
        for name in wrt:
            self._check_among(name, list(self.spec.inputs), "an input", "gradients.wrt")
            value = values.get(name)
            if self.spec.inputs[name].ragged:
                raise InputError(
                    f"input '{name}' is ragged; take its gradient with backward() in Python",
                    field="gradients.wrt",
                )
            if isinstance(value, Tensor) and value.is_floating_point():
                value.requires_grad_()
            elif value is not None:
                raise InputError(
                    f"input '{name}' is {self.spec.inputs[name].dtype}, and only floating "
                    "inputs have a gradient",
                    field="gradients.wrt",
                )
        meta = RunMeta(-1, self._outputs, differentiable=True, seeds={of: 1.0})
        run = GradientRun(self.caller(self._outputs), deadline, meta, values)
        run.is_retried, run.wrt = True, wrt
        return run

    def training_batch(self, inputs: Mapping[str, Any], micro_batches: int) -> dict[str, Any]:
        for field in ("loss", "optimizer"):
            if not getattr(self.spec, field):
                raise SpecError(
                    f"pipeline '{self.spec.name}' cannot train without `{field}` in its spec",
                    field,
                )
        if type(micro_batches) is not int or micro_batches < 1:
            raise InputError(
                f"micro_batches must be a whole number from 1 up, not {micro_batches!r}",
                field="micro_batches",
            )
        return _detached(self.inputs_for(tuple(self.spec.loss), inputs))

    def dated(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A chat template may write today's date, and a step may be replayed on another day."""
        chats = [module for module in self.spec.modules if module.type == "hf.Chat"]
        today, dated = {DATE: date.today().isoformat()}, dict(batch)
        for name in batch.keys() & {name for chat in chats for name in chat.references}:
            dated[name] = [[first | today, *rest] for first, *rest in batch[name]]
        return dated

    def _check_among(self, name: str, names: Sequence[str], kind: str, field: str) -> None:
        if name not in names:
            hint = did_you_mean(name, names) or f"; it has {', '.join(names)}"
            raise InputError(f"'{name}' is not {kind} of pipeline '{self.spec.name}'{hint}", field)


def _detached(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, value in values.items()
    }
