"""What a worker reads from the autograd graph of one call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hetero import compat


class Graph:
    """All that gradients of `outputs` would pass through."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self._outputs = outputs
        self._edges: dict[Any, Any] = {}
        waiting: list[Any] = [output.grad_fn for output in outputs]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._edges:
                edges = self._edges[node] = node.next_functions
                waiting += [earlier for earlier, _ in edges]
        ends = (node for node, edges in self._edges.items() if not edges)
        self.leaves: list[Tensor] = [node.variable for node in ends if hasattr(node, "variable")]

    def has_custom_functions(self) -> bool:
        return any(issubclass(kind, BackwardCFunction) for kind in set(map(type, self._edges)))

    def sources(self, count: int) -> dict[int, list[int]]:
        """For each of the first `count` outputs, the places of those that it was computed from."""
        results = {
            place: output
            for place, output in enumerate(self._outputs[:count])
            if output.requires_grad
        }
        if len(results) < 2:
            return {}
        bits: dict[tuple[Any, int], int] = {
            (output.grad_fn, output.output_nr): 1 << place
            for place, output in results.items()
            if output.grad_fn is not None
        }
        oldest = min((compat.age_rank(node) for node, _ in bits), default=0)
        masks: dict[Any, int] = {None: 0}
        waiting: list[Any] = [output.grad_fn for output in results.values()]
        while waiting:
            node = waiting.pop()
            if node in masks:
                continue
            mask, unknown = 0, []
            for edge in self._edges[node] if compat.age_rank(node) >= oldest else ():
                if edge[0] in masks:
                    mask |= masks[edge[0]] | bits.get(edge, 0)
                else:
                    unknown.append(edge[0])
            if unknown:
                waiting += [node, *unknown]
            else:
                masks[node] = mask
        return {
            place: [other for other in results if masks[output.grad_fn] >> other & 1]
            for place, output in results.items()
        }


def derived_among(tensors: Sequence[Tensor]) -> dict[int, list[int]]:
    """As `Graph.sources`, with no walk of a graph that has but one result."""
    if sum(tensor.requires_grad for tensor in tensors) < 2:
        return {}
    return Graph(tensors).sources(len(tensors))
