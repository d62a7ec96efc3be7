"""A spec's fine-tuned `hf.Model`, as a folder that transformers or peft loads without hetero."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from hetero.errors import (
    CheckpointError,
    ConflictError,
    OtherModelError,
    SpecError,
    did_you_mean,
    explaining_os_errors,
)
from hetero.modules import build, resolve
from hetero.modules.hf.loading import (
    SENTENCE_SETTINGS,
    find_tokenizer,
    load_processor,
    pretrained,
    sentence_settings,
)
from hetero.modules.hf.model import PROBLEM_TYPES
from hetero.modules.hf.padding import NO_PADDING_TOKEN, TOKENIZERS
from hetero.modules.hf.wiring import classes_of, problem_type_of
from hetero.pipeline.identity import (
    Identity,
    bases_in,
    check_same_bases,
    differences,
    identity_of_spec,
    pinned,
)
from hetero.spec import ModuleSpec, PipelineSpec, source_of
from hetero.storage.checkpoint import open_checkpoint, saved_manifest
from hetero.storage.state_dicts import ChunkedStateDict, Without, check_fit, copy
from hetero.storage.tensor_file import TensorFile


def trained_weights(spec: PipelineSpec, checkpoint: Path | None, name: str | None) -> Path | None:
    """The checkpoint's; without one, those of `hetero train`'s usual folder, or the spec's.

    None if the module's `adapter` is all that there is to export.
    """
    folder = checkpoint or Path("checkpoints", spec.name)
    if (saved := open_checkpoint(folder)) is not None:
        return saved.weights.path
    if checkpoint is None and spec.weights is not None:
        return Path(spec.weights)
    if checkpoint is None and not spec.optimizer and _chosen(spec, name).args.get("adapter"):
        return None
    raise CheckpointError(
        f"{folder} holds no checkpoint; name the trained weights with --checkpoint or --weights"
    )


def export_pretrained(
    spec: PipelineSpec, weights: Path | None, output: Path, name: str | None, merges: bool = False
) -> str:
    """The folder appears whole or not at all. Gives the name of the module that it holds."""
    saved = TensorFile(weights) if weights else None
    module = _chosen(spec, name)
    manifest = saved_manifest(saved.path.parent) if saved else None
    if saved and manifest and bases_in(saved.metadata):
        module = _chosen(pinned(spec, manifest.identity), name)  # the hub's may have moved on
    with explaining_os_errors(f"write {output}"):
        if output.exists() and (output.is_file() or any(output.iterdir())):
            raise ConflictError(f"{output} exists already; give --output a new or empty folder")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
            draft, built = Path(scratch, "model"), _trained(spec, module, saved)
            if saved and manifest:
                _check_meaning(spec, module, manifest.identity, saved.path.parent)
            _save(spec, module, built, draft, merges)
            draft.replace(output)
    return module.name


def _check_meaning(spec: PipelineSpec, module: ModuleSpec, saved: Identity, folder: Path) -> None:
    """The order of classes and the adapters' scale show in no shape."""
    among = {name for name, declared in spec.inputs.items() if declared.classes is not None}
    among |= {module.name} if module.args.get("lora") is not None else set()
    untyped = {key: value for key, value in module.args.items() if key != "problem_type"}
    earlier = spec.model_copy(update={"modules": [module.model_copy(update={"args": untyped})]})
    found = [
        differences(saved, identity_of_spec(own), ("input", "module"), among)
        for own in (spec, earlier)
    ]
    if all(found):
        raise OtherModelError(
            f"the weights in {folder} are another model's: {found[0]} changed since they were "
            "trained; export with the spec that trained them"
        )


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


def _trained(spec: PipelineSpec, module: ModuleSpec, saved: TensorFile | None) -> Any:
    built: Any = build(module, resolve(module), seed=spec.seed, dtype=spec.dtype)
    if saved is not None:
        _load(built, module.name, saved)
    config = built.model.config
    if hasattr(config, "use_cache"):  # which hetero switches off for its own runs
        config.use_cache = pretrained(type(config), *_origin(module)).use_cache
    if classes := classes_of(module, spec, config.num_labels):
        config.id2label = dict(enumerate(classes))
        config.label2id = {label: index for index, label in config.id2label.items()}
    kind = type(built.model).__name__
    if "Classification" in kind and not kind.endswith(
        ("TokenClassification", "FrameClassification")
    ):
        config.problem_type = _problem_type(spec, module, config)
    return built


def _load(built: Any, name: str, saved: TensorFile) -> None:
    if built.adapters is not None:
        base = {f"base:{name}": built.adapters.identity["base"]}
        check_same_bases(saved.metadata, base, saved.path)
    weights = ChunkedStateDict(built.state_dict(prefix=f"{name}."))
    own = Without(saved, {key for key in saved.describe() if source_of(key) != name})
    check_fit(own.describe(), weights.describe(), str(saved.path), strict=True)
    with torch.no_grad():
        copy(own, weights)


def _problem_type(spec: PipelineSpec, module: ModuleSpec, config: Any) -> str | None:
    """It decides between a softmax, a sigmoid and neither, and no weight records it."""
    found = problem_type_of(module, spec, config.num_labels, config.problem_type)
    is_trained = module.name in spec.needed(spec.loss)
    if found is None and is_trained and not _has_one_class_a_row(spec, config):
        field = f"modules.{module.name}.args.problem_type"
        raise SpecError(
            f"{field}: the spec's loss does not show how the model's logits become scores; give "
            f"one of {', '.join(PROBLEM_TYPES)}",
            field,
        )
    return found or config.problem_type


def _has_one_class_a_row(spec: PipelineSpec, config: Any) -> bool:
    return any(
        len(declared.classes or ()) == config.num_labels and not declared.ragged
        for declared in spec.inputs.values()
    )


def _save(spec: PipelineSpec, module: ModuleSpec, built: Any, folder: Path, merges: bool) -> None:
    """With the tokenizer or processor that feeds it. If token ids come from elsewhere, its own."""
    model, before = built.model, spec.needed([module.name])
    readers = (m for m in spec.modules if m.type in (*TOKENIZERS, "hf.Processor"))
    reader = next((m for m in readers if m.name in before), module)
    if reader.type == "hf.Processor":
        preprocessor = load_processor(*_origin(reader))
    elif reader.type == "hf.Tokenizer":
        preprocessor = resolve(reader)(**reader.args).tokenizer
    else:
        preprocessor = find_tokenizer(*_origin(reader))
    config = model.config.get_text_config() if hasattr(model, "score") else model.config
    if getattr(config, "pad_token_id", None) == NO_PADDING_TOKEN:
        # With one, transformers takes batches too, but passes over that token at a text's end.
        padding = getattr(preprocessor, "pad_token_id", None)
        is_free = padding is not None and padding not in preprocessor("")["input_ids"][-1:]
        config.pad_token_id = padding if is_free else None
    if built.adapters is None:
        model.save_pretrained(folder)
    elif merges:
        built.adapters.peft.merge_and_unload(safe_merge=True).save_pretrained(folder)
    else:
        built.adapters.save(folder)
    if preprocessor is not None:
        preprocessor.save_pretrained(folder)
    if (settings := sentence_settings(*_origin(reader))) is not None:
        if reader.type == "hf.Tokenizer" and reader.args.get("max_length"):
            settings["max_seq_length"] = reader.args["max_length"]
        (folder / SENTENCE_SETTINGS).write_text(json.dumps(settings))


def _origin(module: ModuleSpec) -> tuple[str, str | None]:
    return module.args["name"], module.args.get("revision")
