"""`Pipeline`: a spec, running on its workers, as an nn.Module."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from hetero.actors.crew import CrewOptions
from hetero.actors.weights import Shelf
from hetero.data.writing import check_writable
from hetero.engine.autograd import RecordedRun, run_with_autograd
from hetero.engine.closing import Closer
from hetero.engine.dispatcher import being_replaced
from hetero.engine.history import History
from hetero.engine.keeper import Keeper
from hetero.engine.load_warnings import warn_of_untrained_weights
from hetero.engine.loose_training import LooseTraining
from hetero.engine.micro_batches import Cutter
from hetero.engine.planning import SpecSource, check_fits_here
from hetero.engine.requests import Requests
from hetero.engine.rows import RowSafety, Trials
from hetero.engine.runs import Deadline, Ending, ForwardRun
from hetero.engine.shelves import fetch
from hetero.engine.statistics import Observer, Statistics
from hetero.engine.supervisor import State, Supervisor
from hetero.engine.tensor_file import TensorFile, write_tensor_file, writing
from hetero.engine.training import Trainer, randomness
from hetero.engine.waiting import LoopWaiter, complete, future_of
from hetero.errors import InputError, SpecError
from hetero.modules import Blueprint
from hetero.scheduler import Plan
from hetero.spec import load_spec
from hetero.wire.messages import Ticket


class Pipeline(nn.Module):
    """Its weights live in the actors, so `parameters()` is empty; `state_dict()` fetches them.

    Any thread may call it. Close it, or use it as a context manager.

    Args:
        spec: a dict, the path of a YAML or JSON file, or a `PipelineSpec`.
        address: the Ray cluster to join, unless Ray is running already. Default: RAY_ADDRESS,
            else an embedded Ray.
        link: "ray" keeps to the Ray link even within a node.
        timeout: seconds that a call may take, and after which a busy worker counts as hung.
        retry: repeat a forward that met the loss of a worker, rather than raise WorkerLostError.
        history: where to keep what recovery needs. The pipeline starts from what it holds.
        wait_for_nodes: seconds to wait for an autoscaling cluster to make room.
        max_result_bytes: the most that one stage may send to another, or to the caller.
        trace: a file for a timeline that Perfetto opens, written on closing.
    """

    def __init__(
        self,
        spec: SpecSource,
        *,
        address: str | None = None,
        link: Literal["auto", "ray"] = "auto",
        timeout: float = 300.0,
        retry: bool = False,
        history: History | None = None,
        wait_for_nodes: float = 0.0,
        max_result_bytes: int | None = None,
        trace: Path | str | None = None,
    ) -> None:
        super().__init__()
        if link not in ("auto", "ray"):
            raise SpecError(f"link must be 'auto' or 'ray', not {link!r}", field="link")
        if trace is not None:
            check_writable(Path(trace), in_place=True)
        self.training = False
        self.spec = load_spec(spec)
        check_fits_here(self.spec, address)
        self.blueprint = Blueprint(self.spec)
        self.blueprint.check()
        self._timeout = timeout
        self._retry = retry
        self._forwards_in_training = itertools.count()
        options = CrewOptions(timeout, link == "auto", bool(self.spec.fallback), trace is not None)
        with contextlib.ExitStack() as stack:
            history = history or stack.enter_context(contextlib.closing(History()))
            supervisor = Supervisor(self.spec, address, options, wait_for_nodes, max_result_bytes)
            stack.callback(supervisor.close)
            self._supervisor = supervisor
            self._loop_waiter = LoopWaiter(supervisor.dispatcher)
            self.requests = Requests(self.spec, supervisor.plan)
            cutter = Cutter(self.spec, self.blueprint)
            trainer = Trainer(supervisor, cutter, self.requests.caller)
            self._keeper = Keeper(supervisor, trainer, history, self.blueprint.weight_bytes)
            self._keeper.open()
            trials = Trials(supervisor, cutter, self.requests.caller)
            self.rows = RowSafety(self.blueprint, supervisor, self._keeper, trials)
            warn_of_untrained_weights(supervisor, self._keeper)
            self.loose_training = LooseTraining(supervisor, trainer, self._keeper)
            self._observer = Observer(supervisor.crew)
            if trace is not None:
                stack.callback(self._observer.write_trace, Path(trace))
            self._closer = Closer(self, stack.pop_all())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the actors and free their reservation. A Ray that the caller started stays up."""
        self._closer.close()

    @property
    def plan(self) -> Plan:
        """Its notes include what trials have found since the start."""
        return dataclasses.replace(self._supervisor.plan, notes=self.rows.notes)

    @property
    def step(self) -> int:
        """How many training steps the weights have had."""
        return self._keeper.step

    @property
    def state(self) -> State:
        return self._supervisor.state

    @property
    def failure(self) -> str | None:
        """Why the state is "failed"."""
        return self._supervisor.failure

    def workers(self) -> list[dict[str, Any]]:
        """One entry for each actor. `device` is where it really computes."""
        return self._supervisor.crew.describe()

    def statistics(self) -> Statistics:
        return self._observer.statistics(self._supervisor.restarts)

    def forward(self, /, *positional: Any, **inputs: Any) -> dict[str, Any]:
        """The spec's outputs, on this process's CPU and attached to autograd."""
        return self.compute(self.requests.name(positional, inputs))

    def compute(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """`forward` for some of the outputs. Only the modules and inputs they need are used."""
        wanted = self.requests.wanted(outputs)
        values = self.requests.inputs_for(wanted, inputs)
        is_recorded = torch.is_grad_enabled() and (
            self.loose_training.has_trainable_weights
            or any(isinstance(each, Tensor) and each.requires_grad for each in values.values())
        )
        ticket = Ticket(-1, wanted, differentiable=is_recorded)
        if self.training:
            self.loose_training.expect_forward()
            call = next(self._forwards_in_training)
            ticket.randomness = randomness(self.spec.seed, self.step, 0, call)
        self._tell_of_loss()
        kind = RecordedRun if is_recorded else ForwardRun
        run = kind(self.requests.caller(wanted), self._deadline(), ticket, values)
        run.is_retried = self._retry
        dispatcher = self._supervisor.dispatcher
        if isinstance(run, RecordedRun):
            return run_with_autograd(dispatcher, run, self, self.loose_training.expect_gradients)
        return complete(dispatcher, run)

    def submit(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> Future[dict[str, Any]]:
        """Inference, in eval mode, without waiting. It is retried if a worker is lost.

        Leave the inputs unchanged until the future is done. Cancelling it frees the work.
        """
        run = self.requests.inference(inputs, outputs, self._deadline(timeout))
        return future_of(self._supervisor.dispatcher, run)

    def submit_on_loop(
        self, inputs: Mapping[str, Any], outputs: tuple[str, ...], since: float, on_end: Ending
    ) -> Callable[[], None]:
        """`submit` for the server's event loop, which calls `on_end`. Gives what withdraws it.

        The server has checked the inputs. The deadline counts from `since`, by `time.monotonic()`.
        """
        run = self.requests.checked_inference(inputs, outputs, Deadline(self._timeout, since))
        self._loop_waiter.submit(run, on_end)
        return partial(self._loop_waiter.withdraw, run)

    def submit_gradients(
        self,
        inputs: Mapping[str, Any],
        of: str,
        wrt: Sequence[str],
        *,
        timeout: float | None = None,
    ) -> Future[tuple[dict[str, Any], dict[str, Tensor | None]]]:
        """Like `submit`, and also the gradients of one scalar with respect to some inputs."""
        run = self.requests.differentiation(inputs, of, wrt, self._deadline(timeout))
        return future_of(self._supervisor.dispatcher, run)

    def train_step(
        self,
        inputs: Mapping[str, Any],
        micro_batches: int = 1,
        *,
        key: str | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """One update by the spec's loss and optimizer: `loss`, `step`, `terms` and `grad_norm`.

        A step that raises has changed nothing. One that meets the loss of a worker waits for the
        replacement and goes on. A `key` that was used before gives that step's answer again.
        Where micro-batches would change the gradient, the batch stays whole, and a `note` says why.
        """
        batch = self.requests.training_batch(inputs, micro_batches)
        deadline = self._deadline(timeout)
        with self.rows.cutting(batch, micro_batches, deadline) as why_whole:
            return self._keeper.train_step(batch, micro_batches, why_whole, key, deadline)

    def train(self, mode: bool = True) -> Self:
        if self.training and not mode:
            self.loose_training.share_buffers()
        return super().train(mode)

    def gradients(self) -> dict[str, Tensor | None]:
        """The gradients that `backward` has left in the actors, by parameter name."""
        return self.loose_training.gradients()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.loose_training.zero_grad()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """All or nothing, and between runs. The optimizer's state stays."""
        for name, value in state_dict.items():
            if not isinstance(value, Tensor):
                raise InputError(f"weight '{name}' is a {type(value).__name__}, not a tensor", name)
        held = self._keeper.load_weights(Shelf(state_dict), "the state dict", strict)
        return nn.modules.module._IncompatibleKeys(
            [name for name in held if name not in state_dict],
            [name for name in state_dict if name not in held],
        )

    def save_weights(self, path: Path | str) -> None:
        """Write a safetensors file, piece by piece, which plain PyTorch loads."""
        draft = Path(f"{path}.draft")

        def save() -> None:
            write_tensor_file(draft, self._keeper.weights())
            with writing(draft):  # within the turn, or another thread's draft could be taken
                draft.replace(path)

        self._keeper.in_turn(save)

    def load_weights(self, path: Path | str) -> None:
        self._keeper.load_weights(TensorFile(Path(path)), str(path))

    def save_checkpoint(self, folder: Path | str, position: dict[str, Any] | None = None) -> None:
        """Weights, optimizer state, the step and a `position` in the data, atomically."""
        self._keeper.in_turn(partial(self._keeper.write_checkpoint, Path(folder), position or {}))

    def load_checkpoint(self, folder: Path | str) -> dict[str, Any] | None:
        """The saved position, or None if nothing was ever saved in the folder."""
        return self._keeper.load_checkpoint(Path(folder))

    def extra_repr(self) -> str:
        workers = ", ".join(f"{worker.name} ({worker.device})" for worker in self.plan.workers)
        return f"{self.spec.name!r}, {self.state}, on {workers}"

    def __getstate__(self) -> Any:
        raise SpecError("a Pipeline cannot be copied or pickled; use its spec and state_dict()")

    # A parent's state_dict() and load_state_dict() reach a child through these two.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weights = self._keeper.in_turn(lambda: fetch(self._keeper.weights()))
        order = {module.name: number for number, module in enumerate(self.spec.modules)}
        for name in sorted(weights, key=lambda name: order[name.partition(".")[0]]):
            destination[prefix + name] = weights[name]

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        _: Any,
        __: bool,
        missing: Any,
        unexpected: Any,
        *rest: Any,
    ) -> None:
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        result = self.load_state_dict(own, strict=False)
        missing += [prefix + name for name in result.missing_keys]
        unexpected += [prefix + name for name in result.unexpected_keys]

    def _deadline(self, timeout: float | None = None) -> Deadline:
        return Deadline(self._timeout if timeout is None else timeout)

    def _tell_of_loss(self) -> None:
        """The first forward after a loss raises at once, rather than stall for seconds unasked."""
        if self._supervisor.untold_loss is not None and not self._retry:
            loss, self._supervisor.untold_loss = self._supervisor.untold_loss, None
            raise being_replaced(loss)
