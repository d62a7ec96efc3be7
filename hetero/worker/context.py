"""What all the parts of one worker share."""

from dataclasses import dataclass, field
from typing import Any

import torch

from hetero.transport.transport import Transport
from hetero.worker.weights import Weights


@dataclass
class WorkerContext:
    name: str
    replica: int
    transport: Transport
    device: torch.device
    weights: Weights = field(default_factory=Weights)
    held: dict[int, Any] = field(default_factory=dict)
    """Values kept for the caller, by handle, until it sends a `Release`.

    Activations have the id of their run. Handles that the worker makes itself are negative.
    """

    def synchronize(self) -> None:
        """Wait for the device, so that its errors are charged to the task that caused them."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
