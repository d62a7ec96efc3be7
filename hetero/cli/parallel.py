"""`hetero run --parallel`, and going on without it from where such a job stopped."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hetero.cli.loading import local_copy, locate, start_pipeline, tell
from hetero.cli.progress import showing_rows, telling_how_far
from hetero.data.stores import Url, store_variables
from hetero.errors import SpecError
from hetero.jobs.parallel_job import OwnRunner, ParallelJob, Runners
from hetero.jobs.run_job import JobOptions
from hetero.pipeline.pipeline import Pipeline
from hetero.scheduler import fallback_notes
from hetero.spec import PipelineSpec


def check_parallel(count: int | None, in_parts: bool, in_process: bool, trace: Path | None) -> None:
    if count is not None and not in_parts:
        raise SpecError(
            "with --parallel each pipeline writes its own parts; give an --output that is a "
            "folder, with a slash at its end, such as results/"
        )
    if (count or 1) > 1 and (in_process or trace):
        flag = "--in-process" if in_process else "--trace"
        raise SpecError(f"{flag} is for one pipeline; leave out either it or --parallel {count}")


def run_in_parallel(
    spec: PipelineSpec,
    options: JobOptions,
    count: int | None,
    weights: str | None,
    keywords: dict[str, Any],
) -> bytes:
    """Gives what to print. `weights` is the flag, and `keywords` are a pipeline's."""
    job = ParallelJob(spec, options, count or 1)
    with contextlib.ExitStack() as stack:
        runners: Runners = OwnRunner()
        start, files = partial(start_pipeline, spec, **keywords), []
        if count is not None and not (keywords["in_process"] or keywords["trace"]):
            from hetero.jobs.placing import Placing  # which imports Ray

            url = weights if weights and isinstance(locate(weights), Url) else None
            has_url = url or any(isinstance(p, Url) for p in (options.data, job.output.location))
            waits = {name: keywords[name] for name in ("timeout", "wait_for_nodes")}
            placing = Placing(spec, count, keywords["address"])
            pool = placing.pool(store_variables() if has_url else {}, **waits)
            runners = stack.enter_context(pool)
            for note in fallback_notes(placing.plan.workers):
                tell(f"note: {note}")
            start = partial(_start_on_a_node, placing.spec, url, waits)
            files = [Path(spec.weights)] if spec.weights and not url else []
        stack.enter_context(job.opened(runners, start, files))
        if len(job.shares) < (count or 1):
            tell(
                f"note: only {len(job.shares)} pipeline(s) will run, as the data comes in no more "
                "shares; to use more, save it as more files, or as Parquet with more row groups"
            )
        with telling_how_far(job):
            with showing_rows(job, lambda _: job.pace) as show:
                job.compute(show)
            job.publish()
    return job.printed()


def _start_on_a_node(spec: PipelineSpec, weights: str | None, keywords: dict[str, Any]) -> Pipeline:
    """Weights in a store are fetched there."""
    torch.set_num_threads(1)  # it only moves rows, and its idle threads would spin
    if weights is not None:
        spec = spec.model_copy(update={"weights": str(local_copy(weights))})
    return Pipeline(spec, **keywords)
