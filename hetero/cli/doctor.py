"""`hetero doctor`."""

import platform
import shutil
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from typer import Exit, echo, style

from hetero import __version__
from hetero.cli import options
from hetero.errors import HeteroError, summarize

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from hetero.scheduler.plan import Node

_REQUIRED = ("torch", "ray", "pydantic", "starlette", "pyarrow")
_OPTIONAL = {"cuda-bindings": "cuda", "transformers": "hf"}  # with their extra
_COLORS = {"ok": "green", "note": "yellow", "FAIL": "red"}


class _Report:
    """Prints each finding as it is made, since some take seconds."""

    def __init__(self) -> None:
        self.has_failed = False

    def add(self, verdict: str, subject: str, finding: str) -> None:
        self.has_failed |= verdict == "FAIL"
        echo(f"{style(f'{verdict:<4}', fg=_COLORS[verdict])}  {subject:<14} {finding}")

    def attempt(
        self, subject: str, check: Callable[[], str | None], otherwise: str = "FAIL"
    ) -> None:
        """Any failure is a finding, so that the checks after it still run."""
        try:
            finding = check()
        except Exception as error:
            cause = str(error) if isinstance(error, HeteroError) else summarize(error)
            self.add(otherwise, subject, cause)
        else:
            if finding is not None:
                self.add("ok", subject, finding)


def doctor(address: options.Address = None) -> None:
    """Check the installed versions, Ray, each GPU and the L1 kernel. Exits with 1 on a failure."""
    report = _Report()
    _check_versions(report)
    report.attempt("GPUs", partial(_check_this_machine, report))
    report.attempt("cluster", partial(_check_cluster, report, address))
    if report.has_failed:
        raise Exit(1)


def _check_versions(report: _Report) -> None:
    report.add("ok", "hetero", __version__)
    report.add("ok", "python", f"{platform.python_version()} on {platform.platform()}")
    for package in (*_REQUIRED, *_OPTIONAL):
        try:
            report.add("ok", package, metadata.version(package))
        except metadata.PackageNotFoundError:
            advice = f"run: pip install {package}"
            if package in _OPTIONAL:
                report.add(
                    "note", package, f"missing; for the [{_OPTIONAL[package]}] extra, {advice}"
                )
            else:
                report.add("FAIL", package, f"missing; {advice}")


def _check_this_machine(report: _Report) -> None:
    import torch

    from hetero.kernels import l1_cost

    report.attempt("L1 on cpu", partial(_check_values, l1_cost, "cpu"))
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            report.attempt(f"L1 on cuda:{index}", partial(_check_gpu, index))
        return
    if torch.version.cuda is None:
        cause, fix = "this torch is a CPU build", "install a CUDA build of torch (see pytorch.org)"
    else:
        cause = f"torch, built for CUDA {torch.version.cuda}, finds no GPU"
        fix = "install an NVIDIA driver for that version, and check CUDA_VISIBLE_DEVICES"
    # Having no GPU is no fault, but having one that cannot be used is.
    verdict = "FAIL" if shutil.which("nvidia-smi") else "note"
    report.add(verdict, "GPUs", f"none, as {cause}; use `fallback: cpu`, or {fix}")
    report.attempt("L1 kernel", _compile_without_gpu, otherwise="note")


def _check_gpu(index: int) -> str:
    import torch

    from hetero.kernels import l1_cost, load_kernel
    from hetero.kernels.gpu import architecture_of

    load_kernel(f"cuda:{index}")
    finding = _check_values(l1_cost, f"cuda:{index}")
    return f"{torch.cuda.get_device_name(index)} ({architecture_of(index)}): {finding}"


def _compile_without_gpu() -> str:
    from hetero.kernels.compiler import compile_kernel

    compile_kernel("sm_90")
    return "compiles for sm_90; not run, as there is no GPU"


def _check_values(cost_of: Callable[["Tensor"], "Tensor"], device: str) -> str:
    from hetero.kernels.checking import check_against_float64

    return f"matches float64 to {check_against_float64(cost_of, device):.0e} in all four types"


def _check_cluster(report: _Report, address: str | None) -> None:
    from hetero.actors.cluster import connect

    with connect(address) as connection:
        nodes = connection.resources().nodes
        kind = "an embedded Ray starts" if connection.is_embedded else "Ray answers"
        report.add("ok", "cluster", f"{kind}, with {len(nodes)} node(s)")
        for node in nodes:
            report.add("ok", "node", _describe(node))
        # An embedded Ray's GPUs are this machine's, which have been checked.
        free_gpus = 0 if connection.is_embedded else sum(int(node.free_gpus) for node in nodes)
        if free_gpus:
            report.attempt("cluster GPUs", partial(_check_cluster_gpus, report, free_gpus))


def _describe(node: "Node") -> str:
    return (
        f"{node.host}: {node.free_cpus:g} of {node.cpus:g} CPUs and "
        f"{node.free_gpus:g} of {node.gpus:g} GPUs free"
    )


def _check_cluster_gpus(report: _Report, count: int) -> None:
    """Runs the kernel on each idle GPU of the cluster, as a pipeline would."""
    from hetero.pipeline.pipeline import Pipeline

    with Pipeline(_a_cost_for_each_type_and_gpu(count)) as pipeline:

        def cost_on(worker: str, x: "Tensor") -> "Tensor":
            return pipeline(x=x.double())[_module_name(worker, x.dtype)]

        for worker in pipeline.workers():
            subject = f"L1 on {worker['name']} of node {worker['node'][:8]}"
            report.attempt(subject, partial(_check_values, partial(cost_on, worker["name"]), "cpu"))


def _a_cost_for_each_type_and_gpu(count: int) -> dict[str, Any]:
    from hetero.adapters.types import dtype_name
    from hetero.kernels.types import COST_TYPES

    workers = [f"gpu{index}" for index in range(count)]
    modules = [
        {
            "name": _module_name(worker, dtype),
            "type": "L1Cost",
            "inputs": ["x"],
            "device": f"cuda:{index}",
            "worker": worker,
            "dtype": dtype_name(dtype),
        }
        for index, worker in enumerate(workers)
        for dtype in COST_TYPES
    ]
    return {
        "name": "doctor",
        "inputs": {"x": {"dtype": "float64"}},
        "modules": modules,
        "workers": {worker: {"gpus": 1} for worker in workers},
        "outputs": [module["name"] for module in modules],
    }


def _module_name(worker: str, dtype: "torch.dtype") -> str:
    from hetero.adapters.types import dtype_name

    return f"{worker}_{dtype_name(dtype)}"
