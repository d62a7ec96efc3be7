"""A profile: what `hetero profile` measured, as it is saved and read back."""

import hashlib
import json
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from hetero.errors import SpecError, UnreadableError
from hetero.spec import PipelineSpec
from hetero.spec.text import read_bytes

FORMAT, VERSION = "hetero-profile", 1

# What decides the work that the modules do, wherever they run.
_OF_THE_WORK: dict[str, Any] = {
    **dict.fromkeys(["name", "dtype", "autocast", "outputs", "loss", "optimizer"], True),
    "inputs": {"__all__": {"dtype", "shape", "ragged"}},
    "modules": {
        "__all__": {
            *("name", "type", "function", "args", "inputs"),
            *("dtype", "autocast", "quantize", "frozen", "optimizer", "shards"),
        }
    },
}

Bytes = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0)]


class ModuleProfile(Struct):
    """Times are for one batch, by kind of device: "cpu" or "cuda"."""

    name: str
    seconds: dict[str, Seconds]  # forward
    training_seconds: dict[str, Seconds]  # forward and backward
    weight_bytes: Bytes
    gradient_bytes: Bytes
    optimizer_bytes: Bytes
    activation_bytes: Bytes


class CrossingProfile(Struct):
    """As a plan's `Crossing`. `seconds` is the sender's time for one batch."""

    value: str
    source: int
    target: int
    link: str | None
    bytes: Bytes
    seconds: Seconds


class StageProfile(Struct):
    index: int
    worker: str
    device: str
    replicas: int
    modules: list[str]
    seconds: Seconds


class Profile(Struct, kw_only=True):
    """`pace` is the slowest stage of the busiest worker. `value_bytes` is by reference."""

    format: str = FORMAT
    version: int = VERSION
    pipeline: str
    digest: str
    batch_size: Annotated[int, Meta(ge=1)]
    rows_per_second: float
    modules: list[ModuleProfile]
    stages: list[StageProfile]
    crossings: list[CrossingProfile]
    pace: StageProfile
    value_bytes: dict[str, Bytes]
    notes: list[str] = []

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


ProfileSource = Profile | str | os.PathLike[str]


def digest_of(spec: PipelineSpec) -> str:
    """The same for a spec and for what `hetero tune` makes of it without a tolerance."""
    fields = spec.model_dump(include=_OF_THE_WORK, exclude_defaults=True)
    return hashlib.sha256(json.dumps(fields, default=_spell).encode()).hexdigest()


def load_profile(source: ProfileSource, spec: PipelineSpec) -> Profile:
    """Raises unless it was measured on this spec, whatever its devices and workers were."""
    is_read = isinstance(source, Profile)
    profile = source if isinstance(source, Profile) else _read(Path(source))
    names = [module.name for module in spec.modules]
    if profile.digest != digest_of(spec) or [module.name for module in profile.modules] != names:
        whose = f"'{profile.pipeline}', not '{spec.name}'"
        if profile.pipeline == spec.name:
            whose = f"a '{spec.name}' with other inputs, modules, outputs or training"
        raise SpecError(
            f"{'' if is_read else f'{source}: '}this is the profile of another spec ({whose}); "
            "measure this one with `hetero profile`",
            "profile",
        )
    return profile


def _read(path: Path) -> Profile:
    try:
        fields = msgspec.json.decode(read_bytes(path), type=dict[str, Any])
        if fields.get("format") != FORMAT:
            fault = "this is not a profile"
        elif fields.get("version") != VERSION:
            fault = f"its version is {fields.get('version')!r:.20}, but hetero reads {VERSION}"
        else:
            return msgspec.convert(fields, Profile)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        fault = f"this is not a profile, or is damaged ({error})"
    raise UnreadableError(f"{path}: {fault}; write one with `hetero profile --output`", "profile")


def _spell(value: Any) -> str:
    """A spec written in Python may have any object among its args."""
    return f"{type(value).__name__}{getattr(value, 'shape', '')}"
