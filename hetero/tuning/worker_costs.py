"""Measures what `prediction.py` needs to know of a running pipeline."""

from collections import defaultdict
from itertools import chain

from hetero.data.batches import Batch
from hetero.pipeline.pipeline import Pipeline
from hetero.scheduler import Plan, Resources
from hetero.scheduler.plan import Worker
from hetero.scheduler.shards import whole_name
from hetero.tuning.observing import Observation, observing
from hetero.tuning.prediction import Costs, Seconds, Sizing, WorkerCost
from hetero.tuning.profiler import read_usage
from hetero.tuning.workload import Workload

# Beyond one for each core, replicas help only a worker that waits, as for a service or a disk.
_REPLICAS_FOR_A_CORE = 4


def measure_costs(
    pipeline: Pipeline, workload: Workload, size: int, seconds: float, resources: Resources
) -> tuple[Costs, int]:
    """Also gives the bytes of memory that its workers have or could still take."""
    plan, driver = pipeline.plan, pipeline.driver
    usages = driver.call_each(chain(*driver.replicas), read_usage)
    nodes = {replica.node for worker in plan.workers for replica in worker.replicas}
    cpus = max(node.cpus for node in resources.nodes if node.id in nodes)
    cores = max(min(int(cpus), usages[0].cores), 1)

    def run(batch: Batch) -> None:
        pipeline.submit(batch).result()

    def observe(threads: int) -> Observation:
        with observing(pipeline, threads=threads) as seen:
            seen.batches = workload.run_one_by_one(run, size, seconds)
        return seen

    alone = observe(1)
    with_all = observe(cores) if cores > 1 else alone
    workers = {
        name: WorkerCost(
            _seconds_of(members, alone),
            _seconds_of(members, with_all),
            _most_replicas(pipeline, members, cores, resources),
            actors=len(members),
            resident_bytes=sum(alone.usages[each.name].resident_bytes for each in members),
        )
        for name, members in _by_setting(plan).items()
    }
    memory = usages[0].available_bytes + sum(usage.resident_bytes for usage in usages)
    return Costs(workers, alone.caller_cpu / alone.batches, cores), memory


def sizings_of(plan: Plan) -> dict[str, Sizing]:
    firsts = {name: members[0].replicas for name, members in _by_setting(plan).items()}
    return {
        name: Sizing(len(replicas), replicas[0].threads if replicas[0].has_declared_cpus else None)
        for name, replicas in firsts.items()
    }


def _by_setting(plan: Plan) -> dict[str, list[Worker]]:
    """The workers whose replicas each entry of a spec's `workers` sets."""
    members = defaultdict(list)
    for worker in plan.workers:
        members[worker.part_of or whole_name(worker.name)].append(worker)
    return members


def _seconds_of(members: list[Worker], seen: Observation) -> Seconds:
    uses = [seen.workers[each.name] for each in members]
    busy = max(max(use.working - use.queued, use.thread_cpu) for use in uses)
    return Seconds(busy / seen.batches, sum(use.process_cpu for use in uses) / seen.batches)


def _most_replicas(
    pipeline: Pipeline, members: list[Worker], cores: int, resources: Resources
) -> int:
    optimizer = pipeline.spec.optimizer
    if optimizer is not None and optimizer.update_during_backward:
        return 1
    if all(each.declared_device == "cpu" for each in members):
        return _REPLICAS_FOR_A_CORE * cores
    in_use = {worker.declared_device for worker in pipeline.plan.workers} - {"cpu"}
    return max(int(sum(node.gpus for node in resources.nodes)) // len(in_use), 1)
