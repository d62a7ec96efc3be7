"""A profile as text."""

from hetero.scheduler.amounts import in_bytes, in_ms
from hetero.scheduler.plan import CALLER, columns
from hetero.scheduler.profile import Profile


def profile_table(profile: Profile) -> str:
    pace = profile.pace
    return "\n\n".join(
        [
            f"Pipeline {profile.pipeline}: {profile.rows_per_second:,.1f} rows a second. "
            f"The figures below are for one batch of {profile.batch_size}.",
            _modules(profile),
            _stages(profile),
            _crossings(profile),
            f"Stage {pace.index} ({', '.join(pace.modules)}) on worker '{pace.worker}' sets the "
            "pace." + "".join(f"\nNote: {note}." for note in profile.notes),
        ]
    )


def _modules(profile: Profile) -> str:
    modules = profile.modules
    times = {
        f"{work} ({kind})": [seconds.get(kind) for seconds in of_modules]
        for work, of_modules in (
            ("Forward", [module.seconds for module in modules]),
            ("With backward", [module.training_seconds for module in modules]),
        )
        for kind in sorted({kind for seconds in of_modules for kind in seconds})
    }
    rows = [
        [
            module.name,
            *(
                "-" if (seconds := column[row]) is None else in_ms(seconds)
                for column in times.values()
            ),
            *map(in_bytes, (module.weight_bytes, module.gradient_bytes, module.optimizer_bytes)),
            in_bytes(module.activation_bytes),
        ]
        for row, module in enumerate(modules)
    ]
    return columns(["Module", *times, "Weights", "Gradients", "Optimizer", "Activations"], rows)


def _stages(profile: Profile) -> str:
    rows = [
        [
            str(stage.index),
            stage.worker,
            stage.device,
            str(stage.replicas),
            in_ms(stage.seconds),
            ", ".join(stage.modules),
        ]
        for stage in profile.stages
    ]
    return columns(["Stage", "Worker", "Device", "Replicas", "Time", "Modules"], rows)


def _crossings(profile: Profile) -> str:
    ends = {stage.index: f"{stage.index} ({stage.worker})" for stage in profile.stages}
    ends[CALLER] = "caller"
    rows = [
        [
            crossing.value,
            ends[crossing.source],
            ends[crossing.target],
            crossing.link or "same worker",
            in_bytes(crossing.bytes),
            in_ms(crossing.seconds),
        ]
        for crossing in profile.crossings
    ]
    return columns(["Crossing", "From", "To", "Link", "Bytes", "Time to send"], rows)
