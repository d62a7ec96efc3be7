"""What all the parts of one worker share."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from hetero.errors import ResourceError
from hetero.transport.direct_copies import DirectCopies
from hetero.transport.messages import RunMeta
from hetero.transport.transport import Transport
from hetero.transport.values import FlatValue
from hetero.worker.replicas.member import Member
from hetero.worker.state.weights import Weights
from hetero.worker.tasks.overlap import Overlap
from hetero.worker.threads.choosing import Threads
from hetero.worker.torch_settings import TorchSettings


@dataclass
class WorkerContext:
    name: str
    replica: int
    transport: Transport
    device: torch.device
    direct_copies: DirectCopies | None = None
    weights: Weights = field(default_factory=Weights)
    settings: TorchSettings = field(default_factory=TorchSettings)
    threads: Threads | None = None
    is_in_process: bool = False  # in the caller's, where it has no thread of its own
    host: str = "127.0.0.1"  # its node's address, at which the other replicas reach it
    overlap: Overlap = field(default_factory=Overlap)
    called_for: RunMeta | None = None  # the run, while it does a call from another worker's stage
    tell_of_compiling: Callable[[bool], None] = lambda is_compiling: None
    check_in: Callable[[int], bool] = lambda run: False  # the worker's
    compiled_neighbours: int = 0  # if it has compiled modules: the node's actors that do
    optimizer_steps: int = 0  # of `hetero.Optimizer`s, which may leave weights' versions alone
    held: dict[int, Any] = field(default_factory=dict)
    """Values kept for the caller, by handle, until it sends a `Release`.

    Activations have the id of their run. Handles that the worker makes itself are negative.
    """

    def __post_init__(self) -> None:
        self.is_on_gpu = self.device.type != "cpu"
        self.transport.downloader = self.direct_copies
        may_wait = not self.is_in_process
        self.member = Member(self.weights, self.replica, self.host, self.device, may_wait)

    def choose_threads(self, is_inference: bool, at_once: int = 0) -> None:
        """Call it before a task computes, with the arguments of `Threads.choose`."""
        if self.called_for is not None:
            at_once = int(self.called_for.takes_turns)
        if is_inference and self.compiled_neighbours:  # torch compiles for one number of threads
            is_inference, at_once = False, self.compiled_neighbours
        if self.threads is not None:
            self.threads.choose(is_inference, at_once)

    def upload(self, payloads: Iterable[FlatValue], upcoming: Iterable[FlatValue] = ()) -> None:
        """Call it before a task reads its payloads. The `upcoming` ones cross while it computes.

        Without direct copies it does nothing, and the task converts its tensors as it reads them.
        """
        if self.direct_copies is not None:
            for payload in payloads:
                self.direct_copies.finish_upload(payload)
            with contextlib.suppress(RuntimeError, ResourceError):  # their own task will meet it
                for payload in upcoming:
                    self.direct_copies.start_upload(payload)

    def synchronize(self) -> None:
        """Wait for the device, so that its errors are charged to the task that caused them."""
        if self.direct_copies is not None:
            self.direct_copies.wait_for_compute()
        elif self.is_on_gpu and self.member.has_group:  # a collective may be waiting for the others
            torch.cuda.current_stream(self.device).synchronize()
        elif self.is_on_gpu:
            torch.cuda.synchronize(self.device)
