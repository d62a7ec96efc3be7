"""A worker's part in a training step: gather gradients, then update, or leave no trace."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from hetero.errors import ModuleError, summarize
from hetero.spec import OptimizerSpec
from hetero.storage.optimizer_state import flatten, unflatten
from hetero.storage.state_dicts import ChunkedStateDict, TensorInfo
from hetero.worker.optimizer_shard import Group, OptimizerShard
from hetero.worker.weights import Weights

_TAKE_SPARSE_GRADIENTS = ("SGD", "Adagrad", "SparseAdam")
MOST_BLAS_ELEMENTS = 2**30  # BLAS counts them in 32 bits


class TrainingStep:
    """A step is `begin`, the micro-batches, `measure`, and then `commit` or `abandon`."""

    def __init__(self, weights: Weights, spec: OptimizerSpec | None) -> None:
        self._weights = weights
        self._spec = spec
        self._parameters = {
            name: each for name, each in weights.parameters().items() if each.requires_grad
        }
        self._run: int | None = None
        self._buffers_before: dict[str, Tensor] = {}
        self._squares_so_far = 0.0
        self._staged = ChunkedStateDict({})

    @cached_property
    def _shard(self) -> OptimizerShard:
        """Made on first use: torch's optimizers take seconds to import."""
        assert self._spec is not None
        kind = getattr(torch.optim, self._spec.type)
        groups = [Group({}, dict(enumerate(self._parameters)))]
        return OptimizerShard(kind, self._spec.args, groups, self._parameters)

    def begin(self, run: int) -> None:
        """Whichever message of a step comes first begins it."""
        if run != self._run:
            self._run, self._squares_so_far = run, 0.0
            self._drop_gradients()
            self._buffers_before = {
                name: buffer.detach().clone() for name, buffer in self._weights.buffers().items()
            }

    def during_backward(self, is_last: bool) -> contextlib.AbstractContextManager[None]:
        """Wraps a stage's backward; `is_last` if it completes a step's gradients there."""
        if is_last and self._spec is not None and self._spec.update_during_backward:
            return self._updating_at_once()
        return contextlib.nullcontext()

    def measure(self, run: int) -> float:
        """The sum of the squares of this step's gradients. Raises if they cannot be applied."""
        self.begin(run)
        squares = [self._squares(name, each) for name, each in self._parameters.items()]
        return self._squares_so_far + sum(map(_total, squares))  # a GPU has them all queued

    def commit(self, gradient_scale: float) -> None:
        graded: list[Tensor] = [each for each in self._parameters.values() if each.grad is not None]
        if gradient_scale != 1:
            for gradient in (each.grad for each in graded if each.grad is not None):
                gradient.mul_(gradient_scale)
        self._update(graded)
        self._run, self._buffers_before = None, {}

    def abandon(self) -> None:
        if self._run is not None:
            self._weights.set_buffers(self._buffers_before)
            self._drop_gradients()
            self._run, self._buffers_before = None, {}

    def optimizer_state(self) -> ChunkedStateDict:
        """As tensors named `<parameter>/<entry>`."""
        state, names = self._shard.state() if "_shard" in vars(self) else {}, list(self._parameters)
        return ChunkedStateDict(flatten({names[number]: each for number, each in state.items()}))

    def make_room_for_state(self, infos: Mapping[str, TensorInfo]) -> None:
        """For optimizer state that the caller then writes into `staged_state`, and installs."""
        self._staged = ChunkedStateDict.empty(infos)

    def staged_state(self) -> ChunkedStateDict:
        return self._staged

    def install_state(self) -> None:
        staged, self._staged = self._staged, ChunkedStateDict({})
        vars(self).pop("_shard", None)
        self._run = None
        by_name = unflatten(staged.tensors)
        if self._spec is not None and by_name.keys() & self._parameters.keys():
            numbered = enumerate(self._parameters)
            self._shard.load(
                {number: by_name[name] for number, name in numbered if name in by_name}
            )
            self._keep_scalar_types(by_name)

    def _keep_scalar_types(self, saved: dict[str, dict[str, Any]]) -> None:
        """Loading casts even NAdam's or ASGD's counters to the weight's type, changing the bits."""
        for name in saved.keys() & self._parameters.keys():
            loaded = self._shard.optimizer.state[self._parameters[name]]
            for entry, value in saved[name].items():
                if isinstance(value, Tensor) and value.dim() == 0:
                    loaded[entry] = value.to(loaded[entry].device)

    @contextlib.contextmanager
    def _updating_at_once(self) -> Iterator[None]:
        """Update each weight as its gradient completes, so that no gradient is kept."""

        def update(name: str, parameter: nn.Parameter) -> None:
            self._squares_so_far += _total(self._squares(name, parameter))
            self._update([parameter])

        with contextlib.ExitStack() as hooks:
            for name, parameter in self._parameters.items():
                hooks.enter_context(
                    parameter.register_post_accumulate_grad_hook(
                        lambda parameter, name=name: update(name, parameter)
                    )
                )
            yield

    def _squares(self, name: str, parameter: nn.Parameter) -> list[Tensor]:
        """The sum of the gradient's squares, in parts."""
        gradient = parameter.grad
        if gradient is None:
            return []
        if gradient.is_sparse:
            assert self._spec is not None
            if self._spec.type not in _TAKE_SPARSE_GRADIENTS:
                raise ModuleError(
                    f"'{name}' has a sparse gradient, which {self._spec.type} does not take; "
                    f"use one of {', '.join(_TAKE_SPARSE_GRADIENTS)}, or set sparse to false",
                    field="optimizer.type",
                )
            gradient = gradient.coalesce().values()
        flat = gradient.flatten()
        if flat.dtype is not torch.float32:
            flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        return [torch.vdot(piece, piece) for piece in flat.split(MOST_BLAS_ELEMENTS)]

    def _update(self, parameters: list[Tensor]) -> None:
        if not parameters:
            return
        try:
            self._shard.step_only(parameters)
        except Exception as error:
            raise ModuleError(
                f"the optimizer raised {summarize(error)} on "
                + ", ".join(f"'{name}'" for name in self._weights.modules),
                field="optimizer",
            ) from error
        for parameter in parameters:
            parameter.grad = None

    def _drop_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None


def _total(parts: list[Tensor]) -> float:
    return sum(part.item().real for part in parts)
