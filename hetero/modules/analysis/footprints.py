"""Estimates what each module of a spec needs, on the meta device."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from hetero.adapters import tensors_in
from hetero.compat import ConvBase, NormBase
from hetero.errors import SpecError
from hetero.modules.analysis import sizes
from hetero.modules.analysis.blocks import pieces_of
from hetero.modules.analysis.blueprint import Blueprint
from hetero.modules.analysis.checks import list_values
from hetero.modules.analysis.tracing import made_up_shapes, trace_quietly
from hetero.modules.construction.building import construct
from hetero.modules.construction.casting import cast_module
from hetero.modules.construction.catalogue import is_pretrained, resolve
from hetero.modules.construction.partial import build_hollow
from hetero.modules.hf.generation import check_arguments
from hetero.modules.hf.generation_plans import Batching, choose_batching
from hetero.modules.hf.lora import is_of_adapters
from hetero.modules.hf.model import empty_model
from hetero.modules.int8.layers import quantized
from hetero.scheduler.footprints import Footprint, Footprints
from hetero.scheduler.plan import Cache
from hetero.spec import BatchingSpec, ModuleSpec, PipelineSpec, WorkerSpec
from hetero.spec.fields import AUTO

_OTHER_SIZE = 64  # for a -1 after the rows, and for a text's tokens
_UNKNOWN_ROW_BYTES = 1024
_PRETRAINED_WEIGHTS = ("hf.Model", "hf.Generate")
_COMPUTED_BY_PYTHON = {
    "Hash": "it hashes on the CPU",
    "hf.Decode": "it makes text",
    "hf.Labels": "it makes text",
    "hf.Chat": "it takes text",
    "hf.Tokenizer": "it takes text",
    "hf.Processor": "it takes files",
}


def estimate_footprints(blueprint: Blueprint) -> Footprints:
    spec = blueprint.spec
    rows = (spec.batching or BatchingSpec()).max_size
    trace = trace_quietly(spec, blueprint.modules, made_up_shapes(spec, rows, _OTHER_SIZE))
    found = {module.name: _without_values(module, blueprint) for module in spec.modules}
    built = {name: module for name, module in found.items() if module is not None}
    weights = sizes.own_weights(built)
    trained = spec.needed(spec.loss) if spec.optimizer else set()
    lists = list_values(spec)

    footprints = {}
    for module in spec.modules:
        name, footprint = module.name, Footprint(is_known=False)
        if name in built:
            copies = _copies(module, spec) if name in trained else None
            results = tensors_in(trace.value(name))
            footprint = _footprint(module, built[name], weights[name], copies, results, rows)
            if module.type == "hf.Generate" and (batching := _batching(module, spec)):
                footprint = replace(footprint, cache_bytes=batching.cache_bytes)
        footprints[name] = replace(footprint, needs_cpu=_why_on_cpu(module, lists))

    value_bytes = {
        reference: size
        for module in spec.modules
        for reference in module.references
        if (size := sizes.bytes_of(tensors_in(trace.value(reference))))
    }
    shared = sizes.sharing_pairs({name: module.parameters() for name, module in built.items()})
    return Footprints(footprints, value_bytes, rows, shared)


def plan_generation(spec: PipelineSpec) -> tuple[tuple[Cache, ...], tuple[str, ...]]:
    """The cache of each hf.Generate that batches continuously, and a note on each other one."""
    caches, notes = [], []
    for module in (module for module in spec.modules if module.type == "hf.Generate"):
        if (batching := _batching(module, spec)) is None:
            continue
        if batching.why_plain:
            notes.append(
                f"module '{module.name}' is batched in the plain way, not continuously, "
                f"since {batching.why_plain}"
            )
        else:
            caches.append(Cache(module.name, batching.cache_tokens, batching.cache_bytes))
    return tuple(caches), tuple(notes)


def _batching(module: ModuleSpec, spec: PipelineSpec) -> Batching | None:
    try:
        check_arguments(module.args)
    except SpecError as error:
        raise SpecError.at(f"modules.{module.name}.args", str(error)) from None
    try:
        return choose_batching(module, spec)
    except SpecError:  # only its worker's node may have its files
        return None


def check_quantizing(blueprint: Blueprint) -> None:
    """Of the modules that it lacks. It has quantized the others, or refused to."""
    for module in (module for module in blueprint.spec.modules if module.quantize):
        _without_values(module, blueprint)


def _without_values(spec: ModuleSpec, blueprint: Blueprint) -> nn.Module | None:
    """The module with weights that take no memory. None if their sizes are not to be had."""
    if spec.name in blueprint.modules:
        return blueprint.modules[spec.name]
    if is_pretrained(spec.type) and spec.type not in _PRETRAINED_WEIGHTS:
        return quantized(nn.Module(), spec, blueprint.spec)  # a tokenizer, say, has no weights
    # The other ways take seconds, which is too long for a size that decides nothing.
    has_no_limit = spec.device == "cpu" and "cpu" not in (blueprint.spec.max_memory or {})
    if has_no_limit and not (spec.device_map or spec.quantize):
        return None
    if not is_pretrained(spec.type):
        factory, whole = resolve(spec), blueprint.spec
        try:
            return build_hollow(
                lambda: quantized(construct(spec, factory, whole.dtype), spec, whole)
            )
        except SpecError as error:
            if error.field == f"modules.{spec.name}.quantize":
                raise
            return None
    try:
        model = empty_model(spec.type, spec.args)
    except SpecError as error:
        if AUTO in (spec.device, spec.device_map):
            raise SpecError.at(f"modules.{spec.name}.args", str(error)) from error
        return None  # only its worker's node may have its files
    cast_module(model, dtype := getattr(torch, spec.dtype or blueprint.spec.dtype))
    for layer in filter(is_of_adapters, model.modules()):
        layer.to(torch.promote_types(dtype, torch.float32))
    return quantized(model.requires_grad_(False) if spec.frozen else model, spec, blueprint.spec)


def _copies(module: ModuleSpec, spec: PipelineSpec) -> sizes.Copies:
    assert spec.optimizer is not None
    optimizer = module.optimizer or spec.optimizer
    copies = sizes.count_copies(optimizer.type, optimizer.args)
    if spec.workers.get(module.worker, WorkerSpec()).replicas > 1:  # their buckets of gradients
        return copies._replace(temporaries=copies.temporaries + 1)
    if spec.optimizer.update_during_backward:  # it steps one weight at a time
        return copies._replace(temporaries=0)
    return copies


def _footprint(
    spec: ModuleSpec,
    module: nn.Module,
    weights: list[Tensor],
    copies: sizes.Copies | None,
    results: Sequence[Tensor],
    rows: int,
) -> Footprint:
    """`copies` are the optimizer's, or None if the module is not trained."""
    result_bytes = sizes.bytes_of(results)
    cpu_seconds, gpu_seconds = sizes.estimate_seconds(
        module, _positions(spec, module, results, rows), result_bytes or rows * _UNKNOWN_ROW_BYTES
    )
    return Footprint(
        weight_bytes=sizes.bytes_of(weights),
        training_bytes=sizes.training_bytes(module, weights, copies),
        activation_bytes=0 if copies is None else result_bytes,  # only training keeps all results
        cpu_seconds=cpu_seconds,
        gpu_seconds=gpu_seconds,
        submodule_bytes=_submodule_bytes(module, copies) if spec.device_map else {},
        pieces=pieces_of(module, copies) if spec.device_map == AUTO else (),
    )


def _submodule_bytes(module: nn.Module, copies: sizes.Copies | None) -> Counter[str]:
    held: Counter[str] = Counter()
    for name, weight in (*module.named_parameters(), *module.named_buffers()):
        path = name.rpartition(".")[0]
        held[path] += sizes.held_bytes(module.get_submodule(path), [weight], copies)
    return held


def _positions(spec: ModuleSpec, module: nn.Module, results: Sequence[Tensor], rows: int) -> int:
    """How often a batch uses each weight: once for each row, token or pixel."""
    if not results or not results[0].dim():
        return rows * (_OTHER_SIZE if is_pretrained(spec.type) else 1)
    channels = results[0].shape[1 if isinstance(module, ConvBase | NormBase) else -1]
    return results[0].numel() // max(channels, 1)


def _why_on_cpu(spec: ModuleSpec, lists: Mapping[str, str]) -> str | None:
    for reference in spec.references:
        if reference in lists:
            return "it takes files" if lists[reference] == "bytes" else "it takes text"
    return _COMPUTED_BY_PYTHON.get(spec.type)
