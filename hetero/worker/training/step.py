"""A worker's part in a training step: gather gradients, then update, or leave no trace."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hetero import compat
from hetero.adapters.types import dtype_name
from hetero.errors import HeteroError, ModuleError, summarize
from hetero.modules.sparse import coalesced
from hetero.scheduler.shards import whole_name
from hetero.spec import source_of
from hetero.worker.context import WorkerContext
from hetero.worker.replicas.gradient_sum import sparse_tables
from hetero.worker.state.weights import norm_of, numbers_in
from hetero.worker.training.optimizers import Optimizers
from hetero.worker.training.table_threads import Job, RunJobs, one_by_one, side_by_side

_TAKE_SPARSE_GRADIENTS = ("SGD", "Adagrad", "SparseAdam")
MOST_BLAS_ELEMENTS = 2**30  # BLAS counts them in 32 bits
LEAST_SHARED_ELEMENTS = 2**16  # with fewer, waking a thread takes as long as the work


class TrainingStep:
    """A step is `begin`, the micro-batches, `measure`, and then `commit` or `abandon`."""

    def __init__(
        self, context: WorkerContext, optimizers: Optimizers, updates_at_once: bool
    ) -> None:
        self._context = context
        self._weights = weights = context.weights
        self._optimizers = optimizers
        self._updates_at_once = updates_at_once
        self._parameters = weights.trainable()
        sparse = sparse_tables(weights.modules)
        self._tables = [weight for weight in self._parameters.values() if id(weight) in sparse]
        self._at_once = 0
        self._halves = {
            name: weight
            for name, weight in self._parameters.items()
            if weight.dtype is torch.float16 and id(weight) not in sparse
        }
        self._overflows_before: list[float] = []
        self._run: int | None = None
        self._steps_before = 0
        self._buffers_before: dict[str, Tensor] = {}
        self._versions_before: list[int] = []
        self._squares_so_far: list[Tensor] = []
        self._finished_stages = 0
        self._stuck: dict[str, str] | None = {}  # None once an update is known to move a weight
        self._all_parameters = [
            weight for weight in weights.parameters().values() if not is_lazy(weight)
        ]

    def begin(self, run: int, steps_before: int) -> None:
        """Whichever message of a step comes first begins it."""
        if run != self._run:
            self._run, self._steps_before, self._squares_so_far = run, steps_before, []
            self._finished_stages, self._at_once, self._stuck = 0, 0, {}
            self._context.member.drop_unfinished()
            self._drop_gradients()
            self._versions_before = list(map(compat.version_of, self._all_parameters))
            self._overflows_before = self._overflows()
            self._buffers_before = {
                name: buffer.detach().clone() for name, buffer in self._weights.buffers().items()
            }

    def during_backward(self, is_last: bool) -> contextlib.AbstractContextManager[None]:
        """Wraps a stage's backward; `is_last` if it completes a step's gradients there."""
        if not is_last:
            return contextlib.nullcontext()
        if self._updates_at_once:
            return self._updating_at_once()
        return self._context.member.during_last_backward()

    def count_finished_stage(self) -> int:
        """Gives how many of this worker's stages have now done their last backward."""
        self._finished_stages += 1
        return self._finished_stages

    def measure(self, run: int, steps_before: int, at_once: int = 0) -> float:
        """The sum of the squares of this step's gradients. Raises if they cannot be applied.

        Replicas have the same gradients by now, so each measures a share. Tables get the threads
        of a stage that has `at_once`, here and in the update.
        """
        self.begin(run, steps_before)
        self._optimizers.check_schedule(steps_before)
        self._context.choose_threads(is_inference=False)  # all workers do this at once
        self._at_once = at_once
        self._run_table_jobs([partial(_sum_gradient, table) for table in self._tables])
        squares = [self._squares(name, weight) for name, weight in self._parameters.items()]
        return sum(numbers_in(chain(self._squares_so_far, *squares)))

    def stuck_weights(self, gradient_scale: float) -> dict[str, str] | None:
        """Those whose update would be rounded away, with their types. None if any would move."""
        for name in sorted(self._parameters, key=lambda name: -self._parameters[name].itemsize):
            self._try_update(name, gradient_scale)
        return self._stuck

    def commit(self, run: int, steps_before: int, gradient_scale: float | None) -> None:
        """Without a scale the update is skipped, and only what the forward has changed stays."""
        self.begin(run, steps_before)
        if gradient_scale is None:
            self._drop_gradients()
        self._context.choose_threads(is_inference=False)
        gradients = {
            n: weight.grad for n, weight in self._parameters.items() if weight.grad is not None
        }
        if gradient_scale is not None and gradient_scale != 1:
            for name, gradient in gradients.items():
                self._parameters[name].grad = _summed(gradient).mul_(gradient_scale)
        self._update(gradients, self._run_table_jobs)
        self._check_half_precision()
        self.forget()

    def abandon(self) -> bool:
        """False if a forward has written to a parameter, which this cannot take back."""
        if self._run is None:
            return True
        self._weights.set_buffers(self._buffers_before)
        self._drop_gradients()
        self.forget()
        return self._versions_before == list(map(compat.version_of, self._all_parameters))

    def forget(self) -> None:
        """No step is under way any more."""
        self._run, self._buffers_before = None, {}
        self._context.member.drop_unfinished()

    @contextlib.contextmanager
    def _updating_at_once(self) -> Iterator[None]:
        """Update each weight as its gradient completes, so that no gradient is kept."""

        def update(name: str, parameter: nn.Parameter) -> None:
            self._squares_so_far += self._squares(name, parameter)
            if not self._steps_before:
                self._try_update(name, 1.0)
            self._update([name])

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
            if (kind := self._optimizers.specs[name].type) not in _TAKE_SPARSE_GRADIENTS:
                raise ModuleError(
                    f"'{whole_name(source_of(name))}.{name.partition('.')[2]}' has a sparse "
                    f"gradient, which {kind} does not take; give that module an `optimizer` of "
                    f"{', '.join(_TAKE_SPARSE_GRADIENTS)}, or set sparse to false",
                    field="optimizer.type",
                )
            parameter.grad = coalesced(gradient)  # once, for the update too
            gradient = parameter.grad.values()
        flat = self._context.member.share_of(gradient.flatten())
        if flat.dtype is not torch.float32:
            flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        return [torch.vdot(piece, piece) for piece in flat.split(MOST_BLAS_ELEMENTS)]

    def _try_update(self, name: str, gradient_scale: float) -> None:
        weight = self._parameters[name]
        if self._stuck is None or weight.grad is None:
            return
        gradient = _summed(weight.grad)
        if weight.itemsize > 2:
            is_stuck = False if norm_of(gradient) > 0 else None
        else:
            with self._explaining_errors():
                scaled = _summed(gradient * gradient_scale)
                is_stuck = self._optimizers.is_rounded_away(name, scaled)
        if is_stuck:
            self._stuck[name] = dtype_name(weight.dtype)
        elif is_stuck is not None:
            self._stuck = None

    def _run_table_jobs(self, jobs: Sequence[Job]) -> None:
        """Only an actor shares them out: the threads of a caller's process are the caller's."""
        context = self._context
        if not jobs or context.threads is None or context.is_on_gpu or self._has_few_rows():
            one_by_one(jobs)
            return
        context.choose_threads(is_inference=False, at_once=self._at_once)
        side_by_side(jobs)
        context.choose_threads(is_inference=False)

    def _has_few_rows(self) -> bool:
        sparse = (t.grad for t in self._tables if t.grad is not None and t.grad.is_sparse)
        return sum(compat.sparse_parts(grad)[1].numel() for grad in sparse) < LEAST_SHARED_ELEMENTS

    def _update(self, names: Collection[str], run_jobs: RunJobs = one_by_one) -> None:
        with self._explaining_errors():
            self._optimizers.update(names, self._steps_before, run_jobs)
        for name in names:
            self._parameters[name].grad = None

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except HeteroError:
            raise
        except Exception as error:
            raise ModuleError(
                f"the optimizer raised {summarize(error)} on "
                + ", ".join(f"'{name}'" for name in self._weights.modules),
                field="optimizer",
            ) from error

    def _overflows(self) -> list[float]:
        """How many values of each float16 weight are not finite. A sparse table is not read."""
        with torch.no_grad():
            return numbers_in((~weight.isfinite()).sum() for weight in self._halves.values())

    def _check_half_precision(self) -> None:
        """Finite gradients can still ruin float16 weights: Adam's `eps` is zero in that type."""
        counts = zip(self._halves, self._overflows_before, self._overflows(), strict=True)
        for name in (name for name, before, now in counts if now > before):
            raise ModuleError(
                f"the update would leave '{name}' not finite in float16, so no weight was changed; "
                "use dtype: float32 with autocast: float16, or raise the optimizer's eps",
                field="optimizer",
            )

    def _drop_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None


def _sum_gradient(table: Tensor) -> None:
    if table.grad is not None:
        table.grad = _summed(table.grad)


def _summed(gradient: Tensor) -> Tensor:
    return coalesced(gradient) if gradient.is_sparse else gradient
