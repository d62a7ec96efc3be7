"""`Pipeline`: a spec, running on its workers, as an nn.Module."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor

from hetero import compat
from hetero.data.batches import Batch
from hetero.data.writing import check_writable
from hetero.errors import SpecError
from hetero.modules import resolve
from hetero.pipeline.identity import pinned
from hetero.pipeline.planning import Planner, SpecSource
from hetero.pipeline.requests import Requests
from hetero.pipeline.rows import RowSafety, Trials
from hetero.pipeline.rows.micro_batches import BatchSplitter, dry_results, own_losses
from hetero.pipeline.running.autograd import RecordedRun, run_with_autograd
from hetero.pipeline.running.evaluation import BatchingCheck, Evaluation
from hetero.pipeline.running.inference import Extras, Inference
from hetero.pipeline.setup import PipelineSetup
from hetero.pipeline.state.load_warnings import warn_of_untrained_weights
from hetero.pipeline.state.manager import StateManager
from hetero.pipeline.stated_types import StatedTypes
from hetero.pipeline.training.custom_loop import CustomLoop
from hetero.pipeline.training.step import Trainer, randomness
from hetero.runtime.autograd import OnWorkers
from hetero.runtime.closing import Closer
from hetero.runtime.driver import Driver
from hetero.runtime.resources import find_resources
from hetero.runtime.runs import Deadline, Ending, ForwardRun
from hetero.runtime.statistics import MeterReader, Statistics
from hetero.runtime.supervisor import State
from hetero.runtime.worker_group import NO_TIMEOUT, GroupOptions
from hetero.scheduler import Plan
from hetero.scheduler.profile import ProfileSource
from hetero.spec.paths import local_path
from hetero.storage.checkpoint import saved_manifest
from hetero.storage.history import History
from hetero.storage.tensor_file import TensorFile
from hetero.transport.messages import RunMeta

logger = logging.getLogger(__name__)


class Pipeline(OnWorkers):
    """Its weights live in the actors, so `parameters()` is empty; `state_dict()` fetches them.

    Any thread may call it. Close it, or use it as a context manager. `driver`, `state_manager`,
    `requests`, `rows`, `custom_loop` and `in_stated_types` are for hetero's own tools.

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
        in_process: for debugging: run the workers on the calling thread, with no Ray or timeout.
        profile: a file from `hetero profile`, by which `device: auto` chooses.
        for_training: refuse, rather than warn, if a GPU has room for its weights but not to train.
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
        in_process: bool = False,
        profile: ProfileSource | None = None,
        for_training: bool = False,
    ) -> None:
        super().__init__()
        if link not in ("auto", "ray"):
            raise SpecError(f"link must be 'auto' or 'ray', not {link!r}", field="link")
        if trace is not None:
            check_writable(local_path(trace, "trace"), in_place=True)
        self.training = False
        planner = Planner(spec, profile, for_training)
        if planner.spec.has_auto:
            planner.choose_devices(find_resources(address, in_process, with_memory=True))
        self.spec = planner.spec
        factories = {module.name: resolve(module) for module in self.spec.modules}
        snapshot = history and history.snapshot()
        saved = saved_manifest(snapshot) if snapshot else None
        as_built = pinned(self.spec, saved.identity) if saved else self.spec
        setup = PipelineSetup(as_built, factories, max_result_bytes)
        deployment = planner.deployment(setup)
        if not in_process:
            deployment.check_fits_here(address)
        self.blueprint = planner.checked_blueprint()
        self.in_stated_types = StatedTypes(self.blueprint)
        self._timeout = NO_TIMEOUT if in_process else timeout
        self._retry = retry
        self._forwards_in_training = itertools.count()
        options = GroupOptions(
            self._timeout,
            shared_memory=link == "auto",
            may_fall_back=bool(self.spec.fallback),
            traces=trace is not None,
            wait_for_nodes=wait_for_nodes,
            in_process=in_process,
        )
        with contextlib.ExitStack() as stack:
            history = history or stack.enter_context(contextlib.closing(History()))
            driver = self.driver = Driver(deployment, address, options)
            stack.callback(driver.close)
            for note in driver.plan.notes:
                logger.warning("%s: %s", deployment.label, note)
            self.requests = Requests(self.spec, driver.plan)
            losses, compute = (
                own_losses(self.spec, driver),
                partial(dry_results, driver, self.requests),
            )
            self._splitter = BatchSplitter(self.spec, self.blueprint, losses, compute)
            state = self.state_manager = StateManager(driver, setup, history, self.blueprint)
            stack.callback(state.snapshots.cancel)
            trials = Trials(driver, self.requests, self._splitter)
            self.rows = RowSafety(self.blueprint, driver, state.workers, trials)
            self._inference = Inference(driver, self.requests, self.rows)
            self._trainer = Trainer(driver, self.requests, self._splitter, state, self.rows)
            self.custom_loop = CustomLoop(driver, state)
            state.open(self._trainer.replay)
            warn_of_untrained_weights(self.spec, driver, state.step, for_training)
            self._meters = MeterReader(driver.workers)
            if trace is not None:
                stack.callback(self._meters.write_trace, Path(trace))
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
        plan = self.driver.plan
        return dataclasses.replace(plan, notes=plan.notes + self.rows.notes)

    @property
    def step(self) -> int:
        """How many training steps the weights have had."""
        return self.state_manager.step

    @property
    def state(self) -> State:
        return self.driver.supervisor.state

    @property
    def failure(self) -> str | None:
        """Why the state is "failed"."""
        return self.driver.supervisor.failure

    def workers(self) -> list[dict[str, Any]]:
        """One entry for each actor. `device` is where it really computes."""
        return self.driver.workers.describe()

    def statistics(self) -> Statistics:
        return self._meters.statistics(self.driver.supervisor.restarts)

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
            self.custom_loop.has_trainable_weights
            or any(isinstance(value, Tensor) and value.requires_grad for value in values.values())
        )
        if self.driver.supervisor.untold_loss is not None and not self._retry:
            self.driver.supervisor.tell_of_loss()
        if not (is_recorded or self.training):
            run = self._inference.run_for(values, wanted, Deadline(self._timeout))
            run.is_retried = self._retry
            return self.driver.start(run).wait()
        meta = RunMeta(-1, wanted, differentiable=is_recorded)
        if self.training:
            self.custom_loop.expect_forward()
            number = next(self._forwards_in_training)
            meta.randomness = randomness(self.spec.seed, self.step, 0, number)
        kind = RecordedRun if is_recorded else ForwardRun
        run = kind(self.requests.caller(wanted), Deadline(self._timeout), meta, values)
        run.is_retried = self._retry
        if isinstance(run, RecordedRun):
            expect = self.custom_loop.expect_gradients
            results = run_with_autograd(self.driver, self.spec, run, self, expect)
        else:
            results = self.driver.start(run).wait()
        if meta.randomness is not None:
            self.custom_loop.note_forward(number)
        return results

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
        wanted = self.requests.wanted(outputs)
        return self._inference.submit(self.requests.inputs_for(wanted, inputs), wanted, timeout)

    def map(
        self,
        batches: Iterable[Any],
        *,
        outputs: Sequence[str] | None = None,
        return_exceptions: bool = False,
    ) -> Iterator[Any]:
        """The outputs for each batch, in order, as `submit` gives them, with all workers busy.

        A batch is a dict by input name, whose other keys are ignored, or the inputs by position.
        With `return_exceptions`, a batch that fails gives its error in the place of its outputs.
        """
        with contextlib.closing(self.stream(batches, self.requests.wanted(outputs))) as results:
            for _, future in results:
                yield (future.exception() if return_exceptions else None) or future.result()

    def stream(
        self, batches: Iterable[Any], wanted: tuple[str, ...]
    ) -> Generator[tuple[Batch, Future[Batch]], None, None]:
        """`map` for any references, with no check of them. Gives each batch with its future."""
        return self._inference.stream(batches, wanted)

    def submit_on_loop(
        self,
        inputs: dict[str, Any],
        outputs: tuple[str, ...],
        since: float,
        on_end: Ending,
        extras: Extras,
        on_pieces: Callable[[list[Any]], None] | None = None,
    ) -> Callable[[], None]:
        """`submit` for the server's event loop, which calls `on_end`. Gives what withdraws it.

        The server has checked the inputs. The deadline counts from `since`, by `time.monotonic()`.
        """
        if self.in_stated_types.lowered:
            on_end = partial(self._end_in_stated_types, on_end)
        run = self._inference.run_for(inputs, outputs, Deadline(self._timeout, since), extras)
        if on_pieces is not None:  # parts of the batch would number their rows anew
            run.on_pieces, run.in_parts = on_pieces, None
        self.driver.on_loop.submit(run, on_end)
        return partial(self.driver.on_loop.withdraw, run)

    def _end_in_stated_types(self, on_end: Ending, results: Any, error: Any) -> None:
        on_end(self.in_stated_types(results), error)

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
        return self.driver.submit(run)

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
        Under float16 autocast it also gives the `loss_scale`, and whether that was too high, so
        that the update was `skipped`.
        """
        batch = self.requests.training_batch(inputs, micro_batches)
        return self._trainer.train_step(batch, micro_batches, key, self._deadline(timeout))

    def evaluate(self, batches: Iterable[Any]) -> dict[str, Any]:
        """The spec's `loss` and `metrics` over all these batches, as `map` takes them."""
        evaluation = Evaluation(self.spec, self._splitter)
        check = BatchingCheck(evaluation, self.plan, self._inference.submit)
        with contextlib.closing(self.stream(batches, evaluation.wanted)) as results:
            for batch, outputs in results:
                evaluation.add(batch, outputs.result())
                check.add(batch, outputs.result())
        return evaluation.results()

    def train(self, mode: bool = True) -> Self:
        if self.training and not mode:
            self.custom_loop.share_buffers()
        return super().train(mode)

    def gradients(self) -> dict[str, Tensor | None]:
        """The gradients that `backward` has left in the actors, by parameter name."""
        return self.custom_loop.gradients()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.custom_loop.zero_grad()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """All or nothing, and between runs. The optimizer's state stays."""
        held = self.state_manager.load_state_dict(state_dict, strict)
        return compat.IncompatibleKeys(
            [name for name in held if name not in state_dict],
            [name for name in state_dict if name not in held],
        )

    def save_weights(self, path: Path | str) -> None:
        """Write a safetensors file, piece by piece, which plain PyTorch loads."""
        self.state_manager.save_weights(local_path(path, "path"))

    def digest_of_weights(self) -> str:
        """It changes if any weight does. No weight leaves its worker for it."""
        return self.state_manager.digest()

    def load_weights(self, path: Path | str) -> None:
        self.state_manager.load_weights(TensorFile(local_path(path, "path")), str(path))

    def save_checkpoint(self, folder: Path | str, position: dict[str, Any] | None = None) -> None:
        """Weights, optimizer state, the step and a `position` in the data, atomically."""
        self.state_manager.save_checkpoint(local_path(folder, "folder"), position)

    def load_checkpoint(self, folder: Path | str) -> dict[str, Any] | None:
        """The saved position, or None if nothing was ever saved in the folder."""
        return self.state_manager.load_checkpoint(local_path(folder, "folder"))

    def extra_repr(self) -> str:
        workers = ", ".join(f"{worker.name} ({worker.device})" for worker in self.plan.workers)
        return f"{self.spec.name!r}, {self.state}, on {workers}"

    def __getstate__(self) -> Any:
        raise SpecError("a Pipeline cannot be copied or pickled; use its spec and state_dict()")

    # A parent's state_dict() and load_state_dict() reach a child through these two.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, value in self.state_manager.state_dict().items():
            destination[prefix + name] = value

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

    def _deadline(self, timeout: float | None) -> Deadline:
        return Deadline(self._timeout if timeout is None else timeout)
