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
            each.name,
            *(
                "-" if (seconds := column[row]) is None else in_ms(seconds)
                for column in times.values()
            ),
            *map(in_bytes, (each.weight_bytes, each.gradient_bytes, each.optimizer_bytes)),
            in_bytes(each.activation_bytes),
        ]
        for row, each in enumerate(modules)
    ]
    return columns(["Module", *times, "Weights", "Gradients", "Optimizer", "Activations"], rows)


def _stages(profile: Profile) -> str:
    rows = [
        [str(e.index), e.worker, e.device, str(e.replicas), in_ms(e.seconds), ", ".join(e.modules)]
        for e in profile.stages
    ]
    return columns(["Stage", "Worker", "Device", "Replicas", "Time", "Modules"], rows)


def _crossings(profile: Profile) -> str:
    ends = {stage.index: f"{stage.index} ({stage.worker})" for stage in profile.stages}
    ends[CALLER] = "caller"
    rows = [
        [
            e.value,
            ends[e.source],
            ends[e.target],
            e.link or "same worker",
            in_bytes(e.bytes),
            in_ms(e.seconds),
        ]
        for e in profile.crossings
    ]
    return columns(["Crossing", "From", "To", "Link", "Bytes", "Time to send"], rows)
