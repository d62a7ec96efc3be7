"""What a spec from a client may name, and how large it may be.

The checks run from the cheapest up, so that each bounds the cost of the next.
"""

import inspect
import math
import os
import re
from operator import attrgetter
from pathlib import Path
from typing import Any

from hetero.errors import NotAllowedError, TooLargeError
from hetero.modules import Blueprint, is_foreign, is_pretrained, resolve
from hetero.service.settings import Settings
from hetero.spec import ModuleSpec, PipelineSpec
from hetero.spec.fields import canonical_device, is_auto_worker

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LAYERS_BY_DEFAULT: dict[str, dict[str, Any]] = {
    "Transformer": {"num_encoder_layers": 6, "num_decoder_layers": 6},
    **{kind: {"num_layers": 1} for kind in ("RNN", "GRU", "LSTM", "MultiheadAttention")},
    **{f"Transformer{half}Layer": {"num_layers": 1} for half in ("Encoder", "Decoder")},
}
_what_it_names = attrgetter("type", "function", "args")
_what_it_compiles = attrgetter("name", "compile")


def enforce_policy(spec: PipelineSpec, settings: Settings) -> PipelineSpec:
    """The spec, with its files named by their real paths. Raises if a client may not run it."""
    _check_limit(settings, "max_modules", len(spec.modules), "modules", "modules")
    replicas = {module.worker: _most_replicas(spec, module.worker) for module in spec.modules}
    shards = {each.worker: each.shards for each in sorted(spec.modules, key=attrgetter("shards"))}
    counts = {worker: count * shards[worker] for worker, count in replicas.items()}
    # Modules whose devices are open end up in at most one worker for each device.
    of_auto = sorted((counts.pop(name) for name in replicas if is_auto_worker(name)), reverse=True)
    actors = sum(counts.values()) + sum(of_auto[: len({"cpu", *(spec.max_memory or ["cuda"])})])
    actors += sum(replicas[each.worker] * len(each.part_workers) for each in spec.modules)
    _check_limit(settings, "max_workers", actors, "actors", "workers")
    _check_limit(settings, "max_layers", sum(map(_layers, spec.modules)), "layers", "modules")

    for module in spec.modules:
        _check_compile(module, settings)
    weights = spec.weights
    if weights is not None:
        weights = _allowed_path(weights, settings, "weights")
    modules = [_allowed_module(module, settings) for module in spec.modules]
    spec = spec.model_copy(update={"weights": weights, "modules": modules})

    weight_bytes = 0
    weighed: dict[str, int] = {}  # a long spec repeats a few kinds of module
    for module in sorted(modules, key=_apparent_size, reverse=True):  # to stop as soon as may be
        kind = repr((_what_it_names(module), module.dtype))
        if kind not in weighed:
            weighed[kind] = Blueprint(spec.model_copy(update={"modules": [module]})).weight_bytes
        weight_bytes += replicas[module.worker] * weighed[kind]
        _check_limit(settings, "max_weight_bytes", weight_bytes, "bytes of weights", "modules")
    return spec


def check_still_allowed(
    stored: PipelineSpec, operators: PipelineSpec | None, settings: Settings
) -> None:
    """Raises if a stored spec needs a flag that is not given, for what is not the operator's."""
    spared = list(map(_what_it_names, operators.modules)) if operators else []
    compiled = list(map(_what_it_compiles, operators.modules)) if operators else []
    try:
        if stored.weights is not None and stored.weights != (operators and operators.weights):
            _allowed_path(stored.weights, settings, "weights")
        for module in stored.modules:
            if _what_it_names(module) not in spared:
                _allowed_module(module, settings)
            if _what_it_compiles(module) not in compiled:
                _check_compile(module, settings)
    except NotAllowedError as error:
        message = f"the spec that a client stored as '{stored.name}' is no longer allowed: {error}"
        raise NotAllowedError(message, error.field) from None


def _most_replicas(spec: PipelineSpec, worker: str) -> int:
    names = filter(canonical_device, spec.workers) if is_auto_worker(worker) else [worker]
    return max((spec.workers[name].replicas for name in names if name in spec.workers), default=1)


def _check_limit(settings: Settings, limit: str, amount: int, unit: str, field: str) -> None:
    most = getattr(settings, limit)
    if amount > most:
        raise TooLargeError(
            f"{field}: the spec asks for at least {amount:,} {unit}, over the limit of {most:,}; "
            f"make it smaller, or raise HETERO_{limit.upper()}",
            field,
        )


def _layers(module: ModuleSpec) -> int:
    """Some constructors loop over an argument or build many parts, slowly even on meta."""
    arguments = _LAYERS_BY_DEFAULT.get(module.type, {}) | module.args
    return sum(
        len(value) if isinstance(value, list) else max(value, 0)
        for key, value in arguments.items()
        if (key.endswith("_layers") or key == "cutoffs") and isinstance(value, int | list)
    )


def _apparent_size(module: ModuleSpec) -> float:
    """A cheap guess at its size: the logarithm of the product of its integer arguments."""
    return sum(math.log(each) for each in module.args.values() if type(each) is int and each > 0)


def _allowed_module(module: ModuleSpec, settings: Settings) -> ModuleSpec:
    if is_foreign(module.type):
        _check_import(module, settings.allow_import)
    elif is_pretrained(module.type):
        field, args = f"modules.{module.name}.args", dict(module.args)
        for key in ["name", "adapter"] if args.get("adapter") is not None else ["name"]:
            args[key] = _allowed_model(str(args.get(key, "")), settings, f"{field}.{key}")
        _check_has_no_patterns(args.get("lora"), f"{field}.lora")
        return module.model_copy(update={"args": args})
    return module


def _check_has_no_patterns(value: Any, field: str) -> None:
    """peft takes many of its texts for regular expressions, and one of those can run for hours."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_has_no_patterns(item, field)
    elif isinstance(value, str) and not re.fullmatch(r"[\w.-]*", value):
        raise NotAllowedError(
            f"{field}: {value!r:.60} is a pattern, which is not allowed; list the layers' names",
            field,
        )


def _check_compile(module: ModuleSpec, settings: Settings) -> None:
    if module.compile and not settings.allow_compile:
        field = f"modules.{module.name}.compile"
        raise NotAllowedError(
            f"{field}: compiling can take minutes, and is not allowed; remove it, or the operator "
            "may allow it with --allow-compile",
            field,
        )


def _check_import(module: ModuleSpec, packages: list[str]) -> None:
    def is_allowed(path: str) -> bool:
        return any(f"{path}.".startswith(f"{package}.") for package in packages)

    field = module.type_field
    path = module.type.partition(":")[0]
    # Importing a package's __main__ would run its program.
    if not is_allowed(path) or "__main__" in path.split("."):
        fault = "is not allowed" if module.function else "is neither a torch.nn nor a built-in type"
        raise NotAllowedError(
            f"{field}: {module.type!r} {fault}; "
            "the operator may allow its package with --allow-import",
            field,
        )
    factory = resolve(module)
    is_definition = inspect.isclass(factory) or inspect.isroutine(factory)
    if not (is_definition and is_allowed(getattr(factory, "__module__", None) or "")):
        raise NotAllowedError(
            f"{field}: {module.type!r} is not a class or function that an allowed package "
            "defines; name one that it does, not one that it imports",
            field,
        )


def _allowed_model(name: str, settings: Settings, field: str) -> str:
    """transformers prefers a local folder to the hub, so a name that is one counts as one."""
    flags = "--allow-folder, or hub models with --allow-hub"
    is_local = any(os.path.exists(folder / name) for folder in [Path(), *settings.allow_folder])
    if is_local or not _HUB_NAME.fullmatch(name):
        return _allowed_path(name, settings, field, flags)
    if not settings.allow_hub:
        raise _outside(name, field, flags)
    return name


def _allowed_path(text: str, settings: Settings, field: str, flags: str = "--allow-folder") -> str:
    """A relative path is looked for in each allowed folder. Links and `..` are followed first."""
    if "\0" in text:
        raise _outside(text, field, flags)
    folders = [folder.resolve() for folder in settings.allow_folder]
    candidates = [Path(os.path.realpath(folder / text)) for folder in folders]
    inside = [path for path in candidates if any(map(path.is_relative_to, folders))]
    if not inside:
        raise _outside(text, field, flags)
    return str(max(inside, key=os.path.exists))


def _outside(text: str, field: str, flags: str) -> NotAllowedError:
    return NotAllowedError(
        f"{field}: {text!r:.200} is not in a folder that specs may read; "
        f"the operator may allow one with {flags}",
        field,
    )
