"""What kept a job from going faster."""

from hetero.pipeline.pipeline import Pipeline

_BUSY = 0.5  # a worker that computes for less of the time is waiting for the caller
_LEAST_SECONDS = 3.0  # in less, first calls and trials take much of the time


def what_set_the_pace(pipeline: Pipeline, seconds: float) -> str:
    plan, totals = pipeline.plan, pipeline.statistics().stages
    spent = {stage: totals[stage.index].seconds for stage in plan.stages if stage.index in totals}
    replicas = {worker.name: len(worker.replicas) for worker in plan.workers}
    busy = dict.fromkeys(replicas, 0.0)
    for stage, own in spent.items():
        busy[stage.worker] += own / replicas[stage.worker] / seconds
    worker, share = max(busy.items(), key=lambda item: item[1])
    stage = max((stage for stage in spent if stage.worker == worker), key=spent.__getitem__)
    named = f"stage {stage.index} ({', '.join(stage.modules)}) on worker '{worker}'"
    if share < _BUSY and seconds < _LEAST_SECONDS:
        return f"the job was too short to tell what set the pace; the slowest stage was {named}"
    if share < _BUSY:
        return (
            f"reading and storing rows set the pace; the slowest stage was {named}, busy "
            f"{share:.0%} of the time"
        )
    return f"{named} set the pace, busy {share:.0%} of the time"
