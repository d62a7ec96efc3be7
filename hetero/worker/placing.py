"""Puts modules where their worker computes: on its device, but for their host parts."""

from collections.abc import Collection

from torch import nn

from hetero.adapters.host import keep_on_host
from hetero.modules.experts.implementation import lay_out_for_cpu, use_cpu_kernels
from hetero.worker.context import WorkerContext
from hetero.worker.gpu_modules import prepare_for_gpu


def put_on_device(model: nn.Module, on_host: Collection[nn.Module], context: WorkerContext) -> None:
    adapt_host_parts(on_host, context)
    model.to(context.device)
    if context.is_on_gpu:
        prepare_for_gpu([model], context.device)
    use_cpu_kernels([model])
    lay_out_for_cpu(model.modules())


def adapt_host_parts(parts: Collection[nn.Module], context: WorkerContext) -> None:
    """On a CPU worker they are like any other."""
    if parts and context.is_on_gpu:
        for part in parts:
            keep_on_host(part, context.device)
        if context.threads is not None:
            context.threads.note_host_parts()
