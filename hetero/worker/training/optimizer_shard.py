"""One process's part of an optimizer: a plain torch optimizer over the weights that it holds."""

import contextlib
import copy
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hetero import compat
from hetero.errors import HeteroError, ModuleError, WorkerLostError, summarize
from hetero.modules.sparse import coalesced
from hetero.storage.packing import pack
from hetero.worker.context import WorkerContext
from hetero.worker.state.weights import norm_of, numbers_in
from hetero.worker.training.row_updates import row_update_for
from hetero.worker.training.table_threads import RunJobs, one_by_one

ChangingRows = Callable[[Tensor, Tensor], contextlib.AbstractContextManager[None]]
"""Wraps each update of some rows of a table."""

_shards: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def is_shard(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is hetero's own, for hooks that watch the user's optimizers."""
    return optimizer in _shards


class Group(NamedTuple):
    settings: dict[str, Any]
    names: dict[int, str]  # of weights, by their number in the whole optimizer


class OptimizerShard:
    """Of the weights that `groups` name, it takes those among `parameters`."""

    def __init__(
        self,
        kind: type[torch.optim.Optimizer],
        options: Mapping[str, Any],
        groups: Sequence[Group],
        parameters: Mapping[str, Tensor],
        changing: ChangingRows = lambda table, rows: contextlib.nullcontext(),
    ) -> None:
        self._changing = changing
        self._parameters = parameters
        self._numbered: dict[int, Tensor] = {}
        self.optimizer: torch.optim.Optimizer = _made(
            kind, [self._take(group) for group in groups], options
        )
        _shards.add(self.optimizer)

    def follow(self, groups: Sequence[Group]) -> None:
        """Take on the settings that a scheduler has changed, and groups that were added."""
        for own, group in zip(self.optimizer.param_groups, groups, strict=False):
            own.update(group.settings)
        for group in groups[len(self.optimizer.param_groups) :]:
            self.optimizer.add_param_group(self._take(group))

    def step(self) -> list[dict[str, Any]]:
        """Gives each group's settings that the optimizer has changed, such as a count of steps."""
        groups = self.optimizer.param_groups
        if type(self.optimizer).__module__.startswith("torch.optim."):  # which change none
            self._step([group["params"] for group in groups])
            return []
        before = copy.deepcopy(list(map(settings_of, groups)))
        self._step([group["params"] for group in groups])
        return [
            {k: v for k, v in settings_of(now).items() if k not in old or not are_same(v, old[k])}
            for old, now in zip(before, groups, strict=True)
        ]

    def step_only(
        self, parameters: list[Tensor], settings: Mapping[str, Any], run_jobs: RunJobs = one_by_one
    ) -> None:
        """For a shard of one group, whose `settings` a schedule may have changed."""
        self.optimizer.param_groups[0].update(settings)
        self._step([parameters], run_jobs)

    def check(self) -> None:
        """Does nothing, but as a `ShardCall` it raises wherever a `step` would for lost state."""

    def zero_grad(self, set_to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none)

    def norms(self, order: float) -> list[float]:
        """The norm of each gradient."""
        filled = (
            grad
            for grad in self._gradients()
            if (compat.sparse_parts(grad)[1] if grad.is_sparse else grad).numel()
        )
        return numbers_in(norm_of(gradient, order) for gradient in filled)

    def scale(self, factor: float) -> None:
        for gradient in self._gradients():
            gradient.mul_(factor)

    def state(self) -> dict[Any, Any]:
        """By each weight's number, and by its own name what belongs to no weight."""
        state = self.optimizer.state
        own = {
            number: state[weight] for number, weight in self._numbered.items() if weight in state
        }
        return own | _of_no_weight(state)

    def load(self, state: Mapping[Any, Any]) -> None:
        whole = self.optimizer.state_dict()
        whole["state"] = {
            place: state[number] for place, number in enumerate(self._numbered) if number in state
        } | copy.deepcopy(_of_no_weight(state))
        self.optimizer.load_state_dict(whole)

    def _step(self, chosen: Sequence[list[Tensor]], run_jobs: RunJobs = one_by_one) -> None:
        """These weights of each group: tables by their rows, and the others as torch does."""
        groups = self.optimizer.param_groups
        every = [group["params"] for group in groups]
        try:
            for group, weights in zip(groups, chosen, strict=True):
                group["params"] = self._step_rows(group, weights, run_jobs)
            if any(group["params"] for group in groups):
                self.optimizer.step()
            for group in (group for group in groups if group.get("fused")):
                # Those kernels do not count their writes, by which changed tables are known.
                increment_version([weight for weight in group["params"] if weight.grad is not None])
        finally:
            for group, weights in zip(groups, every, strict=True):
                group["params"] = weights

    def _step_rows(
        self, group: dict[str, Any], weights: list[Tensor], run_jobs: RunJobs
    ) -> list[Tensor]:
        """Gives the weights that are left to torch."""
        kind, jobs, left = type(self.optimizer), [], []
        with contextlib.ExitStack() as changing:
            for weight in weights:
                update = row_update_for(kind, group, weight)
                if update is None or weight.grad is None:
                    left.append(weight)
                    continue
                gradient = coalesced(weight.grad)
                rows, values = gradient.indices()[0], gradient.values()
                state = {} if kind is torch.optim.SGD else self.optimizer.state[weight]
                changing.enter_context(self._changing(weight, rows))
                values = -values if group["maximize"] else values
                jobs.append(partial(update, group, state, weight.detach(), rows, values))
            run_jobs(jobs)
        return left

    def _take(self, group: Group) -> dict[str, Any]:
        own = {
            number: self._parameters[name]
            for number, name in group.names.items()
            if name in self._parameters
        }
        self._numbered |= own
        return {**group.settings, "params": list(own.values())}

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._numbered.values() if weight.grad is not None]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def are_same(one: Any, other: Any) -> bool:
    return pack(one, ()).data == pack(other, ()).data


def _of_no_weight(state: Mapping[Any, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if isinstance(key, str)}


def _made(kind: Any, groups: list[dict[str, Any]], options: Mapping[str, Any]) -> Any:
    """torch wraps `add_param_group` in a guard that imports its compiler: seconds, and 75 MB.

    A worker that only updates rows has no other use for that.
    """
    if not kind.__module__.startswith("torch.optim."):
        return kind(groups, **options)
    optimizer = kind.__new__(kind)
    optimizer.add_param_group = partial(inspect.unwrap(kind.add_param_group), optimizer)
    optimizer.__init__(groups, **options)
    del optimizer.add_param_group
    return optimizer


class ShardCall(NamedTuple):
    """A method of one `hetero.Optimizer`'s shard, with all that it takes to make that shard."""

    key: int
    kind: type[torch.optim.Optimizer]
    options: dict[str, Any]
    groups: list[Group]
    has_state: bool
    keys_in_use: list[int]
    method: Callable[[OptimizerShard], Any]
    needs_state: bool = False
    makes_state: bool = False


class OptimizerShards:
    """A worker's shard of each `hetero.Optimizer`, by key."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._shards: dict[int, OptimizerShard] = {}

    def perform(self, call: ShardCall) -> Any:
        self._context.choose_threads(is_inference=False)
        for key in self._shards.keys() - call.keys_in_use:
            del self._shards[key]
        address, shard = self._context.transport.address, self._shards.get(call.key)
        if shard is None and call.needs_state and call.has_state:
            raise WorkerLostError(
                f"worker '{address}' was replaced, and its part of the optimizer's state is lost; "
                "load the optimizer's last state_dict, or make a new optimizer"
            )
        try:
            if shard is None:
                parameters = self._context.weights.parameters()
                shard = OptimizerShard(call.kind, call.options, call.groups, parameters)
            if call.makes_state:
                self._shards[call.key] = shard
                self._context.optimizer_steps += 1
            shard.follow(call.groups)
            return call.method(shard)
        except HeteroError:
            raise
        except Exception as error:
            raise ModuleError(
                f"{call.kind.__name__} raised {summarize(error)} on worker '{address}'", "optimizer"
            ) from error
