"""The CPU and GPU Ray actors: a process around one worker.

Nothing here imports torch at the top, because the environment must be set before torch loads.
"""

import gc
import os
import pickle
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psutil
import ray

from hetero.actors.allocator import tune_allocator
from hetero.errors import HeteroError, PlacementError, SpecError, summarize
from hetero.transport.meter import Meter, Reading
from hetero.worker.threads.cores import ThreadPlan, count_cores

if TYPE_CHECKING:
    import torch

    from hetero.actors.ray_link import QueuedFrame
    from hetero.transport.frames import Frame
    from hetero.transport.transport import Endpoint

POLL_SECONDS = 3.0  # a death shows at once; this only bounds how late a hang is noticed
# An idle OpenMP thread then spins for about a millisecond: enough to bridge two operators. With the
# default it would keep a core from the next worker for ten.
_SPIN_COUNT = "40000"
_SHORT_SPIN_COUNT = "4000"  # where a call to the next worker takes only a millisecond or two
_TOTALS_SECONDS = 1.0  # between a meter's totals, where polls come far more often

# Calls outside these groups run one at a time and in order, which `deliver` relies on.
CONCURRENCY_GROUPS = {"poll": 1, "report": 1}


@dataclass(frozen=True)
class ActorConfig:
    """How to set up an actor's process."""

    name: str  # of the worker
    address: str
    replica: int
    threads: ThreadPlan
    secret: bytes
    environment: dict[str, str]
    import_paths: list[str]
    may_fall_back: bool
    traces: bool
    copies_directly: bool


@dataclass(frozen=True)
class Started:
    pid: int
    born: float  # tells this process from a later one with the same id
    device: str
    endpoint: "Endpoint"


class CpuActor:
    def __init__(self, config: ActorConfig) -> None:
        self._config = config
        self._meter = Meter(config.traces)
        self._totals_due = 0.0
        self._is_compiling = False
        os.environ.update(config.environment)
        tune_allocator()
        self._cores = count_cores()
        os.environ["OMP_NUM_THREADS"] = str(config.threads.fixed(self._cores))
        os.environ.setdefault("RAYON_NUM_THREADS", os.environ["OMP_NUM_THREADS"])  # tokenizers
        spins = _SHORT_SPIN_COUNT if config.threads.hands_over else _SPIN_COUNT
        os.environ.setdefault("GOMP_SPINCOUNT", spins)
        sys.path += [path for path in config.import_paths if path not in sys.path]
        sys.stdout = sys.stderr  # Ray copies both to the caller, whose stdout is for results

    def start(self, set_up: bytes) -> "Started | HeteroError":
        """Build the worker and start its thread. Ray would wrap a raised error, so it returns."""
        gc.disable()  # imports make a million lasting objects, which each collection would walk
        try:
            device = self._take_device()
            self._build(set_up, device)
        except HeteroError as error:
            from hetero.worker.failures import users_traceback

            return error.with_notes(users_traceback(error, self._config.address))
        except Exception as error:
            return SpecError(f"worker '{self._config.address}' could not start: {summarize(error)}")
        finally:
            gc.freeze()
            gc.enable()
        threading.Thread(target=self._compute, name="hetero-compute", daemon=True).start()
        born = psutil.Process().create_time()
        return Started(os.getpid(), born, device.type, self._transport.endpoint)

    def link(self, peers: dict[str, Any]) -> None:
        """A peer is an `Endpoint`, an actor's handle, or None for a caller that polls."""
        from hetero.actors.ray_link import RayLink
        from hetero.transport.transport import Endpoint

        transport = self._transport
        for address, peer in peers.items():
            if not isinstance(peer, Endpoint):
                peer = self._mailbox if peer is None else RayLink(peer, transport.deliver)
            transport.link(address, peer)

    def deliver(self, frame: "Frame") -> None:
        """The receiving end of the Ray link."""
        self._transport.deliver(self._read(frame))

    @ray.method(concurrency_group="poll")
    def poll(self) -> tuple[list["QueuedFrame"], float, bool, Reading | None]:
        """Frames for the caller, the age of the task in hand, and whether that is compiling.

        It doubles as a heartbeat, and brings the meter's totals, so that they outlive this process.
        """
        frames, totals = self._mailbox.collect(POLL_SECONDS), None
        if time.monotonic() >= self._totals_due:
            self._totals_due, totals = time.monotonic() + _TOTALS_SECONDS, self._meter.totals()
        return frames, self._worker.busy_seconds, self._is_compiling, totals

    @ray.method(concurrency_group="report")
    def report(self) -> Reading:
        reading = self._meter.read()
        reading.memory = psutil.Process().memory_info().rss
        return reading

    def _take_device(self) -> "torch.device":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves a node's GPUs visible to all
        import torch

        return torch.device("cpu")

    def _build(self, set_up: bytes, device: "torch.device") -> None:
        import torch

        from hetero.actors.ray_link import Mailbox
        from hetero.transport.direct_copies import DirectCopies
        from hetero.transport.frames import read
        from hetero.transport.transport import Transport
        from hetero.worker.context import WorkerContext
        from hetero.worker.threads.choosing import adaptive_threads
        from hetero.worker.worker import Worker

        config = self._config
        torch.set_num_threads(config.threads.fixed(self._cores))
        self._mailbox, self._read = Mailbox(), read
        self._transport = Transport(config.address, config.secret, self._meter)
        copies = None
        if config.copies_directly and device.type == "cuda":
            copies = DirectCopies(device)
            copies.check()
        host = ray.util.get_node_ip_address()
        context = WorkerContext(
            config.name, config.replica, self._transport, device, copies, host=host
        )
        context.threads = adaptive_threads(config.threads, self._cores, context.is_on_gpu)
        context.tell_of_compiling = self._tell_of_compiling
        self._worker = Worker(context)
        if (function := pickle.loads(set_up)) is not None:
            function(self._worker)

    def _tell_of_compiling(self, is_compiling: bool) -> None:
        self._is_compiling = is_compiling
        self._mailbox.wake()

    def _compute(self) -> None:
        try:
            self._worker.serve()
        except BaseException:
            traceback.print_exc()
        os._exit(1)  # a worker without its thread must look dead, not idle


class GpuActor(CpuActor):
    """Adds CUDA."""

    def _take_device(self) -> "torch.device":
        import torch

        if torch.cuda.is_available():
            return torch.device("cuda", 0)  # Ray shows an actor only the GPU that it was given
        if self._config.may_fall_back:
            return torch.device("cpu")
        raise PlacementError(
            f"worker '{self._config.address}' was given a GPU by Ray, but torch "
            f"{torch.__version__} finds none there; install a CUDA build and driver, or set "
            "`fallback: cpu`"
        )
