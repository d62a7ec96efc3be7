"""The graph that one forward leaves on its worker, and the backward through it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hetero import compat
from hetero.errors import ModuleError
from hetero.split.calling.arguments import Arguments
from hetero.split.calling.messages import Backward, Recorded
from hetero.split.sharing.changes import Snapshot, parts_of
from hetero.split.weights.hosted import FROM_CALLER
from hetero.worker.stages.graphs import Graph


class Activations:
    def __init__(
        self,
        arguments: Arguments,
        results: list[Tensor],
        overwritten: Mapping[int, Tensor],
        hookable: Any,
    ) -> None:
        """`hookable` is the call's arguments if its backward may run a hook, and else None."""
        self._inputs = inputs = arguments.leaves
        self._outputs = [*results, *overwritten.values()]
        self.has_graph = any(output.requires_grad for output in self._outputs)
        graph = Graph(self._outputs if self.has_graph else [])
        leaves = set(map(id, graph.leaves))
        unchanged = [pair for pair in enumerate(arguments.tensors) if pair[0] not in overwritten]
        self.recorded = Recorded(
            # The caller joins only these to its graph: the others' own graphs may be spent.
            [place for place, leaf in enumerate(inputs) if id(leaf) in leaves],
            [place for place, tensor in unchanged if compat.hooks_of(tensor)],
            [place for place, tensor in unchanged if tensor.retains_grad],
            [place for place, result in enumerate(results) if _gets_a_grad(result)],
            graph.sources(len(results)),
            hookable is not None or graph.has_custom_functions(),
        )
        # The gradient of an input that came by its handle stays here too.
        by_handle = (arguments.came_by_handle[place] for place in self.recorded.differentiable)
        self.sent_by_value = [place for place, is_kept in enumerate(by_handle) if not is_kept]
        self._objects = list(parts_of(hookable, (nn.Module, Tensor))) if hookable else []
        self._may_reach_other_calls = self._reaches_other_calls(graph)

    def backward(
        self, call: Backward, gradients: Sequence[Tensor | None], label: str
    ) -> list[Tensor | None]:
        """The gradients of the call's differentiable inputs."""
        pairs = [pair for pair in zip(self._outputs, gradients, strict=True) if pair[1] is not None]
        outputs, seeds = zip(*pairs, strict=True)
        if self._may_reach_other_calls and self._reaches_other_calls(Graph(outputs)):
            raise ModuleError(
                f"{label} keeps a tensor that needs a gradient in a buffer or a global variable, "
                "whose graph does not cross; detach it, or keep it in a plain attribute"
            )
        inputs = [self._inputs[place] for place in self.recorded.differentiable]
        if not (inputs or call.reaches_weights):
            return []
        arguments = Snapshot(self._objects)
        try:
            torch.set_anomaly_enabled(call.checks_nan)
            only = None if call.reaches_weights else inputs
            torch.autograd.backward(outputs, seeds, retain_graph=call.keeps_graph, inputs=only)
            found = [leaf.grad for leaf in inputs]
            count = sum(leaf.grad is not None for leaf in self._inputs)
        finally:
            torch.set_anomaly_enabled(False)
            for leaf in self._inputs:
                leaf.grad = None  # or the next backward of this graph would add to it
        if count > sum(gradient is not None for gradient in found):
            raise ModuleError(
                f"{label} uses an input outside its graph, as a reentrant checkpoint does with "
                "keywords; checkpoint with use_reentrant=False"
            )
        if arguments.changes():
            raise ModuleError(
                f"{label} changed an argument during backward, which does not reach the caller; "
                "let its hook write to an attribute of the module instead"
            )
        return found

    def gradients_of_results(self) -> list[Tensor | None]:
        return [self._outputs[place].grad for place in self.recorded.results_with_grad]

    def _reaches_other_calls(self, graph: Graph) -> bool:
        own = set(map(id, self._inputs))
        return any(FROM_CALLER in vars(leaf) and id(leaf) not in own for leaf in graph.leaves)


def _gets_a_grad(result: Tensor) -> bool:
    return result.retains_grad or (result.requires_grad and result.is_leaf)
