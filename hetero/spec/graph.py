"""Turns modules as they were written into a graph: every default filled in, in running order."""

import heapq
from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter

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
        raise SpecError.at(field, f"no input or module is named {source!r:.100}{hint}")
    if source in inputs and source != reference:
        raise SpecError.at(
            field,
            f"{reference!r:.100} picks from an input, which is no tuple or dict; "
            f"write '{source}', or put a Split in between",
        )


def _check_names_are_unique(modules: Sequence[ModuleSpec], inputs: Collection[str]) -> None:
    seen = set(inputs)
    for module in modules:
        if module.name in seen:
            field = f"modules.{module.name}.name"
            holder = "an input" if module.name in inputs else "another module"
            raise SpecError.at(
                field, f"the name '{module.name}' is repeated, as {holder} has it; rename one"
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
                raise SpecError.at(
                    field,
                    f"the first module has no default, as the pipeline has "
                    f"{len(inputs)} inputs; {fix}",
                )
            module.inputs = [previous]
        for reference in module.references:
            check_reference(reference, inputs, names, field)
        previous = module.name


def _in_running_order(modules: Sequence[ModuleSpec]) -> list[ModuleSpec]:
    """The written order wherever it is valid, so that ordering twice changes nothing."""
    position = {module.name: index for index, module in enumerate(modules)}
    sorter = TopologicalSorter[int]()
    for index, module in enumerate(modules):
        sources = map(source_of, module.references)
        sorter.add(index, *(position[name] for name in sources if name in position))
    try:
        sorter.prepare()
    except CycleError as error:
        raise _cycle_error([modules[index].name for index in error.args[1]]) from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        ordered.append(modules[ready[0]])
        sorter.done(heapq.heappop(ready))
    return ordered


def _cycle_error(names: list[str]) -> SpecError:
    shown = names if len(names) <= 12 else [*names[:6], "…", *names[-5:]]
    return SpecError.at(
        f"modules.{names[0]}.inputs",
        f"the modules form a cycle, {' → '.join(shown)}; remove one of these connections",
    )


def _check_shards(module: ModuleSpec) -> None:
    field = f"modules.{module.name}.shards"
    if module.shards > 1 and not module.is_table:
        raise SpecError.at(
            field, "only an Embedding or an EmbeddingBag has rows to divide; drop it"
        )
    if module.shards > 1 and module.device not in ("cpu", AUTO):
        raise SpecError.at(
            field,
            f"shards lie in CPU workers, but the module is on {module.device}; give it device: cpu",
        )


def _check_device_map(module: ModuleSpec) -> None:
    field = f"modules.{module.name}.device_map"
    is_pretrained = module.type.startswith("hf.")
    if module.device_map == {}:
        raise SpecError.at(field, "it names no submodule; write {encoder: cuda}, say")
    if module.device_map and module.shards > 1:
        raise SpecError.at(field, "a table is divided by its shards; drop one of the two")
    if module.device_map and is_pretrained and module.type not in ("hf.Model", "hf.Generate"):
        raise SpecError.at(field, f"{module.type} has no submodules; give it a device")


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
            usual = AUTO if module.device_map == AUTO else first.device if first else "cpu"
            device_of_worker[module.name] = module.device or usual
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
            raise SpecError.at(
                field,
                f"worker '{module.worker}' is on {device}, so it cannot hold a module "
                f"on {module.device}; give this module another worker",
            )
        module.device = device
        _check_shards(module)
        _check_device_map(module)
        placed[module.name] = module
