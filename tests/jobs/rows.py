"""Modules for the tests of jobs, and a job in this process."""

import os
import time

import torch
from torch import nn

from hetero.data import TableOptions
from hetero.jobs.job_output import JobOutput
from hetero.jobs.run_job import JobOptions, RunJob


class Measure(nn.Linear):
    """From a text and two numbers to a score, the text in capitals, and its batch's padding."""

    def __init__(self, seconds=0.0):
        super().__init__(2, 1)
        self.seconds = seconds

    def forward(self, text, x):
        time.sleep(self.seconds * len(text))
        if "poison" in text:
            raise ValueError("a text is poison")
        if log := os.environ.get("BATCH_LOG"):
            with open(log, "a") as file:
                print(*map(len, text), file=file)
        lengths = torch.tensor([len(each) for each in text])
        return {"score": super().forward(x)[:, 0] + lengths, "loud": [e.upper() for e in text]}


class Sizes(nn.Module):
    def forward(self, files):
        return torch.tensor([len(each) for each in files])


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Total(nn.Module):
    def forward(self, x):
        return x.sum()


def spec_of(outputs=("m.score", "m.loud"), seconds=0.0):
    return {
        "name": "rows",
        "inputs": {
            "text": {"dtype": "string"},
            "x": {"shape": [-1, 2], "columns": ["a", "b"]},
            "file": {"dtype": "bytes"},
        },
        "modules": [
            {
                "name": "m",
                "type": f"{__name__}:Measure",
                "args": {"seconds": seconds},
                "inputs": ["text", "x"],
            },
            {"name": "size", "type": f"{__name__}:Sizes", "inputs": ["file"]},
            {"name": "echo", "type": "Identity", "inputs": ["file"]},
            {"name": "centred", "type": f"{__name__}:Centre", "inputs": ["x"]},
            {"name": "total", "type": f"{__name__}:Total", "inputs": ["x"]},
            {"name": "cost", "type": "L1Cost", "inputs": ["x"]},
        ],
        "outputs": list(outputs),
    }


def run_job(pipeline, data, output, keep=(), skip=False, size=4, after_batch=lambda: None, **more):
    output = JobOutput(output, more.pop("in_parts", False))
    options = JobOptions(data, output, size, keep, skip, more.pop("table", TableOptions()), **more)
    job = RunJob(pipeline.spec, options)
    with job.opened():
        job.compute(pipeline, after_batch)
        job.publish()
    return job.summary()
