"""One contender of jobs.py. Usage: python -m peers.time_job RESULT_FILE WORK CONTENDER DATA

It hands in its rows a second, and a number that shows whether its answers are the others'.
"""

import csv
import io
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import hetero
from peers.process import hand_in

BATCH = 32
CORES = len(os.sched_getaffinity(0))
MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
SLEEPS = 0.01, 0.02, 0.01
Result = tuple[float, float]


class StandIn(nn.Module):
    """Takes time and no core, as a GPU does."""

    def forward(self, pixels: Tensor) -> Tensor:
        time.sleep(0.001 * len(pixels))
        return pixels[:, 0, 0, :4].clone()


class Sleep(nn.Module):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def forward(self, x: Tensor) -> Tensor:
        time.sleep(self.seconds)
        return x


class Spread(nn.Module):
    def forward(self, texts: list[str]) -> Tensor:
        return torch.tensor([len(text) for text in texts])[:, None] * torch.arange(128.0)


class Embedder:
    def __init__(self) -> None:
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
        self.model = transformers.AutoModel.from_pretrained(MINILM)

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> Tensor:
        options = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
        tokens = self.tokenizer(texts, **options)
        hidden = self.model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
        return nn.functional.normalize(hidden.sum(1))


class Decoder:
    def __init__(self) -> None:
        import transformers

        self.processor = transformers.AutoProcessor.from_pretrained(RESNET)

    def __call__(self, files: list[bytes]) -> Tensor:
        from PIL import Image

        pictures = [Image.open(io.BytesIO(each)).convert("RGB") for each in files]
        return self.processor(pictures, return_tensors="pt")["pixel_values"]


class RayStage:
    """Computes `value` from a column, and notes when it did."""

    def __init__(self, make: Callable[[], Any], column: str) -> None:
        torch.set_num_threads(1)
        self._compute, self._column = make(), column

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        given = batch[self._column]
        started = batch.get("started", np.full(len(given), time.time()))
        value = self._compute(list(given) if given.dtype.kind in "OU" else torch.from_numpy(given))
        return {
            "value": value.numpy(),
            "started": started,
            "ended": np.full(len(given), time.time()),
        }


def check_of(values: Any) -> float:
    return float(np.abs(np.asarray(values, np.float64)[:, :4]).sum())


def hetero_job(spec: Any, data: Path) -> Result:
    import pyarrow.parquet

    from hetero.data import TableOptions
    from hetero.jobs.job_output import JobOutput
    from hetero.jobs.run_job import JobOptions, RunJob

    pyarrow.array([0])  # its first array sets off a second's imports, which are start-up too
    with hetero.Pipeline(spec) as pipeline:
        started, output = time.perf_counter(), Path("out.parquet")
        options = JobOptions(data, JobOutput(output), BATCH, (), False, TableOptions())
        job = RunJob(pipeline.spec, options)
        with job.opened():
            job.compute(pipeline, lambda: None)
            job.publish()
        rate = job.done / (time.perf_counter() - started)
    return rate, check_of(pyarrow.parquet.read_table(output)[pipeline.spec.outputs[0]].to_pylist())


def ray_data(read: Callable[[Any], Any], *stages: tuple[Callable[[], Any], str, int]) -> Result:
    import ray

    from hetero.actors.cluster import connect

    os.environ["RAY_OVERRIDE_RESOURCES"] = f'{{"CPU": {4 * CORES}}}'
    # The embedded Ray gives its processes a home folder of their own.
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    with connect():
        ray.data.DataContext.get_current().wait_for_min_actors_s = 300
        dataset = read(ray.data)
        for make, column, actors in stages:
            pool = ray.data.ActorPoolStrategy(size=actors)
            arguments = {"fn_constructor_args": [make, column], "batch_size": BATCH, "num_cpus": 1}
            dataset = dataset.map_batches(RayStage, compute=pool, **arguments)
        rows = dataset.take_all()
    seconds = max(row["ended"] for row in rows) - min(row["started"] for row in rows)
    return len(rows) / seconds, check_of([row["value"] for row in rows])


def by_tokens(rows: list[str], embed: Embedder) -> list[str]:
    lengths = dict(zip(rows, map(len, embed.tokenizer(rows).input_ids), strict=True))
    return sorted(rows, key=lengths.__getitem__)


def texts(contender: str, data: Path) -> Result:
    if contender == "hetero":
        return hetero_job(Path(__file__).parents[2] / "examples/embed.yaml", data)
    with data.open(newline="") as file:
        rows = [row["text"] for row in csv.DictReader(file)]
    if contender == "ray-data-sorted":
        rows = by_tokens(rows, Embedder())
    if contender.startswith("ray-data"):
        items = [{"text": text} for text in rows]
        return ray_data(
            lambda ray: ray.from_items(items, override_num_blocks=32), (Embedder, "text", CORES)
        )
    embed, started = Embedder(), time.perf_counter()
    rows = by_tokens(rows, embed)
    vectors = torch.cat([embed(rows[at : at + BATCH]) for at in range(0, len(rows), BATCH)])
    return len(rows) / (time.perf_counter() - started), check_of(vectors)


def pictures(contender: str, data: Path) -> Result:
    if contender == "hetero":
        modules = [
            {"name": "pixels", "type": "hf.Processor", "args": {"name": RESNET}, "device": "cpu"},
            {
                "name": "model",
                "type": "peers.time_job:StandIn",
                "inputs": ["pixels.pixel_values"],
                "device": "cuda",
            },
        ]
        spec = {"name": "pictures", "fallback": "cpu", "inputs": {"file": {"dtype": "bytes"}}}
        return hetero_job(
            spec | {"modules": modules, "workers": {"cpu": {"replicas": CORES}}}, data
        )
    if contender == "ray-data":
        stages = (Decoder, "bytes", CORES), (StandIn, "value", 1)
        return ray_data(
            lambda ray: ray.read_binary_files(str(data), override_num_blocks=50), *stages
        )
    decode, model, paths = Decoder(), StandIn(), sorted(data.iterdir())
    loader = torch.utils.data.DataLoader(
        paths,
        BATCH,
        num_workers=CORES,
        collate_fn=lambda some: decode([e.read_bytes() for e in some]),
    )
    started = time.perf_counter()
    values = torch.cat([model(batch) for batch in loader])
    return len(paths) / (time.perf_counter() - started), check_of(values)


def sleeping(contender: str, _: Path, count: int = 300) -> Result:
    batches = [torch.ones(BATCH, 4)] * count
    modules = [
        {
            "name": f"s{at}",
            "worker": f"w{at}",
            "type": "peers.time_job:Sleep",
            "args": {"seconds": each},
        }
        for at, each in enumerate(SLEEPS)
    ]
    if contender == "hetero":
        with hetero.Pipeline(
            {"name": "sleeping", "inputs": {"x": {}}, "modules": modules}
        ) as pipeline:
            started = time.perf_counter()
            values = [each["s2"] for each in pipeline.map(batches)]
            seconds = time.perf_counter() - started
    else:
        started = time.perf_counter()
        values = list(map(Sleep(max(SLEEPS)), batches))
        seconds = time.perf_counter() - started
    return count * BATCH / seconds, check_of(torch.cat(values))


if __name__ == "__main__":
    result_file, work, contender, data = sys.argv[1:]
    run = {"texts": texts, "pictures": pictures, "sleeping": sleeping}[work]
    hand_in(Path(result_file), run(contender, Path(data)))
