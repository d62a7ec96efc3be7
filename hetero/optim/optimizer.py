"""`Optimizer`: one torch optimizer over weights in this process and on workers."""

import inspect
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from hetero.errors import InputError, SpecError, summarize
from hetero.modules.training.optimizers import check_takes_shards
from hetero.pipeline.pipeline import Pipeline
from hetero.pipeline.training.custom_loop import CustomLoop
from hetero.scheduler.shards import whole_name
from hetero.spec import ModuleSpec, source_of
from hetero.split.weights.empty_tensors import no_data
from hetero.split.weights.plain_optimizers import excuse
from hetero.split.weights.remote_tensors import RemoteTensor
from hetero.split.workers.driver import SplitWorkers
from hetero.worker.training.optimizer_shard import (
    Group,
    OptimizerShard,
    ShardCall,
    are_same,
    settings_of,
)

Result = TypeVar("Result")

_keys = itertools.count()
_in_use: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()


Site = SplitWorkers | CustomLoop
"""The workers of one split model, or of one pipeline."""


class _PipelineWeight(nn.Parameter):
    """Holds the place of a pipeline's weight in `param_groups`."""

    pipeline: Pipeline
    module: ModuleSpec
    weight_name: str

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        """None would make a gradient scaler skip this weight without a word."""
        raise SpecError(
            f"the gradient of '{self.weight_name}' is in a pipeline's worker; use "
            "pipeline.gradients(), or optimizer.clip_grad_norm_()"
        )


class _LocalState(defaultdict[Any, Any]):
    was_cleared = False

    def clear(self) -> None:
        super().clear()
        self.was_cleared = True


class Optimizer(torch.optim.Optimizer):
    """Steps each weight where it lives, with a `kind` of torch optimizer and its `options`.

    `param_groups` and `state_dict()` are laid out as those of that optimizer over the unsplit
    model, so schedulers work and checkpoints are interchangeable. `state` has the local part only.

    Args:
        model: a module, which may be or hold a `Pipeline`; or parameters, or groups of them.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[Any],
        kind: type[torch.optim.Optimizer],
        **options: Any,
    ) -> None:
        self._kind = kind
        self._options = options
        self._key = next(_keys)
        self._with_state: set[Site | None] = set()
        self._losses_checked: dict[Site, int] = {}
        self._added: list[list[Tensor]] = []  # of each group, as it was added
        self._local_parameters: dict[str, Tensor] = {}
        self._names: dict[Site | None, list[dict[int, str]]] = {None: []}
        defaults = _defaults_of(kind, options)
        parameters = list(_parameters_of(model) if isinstance(model, nn.Module) else model)
        if not parameters:
            raise SpecError("the optimizer was given no parameters; pass a model that has some")
        super().__init__(parameters, defaults)
        _in_use[self._key] = self
        excuse(self)
        self._local = OptimizerShard(kind, options, self._groups(None), self._local_parameters)
        self._show_local_state()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group["params"], nn.Module):
            param_group = {**param_group, "params": list(_parameters_of(param_group["params"]))}
        first = len(_members(self.param_groups))
        super().add_param_group(param_group)
        _check_no_tie_is_cut(_members(self.param_groups))
        self._added.append(list(self.param_groups[-1]["params"]))
        for names in self._names.values():
            names.append({})
        for number, parameter in enumerate(self.param_groups[-1]["params"], first):
            site, name = _whereabouts(parameter) or (None, str(number))
            self._names.setdefault(site, [{} for _ in self.param_groups])[-1][number] = name
            if site is None:
                self._local_parameters[name] = parameter
            elif isinstance(parameter, _PipelineWeight):
                check_takes_shards(parameter.module, self._kind, self.param_groups[-1])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._follow_edits()
        self._check_nothing_is_lost()
        changes = self._update(OptimizerShard.step, needs_state=True, makes_state=True)
        self._with_state.update(self._names)
        for number, group in enumerate(self.param_groups):
            group.update(self._agreed(share[number] for share in changes if share))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_grad = partial(OptimizerShard.zero_grad, set_to_none=set_to_none)
        for site in self._sites():
            if isinstance(site, CustomLoop):
                site.zero_grad()  # which also lets it go on after the loss of a worker
            else:
                site.update(self._call(site, zero_grad))
        self._locally(zero_grad)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_` over all the weights, with no gradient moved."""
        order = float(norm_type)
        for site in self._sites():
            if isinstance(site, CustomLoop):
                site.update(None)  # adds up the replicas' gradients
        shares = self._ask(partial(OptimizerShard.norms, order=order))
        norms = [norm for share in shares for norm in share]
        total = torch.linalg.vector_norm(torch.tensor(norms or [0.0], dtype=torch.float64), order)
        factor = max_norm / (total.item() + 1e-6)
        if not factor >= 1:
            self._update(partial(OptimizerShard.scale, factor=factor))
        return total.to(torch.get_default_dtype())

    def state_dict(self) -> dict[str, Any]:
        self._follow_edits()
        shares = self._ask(OptimizerShard.state, needs_state=True)
        state = {key: value for share in shares for key, value in share.items() if type(key) is int}
        common = self._agreed(
            {k: v for k, v in share.items() if type(k) is str} for share in shares
        )
        parameters = _members(self.param_groups)
        local = self.state
        self.state = {parameters[number]: state[number] for number in sorted(state)} | common  # type: ignore[assignment]
        try:
            return super().state_dict()
        finally:
            self.state = local

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = _fitting_state(state_dict, self.param_groups)
        common = {key: value for key, value in state_dict["state"].items() if type(key) is str}
        super().load_state_dict({**state_dict, "state": {}})
        self._load_state(state, common)

    def _load_state(self, state: dict[int, Any], common: dict[str, Any]) -> None:
        for site in self._sites():
            numbers = {number for names in self._names[site] for number in names}
            own = {
                number: entries for number, entries in state.items() if number in numbers
            } | common
            site.update(self._call(site, partial(OptimizerShard.load, state=own), makes_state=True))
        self._locally(partial(OptimizerShard.load, state=state | common))
        self._show_local_state()
        self._with_state.update(self._names)

    def _show_local_state(self) -> None:
        self._shown = _LocalState(dict, self._local.optimizer.state)
        self.state = self._local.optimizer.state = self._shown

    def _follow_edits(self) -> None:
        """Of `param_groups` and `state`, which the processes' own optimizers do not share."""
        now = [list(map(id, group["params"])) for group in self.param_groups]
        if now != [list(map(id, members)) for members in self._added]:
            raise SpecError(
                "the weights in a hetero.Optimizer's param_groups were changed; add weights with "
                "add_param_group, and stop training one with requires_grad_(False)"
            )
        if self.state is not self._shown or self._shown.was_cleared:
            if self.state:
                raise SpecError("a hetero.Optimizer's state was replaced; use load_state_dict")
            self._load_state({}, {})

    def __getstate__(self) -> Any:
        raise SpecError("a hetero.Optimizer cannot be copied or pickled; use its state_dict()")

    def _check_nothing_is_lost(self) -> None:
        """Before any worker steps, since a step that one has taken cannot be taken back."""
        for site in self._sites():
            if (losses := site.losses) != self._losses_checked.get(site, 0):
                site.check(self._call(site, OptimizerShard.check, needs_state=True))
                self._losses_checked[site] = losses

    def _agreed(self, shares: Iterable[dict[str, Any]]) -> dict[str, Any]:
        """What the processes' optimizers keep for all of their weights together."""
        agreed: dict[str, Any] = {}
        for key, value in itertools.chain.from_iterable(share.items() for share in shares):
            if not are_same(agreed.setdefault(key, value), value):
                raise SpecError(
                    f"{self._kind.__name__} computes its '{key}' from all weights together, but "
                    "these lie in several processes, so its steps are wrong; use an optimizer that "
                    "updates each weight by itself, such as AdamW"
                )
        return agreed

    def _sites(self) -> list[Site]:
        return [site for site in self._names if site is not None]

    def _groups(self, site: Site | None) -> list[Group]:
        return [
            Group(settings_of(group), names)
            for group, names in zip(self.param_groups, self._names[site], strict=True)
        ]

    def _call(
        self, site: Site, method: Callable[[OptimizerShard], Any], **state: bool
    ) -> ShardCall:
        groups, has_state = self._groups(site), site in self._with_state
        return ShardCall(
            self._key, self._kind, self._options, groups, has_state, list(_in_use), method, **state
        )

    def _ask(self, method: Callable[[OptimizerShard], Result], **state: bool) -> list[Result]:
        remote = [site.ask(self._call(site, method, **state)) for site in self._sites()]
        return [*itertools.chain(*remote), self._locally(method)]

    def _update(self, method: Callable[[OptimizerShard], Result], **state: bool) -> list[Result]:
        """Workers first: if one is lost, the local weights are left as they were."""
        remote = [site.update(self._call(site, method, **state)) for site in self._sites()]
        return [*itertools.chain(*remote), self._locally(method)]

    def _locally(self, method: Callable[[OptimizerShard], Result]) -> Result:
        self._local.follow(self._groups(None))
        with torch.no_grad():
            return method(self._local)


def _defaults_of(kind: Any, options: dict[str, Any]) -> dict[str, Any]:
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise SpecError(f"{kind!r:.60} is not an optimizer class; pass one such as torch.optim.SGD")
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise SpecError(
            f"{kind.__name__} needs a closure and all the weights in one place; use an optimizer "
            "that updates each weight by itself, such as AdamW"
        )
    try:
        return kind([nn.Parameter(torch.zeros(1, 1))], **options).defaults
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpecError(f"{kind.__name__} rejects these options ({summarize(error)})") from error


def _members(groups: list[dict[str, Any]]) -> list[Any]:
    return [weight for group in groups for weight in group["params"]]


def _fitting_state(saved: dict[str, Any], groups: list[dict[str, Any]]) -> dict[int, Any]:
    """The saved state by the number of its weight, if it belongs to weights like these."""
    fix = "load the state that was saved for this model"
    saved_sizes, sizes = (
        [len(g["params"]) for g in side] for side in (saved["param_groups"], groups)
    )
    if saved_sizes != sizes:
        raise InputError(
            f"the optimizer's state dict has groups of {saved_sizes} weights, but this one has "
            f"{sizes}; {fix}"
        )
    keys, weights = _members(saved["param_groups"]), _members(groups)
    state = {
        number: saved["state"][key] for number, key in enumerate(keys) if key in saved["state"]
    }
    for number, entries in state.items():
        shape = weights[number].shape
        for entry, value in entries.items():
            if not (isinstance(value, Tensor) and value.dim() == len(shape)):
                continue
            # Factored state, such as Adafactor's, has a size of 1 in some dimensions.
            if any(size not in (1, own) for size, own in zip(value.shape, shape, strict=True)):
                raise InputError(
                    f"the saved '{entry}' of weight {number} has shape {list(value.shape)}, "
                    f"but that weight has {list(shape)}; {fix}"
                )
    return state


def _parameters_of(model: nn.Module) -> Iterator[Tensor]:
    """`model.parameters()`, with the weights of each pipeline in its place."""
    seen = set()
    for module in model.modules():
        if isinstance(module, Pipeline):
            yield from _weights_of(module)
        for parameter in module.parameters(recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield parameter


def _weights_of(pipeline: Pipeline) -> Iterator[Tensor]:
    pipeline.custom_loop.has_optimizer = True
    described = pipeline.custom_loop.trainable_weights()
    order = {module.name: number for number, module in enumerate(pipeline.spec.modules)}
    for name in sorted(described, key=lambda name: order[whole_name(source_of(name))]):
        weight = _PipelineWeight(no_data(*described[name], torch.device("cpu")))
        weight.pipeline, weight.weight_name = pipeline, name
        weight.module = pipeline.spec.modules[order[whole_name(source_of(name))]]
        yield weight


def _whereabouts(parameter: Tensor) -> tuple[Site, str] | None:
    if isinstance(parameter, RemoteTensor):
        return cast(SplitWorkers, parameter.location.weights.workers), parameter.location.name
    if isinstance(parameter, _PipelineWeight):
        return parameter.pipeline.custom_loop, parameter.weight_name
    return None


def _check_no_tie_is_cut(parameters: list[Tensor]) -> None:
    """`remote` sees one module alone, so only here can it be told that its weight was tied."""
    holders = {id(weight) for weight in parameters}
    for parameter in parameters:
        if isinstance(parameter, RemoteTensor) and parameter.location.original is not None:
            original = parameter.location.original()
            if original is not None and id(original) in holders:
                raise SpecError(
                    f"hetero.remote copied the weight '{parameter.location.name}', which "
                    "another part of the model also uses, so the two would drift apart; use "
                    "hetero.distribute on the whole model"
                )
            holders.add(id(original))
