"""The modules of a spec on the meta device: their sizes and shapes, with nothing allocated."""

import torch
from torch import nn

from hetero.modules.building import construct
from hetero.modules.catalogue import is_pretrained, resolve
from hetero.modules.optimizers import check_optimizer
from hetero.spec import PipelineSpec


class Blueprint:
    def __init__(self, spec: PipelineSpec) -> None:
        self.spec = spec
        self.modules: dict[str, nn.Module] = {}
        for module in spec.modules:
            factory = resolve(module)
            if not is_pretrained(module.type):
                with torch.device("meta"):
                    self.modules[module.name] = construct(module, factory, spec.dtype)

    @property
    def weight_bytes(self) -> int:
        return sum(
            tensor.nbytes
            for module in self.modules.values()
            for tensor in (*module.parameters(), *module.buffers())
        )

    def check(self) -> None:
        if self.spec.optimizer:
            check_optimizer(self.spec.optimizer)
