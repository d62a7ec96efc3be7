"""One call's node in the caller's autograd graph."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import adapt
from hetero.runtime.autograd import attach
from hetero.split.calling.limits import SoleUse
from hetero.split.calling.messages import Recorded
from hetero.split.sharing.inventory import Callee
from hetero.split.weights.remote_weights import RemoteWeights

SendBackward = Callable[["Tape", Sequence[Tensor | None], bool, bool], tuple[list[Any], list[Any]]]


class Tape:
    """The caller's claim on one call's activations. When the last output dies, so do they."""

    def __init__(
        self, call_id: int, callee: Callee, weights: RemoteWeights, backward: SendBackward
    ) -> None:
        self.call_id = call_id
        self.callee = callee
        self.input_devices: list[torch.device] = []
        self.runs_user_code = False
        self._backward = backward
        self._watched: list[weakref.ref[Tensor]] = []
        self._sole_uses: dict[int, SoleUse] = {}  # by the input's place among the gradients
        release = weights.workers.caller.release_later
        self._release = weakref.finalize(self, release, call_id, weights.address)

    def join(self, recorded: Recorded, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """The outputs as part of this process's graph."""
        if not any(output.requires_grad for output in outputs):
            self._release.detach()
            return outputs
        reached = [inputs[place] for place in recorded.differentiable]
        self.input_devices = [tensor.device for tensor in reached]
        self.runs_user_code = recorded.runs_user_code
        for place in recorded.hooked:
            use = SoleUse(inputs[place], self.callee.label)
            weakref.finalize(self, use.handle.remove)
            if place in recorded.differentiable:
                self._sole_uses[recorded.differentiable.index(place)] = use
        return attach(reached, outputs, self)

    def watch(self, results: list[Tensor]) -> None:
        """These are leaves or retain their gradients, so a backward sets their `.grad`."""
        self._watched = [weakref.ref(result) for result in results]

    def __call__(
        self, gradients: Sequence[Tensor | None], reaches_weights: bool, keeps_graph: bool
    ) -> list[Tensor | None]:
        if all(gradient is None for gradient in gradients):
            return [None] * len(self.input_devices)
        # The worker takes one backward at a time, so it alone can tell which of two came too late.
        of_inputs, of_results = self._backward(self, gradients, reaches_weights, keeps_graph)
        if not keeps_graph:
            self._release.detach()
        for watched, gradient in zip(self._watched, of_results, strict=True):
            if (result := watched()) is not None and gradient is not None:
                result.grad = adapt(gradient, result.device, result.dtype)
        for place, use in self._sole_uses.items():
            use.gradient = None if of_inputs[place] is None else of_inputs[place].clone()
        return of_inputs
