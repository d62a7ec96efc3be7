"""`hetero init`, and the same specs for `hetero serve MODEL`."""

import math
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, echo

from hetero.cli import options
from hetero.cli.loading import tell
from hetero.errors import SpecError, import_extra

if TYPE_CHECKING:
    from hetero.scheduler import Resources

NO_GPU = "no GPU was found, so the model runs on the CPU"


def init(
    model: Annotated[
        str, Argument(help="A name on the Hugging Face hub, or a folder.", show_default=False)
    ],
    dtype: options.ModelDtype = None,
    compile: options.ModelCompile = False,
    quantize: options.ModelQuantize = None,
    adapter: options.ModelAdapter = None,
    max_memory: options.ModelMaxMemory = None,
    address: options.Address = None,
) -> None:
    """Print a spec for a pretrained model, made from the model's own files."""
    import yaml

    writer = SpecWriter(ModelFlags(dtype, compile, quantize, adapter, max_memory), address)
    spec = writer.spec_for(model)
    if "task" not in spec:
        tell("note: no standard route fits this model, so the spec has no task")
    if "fallback" in spec:
        tell(f"note: {NO_GPU}")
        echo(f"# When this was written, {NO_GPU}: see `fallback`.")
    text = yaml.safe_dump(spec, sort_keys=False, default_flow_style=None, width=100)
    echo(text, nl=False)


@dataclass(frozen=True)
class ModelFlags:
    dtype: str | None = None
    compile: bool = False
    quantize: str | None = None
    adapter: str | None = None
    max_memory: list[str] | None = None

    def refuse_any(self) -> None:
        """For a command that was given no model."""
        for name in (flag.name for flag in fields(self) if getattr(self, flag.name)):
            raise SpecError(
                f"--{name.replace('_', '-')} is for a model that is given by its name or folder; "
                "for a spec file, write it into the spec"
            )


@dataclass
class SpecWriter:
    """Each model is placed in the GPU memory that those before it have left."""

    flags: ModelFlags
    address: str | None
    in_process: bool = False
    _resources: "Resources | None" = field(default=None, init=False)
    _taken_bytes: int = field(default=0, init=False)

    def spec_for(self, model: str) -> dict[str, Any]:
        """The fields as a person would write them. They have been checked."""
        limits = _memory_limits(self.flags.max_memory or [])
        import_extra("transformers", "hf", "a pretrained model")
        from hetero.modules import Blueprint
        from hetero.modules.hf.model_specs import MODEL, model_fields, saved_dtype
        from hetero.runtime.resources import find_resources
        from hetero.spec import load_spec
        from hetero.spec.fields import canonical_dtype

        source = _source(model)
        self._resources = self._resources or find_resources(self.address, self.in_process, True)
        has_gpu = any(node.gpus for node in self._resources.nodes)
        # Most processors are faster in float32, whatever the model was saved in.
        dtype = canonical_dtype(self.flags.dtype or (saved_dtype(source) if has_gpu else "float32"))
        own = model_fields(source, dtype)
        spec: dict[str, Any] = {"name": _pipeline_name(source)}
        if "task" in own:
            spec["task"] = own.pop("task")
            spec |= {"alias": model} if model != spec["name"] else {}
        spec |= {} if has_gpu else {"fallback": "cpu"}
        spec |= {"dtype": dtype, **own}
        module = next(module for module in spec["modules"] if module["name"] == MODEL)
        self._apply_flags(module)
        if not self._fits(spec, limits):
            del module["device"]
            module["device_map"] = "auto"
            spec |= {"max_memory": limits} if limits else {}
        Blueprint(load_spec(spec)).check()
        return spec

    def _apply_flags(self, module: dict[str, Any]) -> None:
        if self.flags.adapter:
            module["args"]["adapter"] = _source(self.flags.adapter)
        module["device"] = "cuda"
        if self.flags.compile:
            module["compile"] = True
        if self.flags.quantize:
            module["quantize"] = self.flags.quantize

    def _fits(self, spec: dict[str, Any], limits: dict[str, str]) -> bool:
        """Whether the model's weights and cache have room on one GPU."""
        from hetero.modules import Blueprint
        from hetero.modules.analysis.footprints import estimate_footprints
        from hetero.scheduler.capacities import capacities
        from hetero.spec import load_spec

        assert self._resources is not None
        loaded = load_spec(spec, max_memory=limits or None)
        room = capacities(loaded.max_memory, self._resources).get("cuda", 0 if limits else math.inf)
        if room == math.inf:
            return True
        footprints = estimate_footprints(Blueprint(loaded)).modules.values()
        self._taken_bytes += sum(footprint.lasting_bytes for footprint in footprints)
        return self._taken_bytes <= room


def is_model(argument: str) -> bool:
    """Rather than a spec file, which may be missing."""
    if os.path.isdir(argument):
        return True
    return not (os.path.exists(argument) or argument.lower().endswith((".yaml", ".yml", ".json")))


def _source(given: str) -> str:
    """A folder is named in full, so that the spec works from anywhere."""
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        return os.path.abspath(path)
    if os.path.exists(path) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", given):
        raise SpecError(f"{given!r:.200} is neither a folder nor a hub name; check the path")
    return given


def _pipeline_name(source: str) -> str:
    return re.sub(r"[^\w-]+", "-", Path(source).name).strip("-")[:100] or "model"


def _memory_limits(given: list[str]) -> dict[str, str]:
    limits = {}
    for limit in (part for text in given for part in text.split(",")):
        device, _, size = (word.strip() for word in limit.partition("="))
        if not size or device in limits:
            raise SpecError(f"--max-memory is {limit!r:.60}; give each device once, as cuda=20GiB")
        limits[device] = size
    return limits
