"""Run one PyTorch model across CPUs and GPUs.

Names are imported on first use, so `import hetero` is quick, and the one-process adapters load
with torch alone installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hetero.errors import HeteroError

if TYPE_CHECKING:
    from hetero.adapters import (
        CudaAdapter,
        DontCast,
        apply_,
        const,
        convert,
        exec_via_cpu,
        type_name,
    )
    from hetero.client import Client
    from hetero.kernels import L1Cost, L1Penalty, l1_cost, l1_cost_and_grad
    from hetero.optim.optimizer import Optimizer
    from hetero.pipeline.pipeline import Pipeline
    from hetero.pipeline.planning import plan
    from hetero.spec import PipelineSpec
    from hetero.split.calling.proxies import close
    from hetero.split.splitting import auto_device_map, distribute, gather, remote, workers

__version__ = "0.1.0"

__all__ = [
    "Client",
    "CudaAdapter",
    "DontCast",
    "HeteroError",
    "L1Cost",
    "L1Penalty",
    "Optimizer",
    "Pipeline",
    "PipelineSpec",
    "apply_",
    "auto_device_map",
    "close",
    "const",
    "convert",
    "distribute",
    "exec_via_cpu",
    "gather",
    "l1_cost",
    "l1_cost_and_grad",
    "plan",
    "remote",
    "type_name",
    "workers",
]

_HOMES = {
    "adapters": "CudaAdapter DontCast apply_ const convert exec_via_cpu type_name",
    "client": "Client",
    "pipeline.pipeline": "Pipeline",
    "pipeline.planning": "plan",
    "optim.optimizer": "Optimizer",
    "kernels": "L1Cost L1Penalty l1_cost l1_cost_and_grad",
    "spec": "PipelineSpec",
    "split.calling.proxies": "close",
    "split.splitting": "auto_device_map distribute gather remote workers",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(import_module(f"hetero.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'hetero' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
