"""Turns modules as they were written into a graph: every default filled in, in running order."""

import heapq
from collections.abc import Collection, Sequence

from hetero.errors import SpecError, did_you_mean
from hetero.spec.fields import AUTO, auto_worker, canonical_device, source_of
from hetero.spec.parts import ModuleSpec


def resolve_modules(written: Sequence[ModuleSpec], inputs: Collection[str]) -> list[ModuleSpec]:
    """Copies of the modules, connected, ordered and each given its worker."""
    modules = [module.model_copy() for module in written]
    _check_names_are_unique(modules, inputs)
    _connect(modules, inputs)
    ordered = _in_running_order(modules)
    _assign_workers(ordered)
    return ordered


def check_reference(reference: str, inputs: Collection[str], names: set[str], field: str) -> None:
    """`names` holds those of the inputs and of the modules."""
    source = source_of(reference)
    if source not in names:
        hint = did_you_mean(source, names) or "; declare it under inputs or modules"
        raise SpecError(f"{field}: no input or module is named {source!r:.100}{hint}", field)
    if source in inputs and source != reference:
        raise SpecError(
            f"{field}: {reference!r:.100} picks from an input, which is no tuple or dict; "
            f"write '{source}', or put a Split in between",
            field,
        )


def _check_names_are_unique(modules: Sequence[ModuleSpec], inputs: Collection[str]) -> None:
    seen = set(inputs)
    for module in modules:
        if module.name in seen:
            field = f"modules.{module.name}.name"
            holder = "an input" if module.name in inputs else "another module"
            raise SpecError(
                f"{field}: the name '{module.name}' is repeated, as {holder} has it; rename one",
                field,
            )
        seen.add(module.name)


def _connect(modules: Sequence[ModuleSpec], inputs: Collection[str]) -> None:
    names = {*inputs, *(module.name for module in modules)}
    previous = next(iter(inputs)) if len(inputs) == 1 else None
    for module in modules:
        field = f"modules.{module.name}.inputs"
        if "inputs" not in module.model_fields_set:
            if previous is None:
                fix = f"list which of {', '.join(inputs)} it takes" if inputs else "declare one"
                raise SpecError(
                    f"{field}: the first module has no default, as the pipeline has "
                    f"{len(inputs)} inputs; {fix}",
                    field,
                )
            module.inputs = [previous]
        for reference in module.references:
            check_reference(reference, inputs, names, field)
        previous = module.name


def _in_running_order(modules: Sequence[ModuleSpec]) -> list[ModuleSpec]:
    """The written order wherever it is valid, so that ordering twice changes nothing."""
    position = {module.name: index for index, module in enumerate(modules)}
    waits_for = [
        {position[name] for name in map(source_of, module.references) if name in position}
        for module in modules
    ]
    consumers: list[list[int]] = [[] for _ in modules]
    for index, sources in enumerate(waits_for):
        for source in sources:
            consumers[source].append(index)

    ready = [index for index, sources in enumerate(waits_for) if not sources]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(modules[index])
        for consumer in consumers[index]:
            waits_for[consumer].remove(index)
            if not waits_for[consumer]:
                heapq.heappush(ready, consumer)
    if len(ordered) < len(modules):
        raise _cycle_error(modules, waits_for)
    return ordered


def _cycle_error(modules: Sequence[ModuleSpec], waits_for: Sequence[set[int]]) -> SpecError:
    """Every module left waits for another one left, so walking backwards must come round."""
    index = next(index for index, sources in enumerate(waits_for) if sources)
    step_of: dict[int, int] = {}
    while index not in step_of:
        step_of[index] = len(step_of)
        index = min(waits_for[index])
    backwards = list(step_of)[step_of[index] :]
    names = [modules[member].name for member in (index, *reversed(backwards))]
    shown = names if len(names) <= 12 else [*names[:6], "…", *names[-5:]]
    field = f"modules.{names[0]}.inputs"
    return SpecError(
        f"{field}: the modules form a cycle, {' → '.join(shown)}; remove one of these connections",
        field,
    )


def _check_shards(module: ModuleSpec) -> None:
    field = f"modules.{module.name}.shards"
    if module.shards > 1 and not module.is_table:
        raise SpecError(
            f"{field}: only an Embedding or an EmbeddingBag has rows to divide; drop it",
            field,
        )
    if module.shards > 1 and module.device not in ("cpu", AUTO):
        raise SpecError(
            f"{field}: shards lie in CPU workers, but the module is on {module.device}; "
            "give it device: cpu",
            field,
        )


def _check_device_map(module: ModuleSpec) -> None:
    field = f"modules.{module.name}.device_map"
    is_pretrained = module.type.startswith("hf.")
    if module.device_map == {}:
        raise SpecError(f"{field}: it names no submodule; write {{encoder: cuda}}, say", field)
    if module.device_map and module.shards > 1:
        raise SpecError(f"{field}: a table is divided by its shards; drop one of the two", field)
    if module.device_map and is_pretrained and module.type not in ("hf.Model", "hf.Generate"):
        raise SpecError(f"{field}: {module.type} has no submodules; give it a device", field)


def _assign_workers(ordered: Sequence[ModuleSpec]) -> None:
    # A device that is written anywhere holds for the whole worker, even for its earlier modules.
    device_of_worker = {
        module.worker: module.device for module in reversed(ordered) if module.device
    }
    placed: dict[str, ModuleSpec] = {}
    for module in ordered:
        first = placed.get(source_of(module.references[0])) if module.references else None
        if not module.worker and module.device_map:
            module.worker = module.name
            device_of_worker[module.name] = module.device or (first.device if first else "cpu")
        elif not module.worker and module.device == AUTO:
            module.worker = auto_worker(module.name)
            device_of_worker[module.worker] = AUTO
        elif not module.worker:
            follows = first is not None and (module.shards == 1 or first.device == "cpu")
            module.worker = module.device or (first.worker if first and follows else "cpu")
        if canonical_device(module.worker) == module.worker:
            device_of_worker[module.worker] = module.worker
        device = device_of_worker.setdefault(module.worker, first.device if first else "cpu")
        if module.device and module.device != device:
            field = f"modules.{module.name}.device"
            raise SpecError(
                f"{field}: worker '{module.worker}' is on {device}, so it cannot hold a module "
                f"on {module.device}; give this module another worker",
                field,
            )
        module.device = device
        _check_shards(module)
        _check_device_map(module)
        placed[module.name] = module
