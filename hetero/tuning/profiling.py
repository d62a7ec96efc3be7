"""Measures a profile: of the pipeline as planned, and of its modules on other kinds of device."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from hetero.data.batches import Batch, size_in_bytes
from hetero.errors import UserError
from hetero.pipeline.pipeline import Pipeline
from hetero.scheduler import Plan
from hetero.scheduler.plan import CALLER
from hetero.scheduler.profile import (
    CrossingProfile,
    ModuleProfile,
    Profile,
    StageProfile,
    digest_of,
)
from hetero.scheduler.shards import whole_name, with_shards_as_modules
from hetero.spec import PipelineSpec
from hetero.spec.fields import AUTO, auto_worker
from hetero.transport.transport import CALLER_ADDRESS
from hetero.tuning.observing import Observation, observing
from hetero.tuning.profiler import count_held_bytes
from hetero.tuning.sample import Sample
from hetero.tuning.workload import Workload
from hetero.worker.stages.wiring import wire

_LONGEST_PASS_SECONDS = 5.0
_PARTS_OF_THE_TIME = 4  # to choose the rows, to time inference twice, and to time training


def profile_spec(
    spec: PipelineSpec,
    sample: Sample,
    start: Callable[[PipelineSpec], Pipeline],
    *,
    size: int,
    seconds: float,
    trains: bool,
    has_gpu: bool,
) -> tuple[Profile, Plan]:
    """`seconds` is for each placement that is measured, without its start."""
    seconds /= _PARTS_OF_THE_TIME
    with start(spec) as pipeline:
        workload = Workload(pipeline, sample, size, seconds / 2, _LONGEST_PASS_SECONDS)
        profile, plan = measure(pipeline, workload, workload.size, seconds, trains), pipeline.plan
    if workload.size < size:
        profile.notes.append(f"batches of {size} would not fit the time or the memory allowed")
    for kind, other in _other_placements(spec, profile) if has_gpu else ():
        try:
            with start(other) as pipeline:
                workload.answers(pipeline, workload.size)
                _add_times(profile, measure(pipeline, workload, workload.size, seconds, trains))
        except UserError as error:
            profile.notes.append(f"some modules were not timed on {kind}, as {error}")
    if not has_gpu:
        profile.notes.append("the cluster has no GPU, so every time is a CPU's")
    return profile, plan


def measure(
    pipeline: Pipeline, workload: Workload, size: int, seconds: float, trains: bool
) -> Profile:
    """`seconds` is for each measurement. With `trains` it changes the pipeline's weights."""
    spec, first = pipeline.spec, workload.batches(size)[0]
    modules = with_shards_as_modules(spec).modules
    references = [*{e for module in modules for e in module.references}, *spec.outputs, *spec.loss]
    notes: list[str] = []

    def observe(run: Callable[[Batch], object]) -> tuple[Observation, Observation]:
        with observing(pipeline, references, counts_bytes=True) as counted:
            run(first)
        run(first)
        with observing(pipeline, references) as timed:
            timed.batches = workload.run_one_by_one(run, size, seconds)
        return counted, timed

    rate = workload.measure_rate(pipeline, size, seconds, workload.rate)
    counted, timed = observe(lambda batch: pipeline.submit(batch).result())
    trained = Observation()
    if trains:
        try:
            in_training, trained = observe(pipeline.train_step)
            counted.modules += in_training.modules
        except UserError as error:
            notes.append(f"training was not measured, as {error}")
    values = {name: size_in_bytes(value) for name, value in first.items()}
    values |= {k: v for _, totals in counted.modules for k, v in totals.value_bytes.items()}
    stages = _stages(pipeline, timed)
    return Profile(
        pipeline=spec.name,
        digest=digest_of(spec),
        batch_size=size,
        rows_per_second=rate,
        modules=list(_modules(pipeline, counted, timed, trained)),
        stages=stages,
        crossings=list(_crossings(pipeline, values, timed, trained)),
        pace=_pace(stages),
        value_bytes=values,
        notes=notes,
    )


def _modules(
    pipeline: Pipeline, counted: Observation, timed: Observation, trained: Observation
) -> Iterator[ModuleProfile]:
    held: defaultdict[str, Counter[str]] = defaultdict(Counter)
    firsts = [replicas[0] for replicas in pipeline.driver.replicas]
    for of_worker in pipeline.driver.call_each(firsts, count_held_bytes):
        for name, sizes in of_worker.items():
            held[whole_name(name)] += sizes
    peaks: Counter[str] = Counter()
    for name, totals in counted.modules:
        peaks[name] = max(peaks[name], totals.activation_bytes)
    activations: Counter[str] = Counter()
    for name, peak in peaks.items():
        activations[whole_name(name)] += peak
    # A module that only the loss needs has run in training alone.
    forward = _mean_seconds(trained, False) | _mean_seconds(timed, False)
    both, devices = _mean_seconds(trained, True), _devices(pipeline)
    for module in pipeline.spec.modules:
        name, kind = module.name, devices[module.worker].partition(":")[0]
        yield ModuleProfile(
            name,
            seconds={kind: forward[name]} if name in forward else {},
            training_seconds={kind: both[name]} if name in both else {},
            weight_bytes=held[name]["weights"],
            gradient_bytes=held[name]["gradients"] if name in both else 0,
            optimizer_bytes=held[name]["optimizer"],
            activation_bytes=activations[name],
        )


def _mean_seconds(seen: Observation, with_backward: bool) -> dict[str, float]:
    """For one batch, by module, with a table's shards added up."""
    calls: Counter[str] = Counter()
    for name, totals in seen.modules:
        calls[name] += totals.calls
    means: defaultdict[str, float] = defaultdict(float)
    for name, totals in seen.modules:
        seconds = totals.seconds + totals.backward_seconds * with_backward
        means[whole_name(name)] += seconds / max(calls[name], 1)
    return dict(means)


def _devices(pipeline: Pipeline) -> dict[str, str]:
    """Where each worker really computes."""
    return {each["name"]: each["device"] for each in pipeline.workers()}


def _stages(pipeline: Pipeline, timed: Observation) -> list[StageProfile]:
    devices, plan = _devices(pipeline), pipeline.plan
    replicas = {worker.name: len(worker.replicas) for worker in plan.workers}
    return [
        StageProfile(
            stage.index,
            stage.worker,
            devices[stage.worker],
            replicas[stage.worker],
            list(stage.modules),
            timed.stages[stage.index] / timed.batches,
        )
        for stage in plan.stages
    ]


def _pace(stages: list[StageProfile]) -> StageProfile:
    loads: defaultdict[str, float] = defaultdict(float)
    for stage in stages:
        loads[stage.worker] += stage.seconds / stage.replicas
    return max(stages, key=lambda stage: (loads[stage.worker], stage.seconds))


def _crossings(
    pipeline: Pipeline, values: dict[str, int], timed: Observation, trained: Observation
) -> Iterator[CrossingProfile]:
    """One that only the loss needs is timed in training. One that nothing needs is left out."""
    spec, plan = pipeline.spec, pipeline.plan
    seconds = _send_seconds(pipeline, tuple(spec.loss), values, trained) if trained.batches else {}
    seconds |= _send_seconds(pipeline, tuple(spec.outputs), values, timed)
    for each in plan.crossings:
        if (key := (each.value, each.source, each.target)) in seconds:
            yield CrossingProfile(*key, each.link, values.get(each.value, 0), seconds[key])


def _send_seconds(
    pipeline: Pipeline, wanted: tuple[str, ...], values: dict[str, int], seen: Observation
) -> dict[tuple[str, int, int], float]:
    """Values between the same two workers share their link's time, by their bytes."""
    plan = pipeline.plan
    ends = {stage.index: stage.worker for stage in plan.stages} | {CALLER: CALLER_ADDRESS}
    weights: defaultdict[tuple[str, str], dict[tuple[str, int, int], int]] = defaultdict(dict)
    for edge in (e for each in wire(pipeline.spec, plan, wanted).values() for e in each.incoming):
        link = ends[edge.source], ends[edge.target]
        weights[link] |= {
            (e, edge.source, edge.target): values.get(e, 0) + 1 for e in edge.references
        }
    return {
        key: seen.links[link] / seen.batches * weight / sum(on_link.values())
        for link, on_link in weights.items()
        for key, weight in on_link.items()
    }


def _other_placements(spec: PipelineSpec, profile: Profile) -> Iterator[tuple[str, PipelineSpec]]:
    """All on the CPU; and on a GPU, as many as can go there of those that it has not yet timed."""
    for kind, device in (("cpu", "cpu"), ("cuda", AUTO)):
        untimed = {e.name for e in profile.modules if e.seconds and kind not in e.seconds}
        modules = [
            each.model_copy(update={"device": device, "worker": auto_worker(each.name)})
            if device == AUTO and each.name in untimed and not each.device_map
            else each.model_copy(update={"device": "cpu", "worker": "cpu", "device_map": None})
            for each in spec.modules
        ]
        if untimed:
            yield kind, spec.model_copy(update={"modules": modules, "workers": {}})


def _add_times(profile: Profile, other: Profile) -> None:
    for known, new in zip(profile.modules, other.modules, strict=True):
        known.seconds = new.seconds | known.seconds
        known.training_seconds = new.training_seconds | known.training_seconds
