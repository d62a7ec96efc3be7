"""What each module of a spec needs, and what that comes to for each worker."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hetero.scheduler.auto_parts import Piece
from hetero.scheduler.profile import ModuleProfile, Profile
from hetero.spec import PipelineSpec
from hetero.spec.device_maps import Whereabouts, whereabouts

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
    cache_bytes: int = 0  # for generation
    # Only with a `device_map`:
    submodule_bytes: Mapping[str, int] = field(default_factory=dict)  # without their children
    pieces: Sequence[Piece] = ()

    @property
    def lasting_bytes(self) -> int:
        """What it holds, whatever the batch."""
        return self.weight_bytes + self.training_bytes + self.cache_bytes

    def divided(self, places: Mapping[str, str]) -> Counter[Whereabouts]:
        """Its lasting bytes, by where this device map has them."""
        shares: Counter[Whereabouts] = Counter()
        for path, size in self.submodule_bytes.items():
            shares[whereabouts(path, places)] += size
        shares[Whereabouts()] += max(self.lasting_bytes - shares.total(), 0)
        return shares


class Held(NamedTuple):
    """The lasting bytes of one replica of a worker."""

    on_device: Counter[str]  # by module
    on_host: int | None  # in its host parts. None if no module of it has a `device_map`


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

    def by_worker(self, spec: PipelineSpec) -> dict[str, Held]:
        on_device: defaultdict[str, Counter[str]] = defaultdict(Counter)
        on_host: Counter[str] = Counter()
        for module in spec.modules:
            shares = self.modules[module.name].divided(module.places)
            for place, worker in [(None, module.worker), *module.part_workers.items()]:
                on_device[worker][module.name] = shares[Whereabouts(place)]
                if module.device_map:
                    on_host[worker] += shares[Whereabouts(place, is_on_host=True)]
        return {worker: Held(sizes, on_host.get(worker)) for worker, sizes in on_device.items()}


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
