"""What each module of a spec needs, and what that comes to for each worker."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from hetero.scheduler.profile import ModuleProfile, Profile
from hetero.spec import PipelineSpec

_GPU_SPEEDUP = 20  # where only one kind of device was timed


@dataclass(frozen=True)
class Footprint:
    """Times and activations are for one batch. A shared weight counts for its first holder."""

    weight_bytes: int = 0
    training_bytes: int = 0  # gradients and the optimizer's state
    activation_bytes: int = 0
    cpu_seconds: float = 0.0
    gpu_seconds: float = 0.0
    is_known: bool = True  # whether its weights could be counted
    needs_cpu: str | None = None  # the reason
    part_bytes: Mapping[str, int] = field(default_factory=dict)  # by device, under a `device_map`

    @property
    def lasting_bytes(self) -> int:
        """What its own worker holds, whatever the batch."""
        return self.weight_bytes + self.training_bytes - sum(self.part_bytes.values())


@dataclass(frozen=True)
class Footprints:
    modules: Mapping[str, Footprint]
    value_bytes: Mapping[str, int]  # for one batch, by reference, where known
    rows: int  # of the batch whose activations are counted
    shared_weights: Sequence[tuple[str, str]] = ()  # pairs of modules
    crossing_seconds: Mapping[str, float] = field(default_factory=dict)  # by reference
    is_measured: bool = False

    def with_profile(self, profile: Profile, least_rows: int) -> "Footprints":
        """Activations grow in proportion, if the profile's batch had fewer rows."""
        measured = {module.name: module for module in profile.modules}
        rows = max(profile.batch_size, least_rows)
        return replace(
            self,
            modules={
                name: _measured(estimate, measured[name], rows / profile.batch_size)
                for name, estimate in self.modules.items()
            },
            rows=rows,
            value_bytes=profile.value_bytes,
            # The receiver takes about as long as the sender.
            crossing_seconds={
                crossing.value: 2 * crossing.seconds
                for crossing in profile.crossings
                if crossing.link
            },
            is_measured=True,
        )

    def by_worker(self, spec: PipelineSpec) -> dict[str, Counter[str]]:
        """The lasting bytes of one replica, by module."""
        held: dict[str, Counter[str]] = {}
        for module in spec.modules:
            own = self.modules[module.name]
            held.setdefault(module.worker, Counter())[module.name] = own.lasting_bytes
            for device, worker in module.part_workers.items():
                held[worker] = Counter({module.name: own.part_bytes.get(device, 0)})
        return held


def _measured(estimate: Footprint, measured: ModuleProfile, growth: float) -> Footprint:
    seconds = measured.training_seconds or measured.seconds
    on_cpu = seconds.get("cpu", seconds.get("cuda", 0.0) * _GPU_SPEEDUP)
    training_bytes = measured.gradient_bytes + measured.optimizer_bytes
    return replace(
        estimate,
        weight_bytes=estimate.weight_bytes if estimate.is_known else measured.weight_bytes,
        training_bytes=max(estimate.training_bytes, training_bytes),
        activation_bytes=round(measured.activation_bytes * growth),
        cpu_seconds=on_cpu,
        gpu_seconds=seconds.get("cuda", on_cpu / _GPU_SPEEDUP),
        is_known=True,
    )
