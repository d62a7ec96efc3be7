"""The optimizers that a spec gives one worker's weights: their steps, schedule and state."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hetero.spec import ModuleOptimizerSpec, ScheduleSpec
from hetero.storage.optimizer_state import flatten, parameter_of, unflatten
from hetero.storage.row_changes import Block
from hetero.storage.state_dicts import ChunkedStateDict, TensorInfo
from hetero.worker.state.changed_rows import ChangedRows
from hetero.worker.training.lr_schedule import Schedule
from hetero.worker.training.optimizer_shard import Group, OptimizerShard
from hetero.worker.training.table_threads import RunJobs, one_by_one

_TRIAL_STEPS = 30  # after which a momentum of 0.9 has nearly its full effect
# What torch makes only at a weight's first step, though an edit may ask for it later.
_STATE_BY_ARGUMENT = {
    "Adam": {"amsgrad": "max_exp_avg_sq"},
    "AdamW": {"amsgrad": "max_exp_avg_sq"},
    "RMSprop": {"momentum": "momentum_buffer", "centered": "grad_avg"},
}


class _Optimizer:
    """For the weights that have one type and the same args."""

    def __init__(
        self, spec: ModuleOptimizerSpec, schedule: ScheduleSpec | None, changes: ChangedRows
    ) -> None:
        self.parameters: dict[str, Tensor] = {}
        self._spec = spec
        self._schedule_spec = schedule
        self._changes = changes
        self._shard: OptimizerShard | None = None

    @property
    def shard(self) -> OptimizerShard:
        """Made on first use: torch's optimizers take seconds to import."""
        if self._shard is None:
            kind, args = getattr(torch.optim, self._spec.type), self._spec.args
            group = Group({}, dict(enumerate(self.parameters)))
            self._shard = OptimizerShard(
                kind, args, [group], self.parameters, self._changes.changing
            )
        return self._shard

    def settings_at(self, step: int) -> dict[str, Any]:
        return {} if self._schedule is None else self._schedule.settings_at(step)

    def moves(self, weight: Tensor, gradient: Tensor) -> bool:
        """Whether this gradient would change a copy of the weight, at the schedule's highest rate.

        It is applied several times, since a momentum takes some steps to build up.
        """
        copy = weight.clone()
        copy.grad = gradient
        kind, group = getattr(torch.optim, self._spec.type), Group({}, {0: ""})
        trial = OptimizerShard(kind, self._spec.args, [group], {"": copy})
        settings = {} if self._schedule is None else self._schedule.settings_at_peak()
        for _ in range(_TRIAL_STEPS):
            trial.step_only([copy], settings)
            if not torch.equal(copy, weight):
                return True
        return False

    def state(self) -> dict[str, Any]:
        state, names = self._shard.state() if self._shard else {}, list(self.parameters)
        return {names[number]: entries for number, entries in state.items()}

    def forget(self) -> None:
        self._shard = None

    def load(self, saved: Mapping[str, dict[str, Any]]) -> None:
        own = {name: weight for name, weight in self.parameters.items() if name in saved}
        if not own:
            return
        # Adagrad fills its state when it is made, which would double a table's for a moment.
        whole = [(weight, weight.detach()) for weight in own.values() if weight.dim()]
        for weight, values in whole:
            Tensor.data.__set__(weight, values[:0])  # type: ignore[attr-defined]
        try:
            shard = self.shard
        finally:
            for weight, values in whole:
                Tensor.data.__set__(weight, values)  # type: ignore[attr-defined]
        numbered = enumerate(self.parameters)
        shard.load({number: saved[name] for number, name in numbered if name in saved})
        # Loading casts even NAdam's or ASGD's counters to the weight's type, changing the bits.
        for name, weight in own.items():
            loaded = shard.optimizer.state[weight]
            for entry, value in saved[name].items():
                if isinstance(value, Tensor) and value.dim() == 0:
                    loaded[entry] = value.to(loaded[entry].device)
            for argument, entry in _STATE_BY_ARGUMENT.get(self._spec.type, {}).items():
                if self._spec.args.get(argument) and entry not in loaded:
                    loaded[entry] = torch.zeros_like(weight)

    @cached_property
    def _schedule(self) -> Schedule | None:
        return Schedule(self._spec, self._schedule_spec) if self._schedule_spec else None


class Optimizers:
    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        specs: Mapping[str, ModuleOptimizerSpec],
        schedule: ScheduleSpec | None,
        changes: ChangedRows,
    ) -> None:
        """`specs` has each weight's optimizer by the weight's name, also for frozen weights.

        The state of those rests in host memory, as it was loaded, for when they train again.
        """
        self.specs = specs
        self._frozen = specs.keys() - parameters.keys()
        self._resting: dict[str, Tensor] = {}
        self._changes = changes
        self._staged = ChunkedStateDict({})
        alike: dict[str, _Optimizer] = {}
        for name, weight in parameters.items():
            key = repr((specs[name].type, specs[name].args))
            alike.setdefault(key, _Optimizer(specs[name], schedule, changes))
            alike[key].parameters[name] = weight
        self._optimizers = list(alike.values())

    def check_schedule(self, step: int) -> None:
        for optimizer in self._optimizers:
            optimizer.settings_at(step)

    def update(self, names: Collection[str], step: int, run_jobs: RunJobs = one_by_one) -> None:
        """Apply these weights' gradients, as the step that follows `step` others."""
        for optimizer in self._optimizers:
            if own := [weight for name, weight in optimizer.parameters.items() if name in names]:
                optimizer.shard.step_only(own, optimizer.settings_at(step), run_jobs)

    def is_rounded_away(self, name: str, gradient: Tensor) -> bool | None:
        """Whether this gradient's update is too small for the weight's type. None if it is nil."""
        optimizer = next(found for found in self._optimizers if name in found.parameters)
        weight = optimizer.parameters[name].detach()
        if gradient.is_sparse:  # a table of the named rows alone
            weight, values = weight[gradient.indices()[0]], gradient.values()
            places = gradient.indices().clone()
            places[0] = torch.arange(len(weight))
            gradient = torch.sparse_coo_tensor(places, values, weight.shape, check_invariants=False)
        if optimizer.moves(weight, gradient):
            return False
        return optimizer.moves(weight.float(), gradient.float()) or None

    def state(self) -> ChunkedStateDict:
        """As tensors named `<parameter>/<entry>`."""
        states = [optimizer.state() for optimizer in self._optimizers]
        in_use = flatten({k: v for state in states for k, v in state.items()})
        return ChunkedStateDict(in_use | self._resting)

    def freeze_changes(self, since_base: bool) -> dict[str, TensorInfo]:
        return self._changes.freeze(self.state().tensors, since_base)

    # Loading: make room, write into `staged_state` whole or by rows, and install it.

    def make_room_for_state(self, infos: Mapping[str, TensorInfo]) -> None:
        """Of these tensors it takes its own weights', filled as before their first step."""
        for optimizer in self._optimizers:
            optimizer.forget()
        staged, self._resting = {}, {}
        for name, (dtype, shape) in infos.items():
            if (spec := self.specs.get(parameter_of(name))) is not None:
                first = (
                    spec.args.get("initial_accumulator_value", 0) if name.endswith("/sum") else 0
                )
                staged[name] = torch.full(shape, first, dtype=dtype)
        self._staged = ChunkedStateDict(staged)

    def staged_state(self) -> ChunkedStateDict:
        return self._staged

    def write_rows(self, block: Block) -> None:
        self._changes.write(block, self._staged.tensors)

    def install_state(self) -> None:
        staged, self._staged = self._staged.tensors, ChunkedStateDict({})
        self._resting = {k: v for k, v in staged.items() if parameter_of(k) in self._frozen}
        saved = unflatten(staged)
        for optimizer in self._optimizers:
            optimizer.load(saved)
