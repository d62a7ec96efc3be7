"""A spec's fine-tuned `hf.Model`, as a folder that transformers loads without hetero."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from hetero.errors import (
    CheckpointError,
    ConflictError,
    SpecError,
    did_you_mean,
    explaining_os_errors,
)
from hetero.modules import build, resolve
from hetero.modules.hf.loading import import_transformers, load_tokenizer
from hetero.spec import ModuleSpec, PipelineSpec, source_of
from hetero.storage.checkpoint import open_checkpoint
from hetero.storage.state_dicts import ChunkedStateDict, Without, check_fit, copy
from hetero.storage.tensor_file import TensorFile


def trained_weights(spec: PipelineSpec, checkpoint: Path | None) -> Path:
    """The checkpoint's; without one, those of `hetero train`'s usual folder, or the spec's."""
    folder = checkpoint or Path("checkpoints", spec.name)
    if (saved := open_checkpoint(folder)) is not None:
        return saved.weights.path
    if checkpoint is None and spec.weights is not None:
        return Path(spec.weights)
    raise CheckpointError(
        f"{folder} holds no checkpoint; name the trained weights with --checkpoint or --weights"
    )


def export_pretrained(spec: PipelineSpec, weights: Path, output: Path, name: str | None) -> str:
    """The folder appears whole or not at all. Gives the name of the module that it holds."""
    module, saved = _chosen(spec, name), TensorFile(weights)
    with explaining_os_errors(f"write {output}"):
        if output.exists() and (output.is_file() or any(output.iterdir())):
            raise ConflictError(f"{output} exists already; give --output a new or empty folder")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
            draft = Path(scratch, "model")
            for part in (_trained(spec, module, saved), *_preprocessors(spec, module)):
                part.save_pretrained(draft)
            draft.replace(output)
    return module.name


def _chosen(spec: PipelineSpec, name: str | None) -> ModuleSpec:
    models = {each.name: each for each in spec.modules if each.type in ("hf.Model", "hf.Generate")}
    if not models:
        raise SpecError(
            f"pipeline '{spec.name}' has no hf.Model; its weights.safetensors loads into plain "
            "PyTorch as it is"
        )
    if name is None and len(models) > 1:
        raise SpecError(f"the spec has the models {', '.join(models)}; choose one with --module")
    if name is not None and name not in models:
        hint = did_you_mean(name, models) or f"; it has {', '.join(models)}"
        raise SpecError(f"the spec has no hf.Model named {name!r:.60}{hint}")
    module = models[name or next(iter(models))]
    if module.args.get("submodule") is not None:
        field = f"modules.{module.name}.args.submodule"
        raise SpecError(
            f"{field}: from_pretrained cannot load a part of a model; use a device_map instead",
            field,
        )
    return module


def _trained(spec: PipelineSpec, module: ModuleSpec, saved: TensorFile) -> Any:
    built: Any = build(module, resolve(module), seed=spec.seed, dtype=spec.dtype)
    weights = ChunkedStateDict(built.state_dict(prefix=f"{module.name}."))
    own = Without(saved, {name for name in saved.describe() if source_of(name) != module.name})
    check_fit(own.describe(), weights.describe(), str(saved.path), strict=True)
    with torch.no_grad():
        copy(own, weights)
    config = built.model.config
    if hasattr(config, "use_cache"):  # which hetero switches off for its own runs
        config.use_cache = type(config).from_pretrained(module.args["name"]).use_cache
    classes = [each.classes for each in spec.inputs.values() if each.classes]
    if len(classes) == 1 and len(classes[0]) == module.args.get("num_labels"):
        config.id2label = dict(enumerate(classes[0]))
        config.label2id = {label: index for index, label in config.id2label.items()}
    return built.model


def _preprocessors(spec: PipelineSpec, module: ModuleSpec) -> list[Any]:
    """The tokenizer or processor that feeds it. If token ids come from elsewhere, its own."""
    before = spec.needed([module.name])
    for each in (each for each in spec.modules if each.name in before):
        if each.type == "hf.Tokenizer":
            return [resolve(each)(**each.args).tokenizer]
        if each.type == "hf.Processor":
            processors = import_transformers().AutoProcessor
            return [processors.from_pretrained(each.args["name"], trust_remote_code=False)]
    name = module.args["name"]
    has_own = import_transformers().utils.has_file(name, "tokenizer_config.json")
    return [load_tokenizer(name)] if has_own else []
