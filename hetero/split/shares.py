"""One process's share of an `Optimizer`: a plain optimizer over the weights that it holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hetero.actors.worker import Worker
from hetero.errors import HeteroError, ModuleError, WorkerLostError, summarize
from hetero.split.plain_optimizers import excuse


class Group(NamedTuple):
    settings: dict[str, Any]
    names: dict[int, str]  # of weights, by their number in the whole optimizer


class Recipe(NamedTuple):
    """All that a worker needs to make its share, or to bring it up to date."""

    key: int
    kind: type[torch.optim.Optimizer]
    options: dict[str, Any]
    groups: list[Group]
    has_state: bool
    keys_in_use: list[int]


class Share:
    def __init__(self, recipe: Recipe, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._numbered: dict[int, Tensor] = {}
        self.optimizer = recipe.kind([self._take(each) for each in recipe.groups], **recipe.options)
        excuse(self.optimizer)

    def follow(self, groups: list[Group]) -> None:
        """Take on the settings that a scheduler has changed, and groups that were added."""
        for own, group in zip(self.optimizer.param_groups, groups, strict=False):
            own.update(group.settings)
        for group in groups[len(self.optimizer.param_groups) :]:
            self.optimizer.add_param_group(self._take(group))

    def step(self) -> None:
        if self._numbered:
            self.optimizer.step()

    def zero_grad(self, set_to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none)

    def norms(self, order: float) -> list[float]:
        """The norm of each gradient."""
        norms = []
        for gradient in self._gradients():
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            if values.numel():
                wide = torch.promote_types(values.dtype, torch.float32)
                norms.append(torch.linalg.vector_norm(values, order, dtype=wide))
        return [norm.item() for norm in norms]

    def scale(self, factor: float) -> None:
        for gradient in self._gradients():
            gradient.mul_(factor)

    def state(self) -> dict[int, Any]:
        state = self.optimizer.state
        return {number: state[each] for number, each in self._numbered.items() if each in state}

    def load(self, state: Mapping[int, Any]) -> None:
        whole = self.optimizer.state_dict()
        whole["state"] = {
            place: state[number] for place, number in enumerate(self._numbered) if number in state
        }
        self.optimizer.load_state_dict(whole)

    def _take(self, group: Group) -> dict[str, Any]:
        own = {
            number: self._parameters[name]
            for number, name in group.names.items()
            if name in self._parameters
        }
        self._numbered |= own
        return {**group.settings, "params": list(own.values())}

    def _gradients(self) -> list[Tensor]:
        return [each.grad for each in self._numbered.values() if each.grad is not None]


_shares: dict[int, Share] = {}
"""In a worker's process: its share of each optimizer, by key."""


def perform(worker: Worker, recipe: Recipe, method: str, *arguments: Any) -> Any:
    """Runs on a worker: a method of its share."""
    for key in _shares.keys() - recipe.keys_in_use:
        del _shares[key]
    address = worker.exchange.address
    if method in ("step", "state"):
        check_has_state(worker, recipe)
    try:
        share = _shares.get(recipe.key) or Share(recipe, worker.weights.parameters())
        if method in ("step", "load"):
            _shares[recipe.key] = share
        share.follow(recipe.groups)
        return getattr(share, method)(*arguments)
    except HeteroError:
        raise
    except Exception as error:
        raise ModuleError(
            f"{recipe.kind.__name__} raised {summarize(error)} on worker '{address}'", "optimizer"
        ) from error


def check_has_state(worker: Worker, recipe: Recipe) -> None:
    if recipe.has_state and recipe.key not in _shares:
        raise WorkerLostError(
            f"worker '{worker.exchange.address}' was replaced, and its part of the optimizer's "
            "state is lost; load the optimizer's last state_dict, or make a new optimizer"
        )


def describe_parameters(worker: Worker) -> dict[str, tuple[torch.dtype, tuple[int, ...], bool]]:
    parameters: dict[str, nn.Parameter] = worker.weights.parameters()
    return {
        name: (each.dtype, tuple(each.shape), each.requires_grad)
        for name, each in parameters.items()
    }
