"""Has the workers compile before the first request, on inputs made up from the spec."""

import logging
from collections.abc import Iterator

import torch

from hetero.data.batches import Batch
from hetero.errors import ModuleError
from hetero.modules.analysis.tracing import made_up_shapes
from hetero.pipeline.requests import Requests
from hetero.runtime.driver import Driver
from hetero.runtime.runs import ForwardRun, Outgoing, Route
from hetero.spec import InputSpec, PipelineSpec
from hetero.transport.messages import RunMeta
from hetero.worker.rehearsal import NOT_COMPILED, Rehearsal

logger = logging.getLogger(__name__)

# Rows, and any other free size. torch compiles a size of 1 apart from all others.
_SIZES = (3, 24), (5, 40), (4, 32), (1, 24), (1, 40)


class _RoutedRun(ForwardRun):
    def begin(self, new_id: int, route: Route) -> Iterator[Outgoing]:
        return super().begin(new_id, self.route)


def warm_up(driver: Driver, requests: Requests) -> None:
    """It waits for the weights and for other runs. With no `compile` it does nothing."""

    def alone() -> None:
        with driver.dispatcher.paused(driver.supervisor.long_deadline()):
            warm_up_while_paused(driver, requests)

    if _outputs_to_compile(requests.spec):
        driver.supervisor.exclusively(alone)


def warm_up_while_paused(driver: Driver, requests: Requests) -> None:
    spec, addresses = requests.spec, driver.workers.addresses
    if not (wanted := _outputs_to_compile(spec)):
        return
    driver.call_each(addresses, Rehearsal.begin)
    refusals = []
    try:
        for rows, other in _SIZES:
            try:
                inputs = requests.inputs_for(wanted, _made_up(spec, wanted, rows, other))
                _run_on_every_replica(driver, requests, wanted, inputs)
            except ModuleError as error:
                if NOT_COMPILED in str(error):
                    raise
                refusals.append(str(error))
    finally:
        driver.call_each(driver.workers.reachable(), Rehearsal.end)
    if refusals:
        logger.warning(
            "pipeline '%s': its first requests may wait for the compiler, as on a made-up input %s",
            *(spec.name, refusals[0]),
        )


def _run_on_every_replica(
    driver: Driver, requests: Requests, wanted: tuple[str, ...], inputs: Batch
) -> None:
    """One after another, so that the later ones find the first one's code in the cache."""
    counts = list(map(len, driver.replicas))
    for replica in range(max(counts)):
        deadline = driver.supervisor.long_deadline()
        run = _RoutedRun(requests.caller(wanted), deadline, RunMeta(-1, wanted), inputs)
        run.route = tuple(replica % count for count in counts)
        driver.start(run, is_exclusive=True).wait()


def _outputs_to_compile(spec: PipelineSpec) -> tuple[str, ...]:
    """Those that pass through a compiled module, and whose inputs can all be made up."""
    if not (compiled := {module.name for module in spec.modules if module.compile}):
        return ()
    unknown = {name for name, declared in spec.inputs.items() if not _can_make_up(declared)}
    needs = {output: set(spec.needed([output])) for output in spec.outputs}
    return tuple(
        name for name, needed in needs.items() if needed & compiled and not needed & unknown
    )


def _can_make_up(declared: InputSpec) -> bool:
    is_tensor = declared.shape is not None and hasattr(torch, declared.dtype)
    return not declared.ragged and (is_tensor or declared.dtype in ("string", "messages"))


def _made_up(spec: PipelineSpec, wanted: tuple[str, ...], rows: int, other: int) -> Batch:
    inputs: Batch = {}
    for name, shape in made_up_shapes(spec, rows, other).items():
        if name in spec.needed(wanted):
            if (dtype := spec.inputs[name].dtype) in ("string", "messages"):
                # An even number of texts has one length, for which a model may drop its mask.
                lengths = [other + row * (rows % 2) for row in range(shape[0])]
                texts = [" ".join(["a"] * length) for length in lengths]
                questions = [[{"role": "user", "content": text}] for text in texts]
                inputs[name] = texts if dtype == "string" else questions
            else:
                inputs[name] = torch.ones(shape, dtype=getattr(torch, dtype))
    return inputs
