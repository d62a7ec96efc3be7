"""What an `hf.*` module must know of the modules around it."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from hetero.errors import ModuleError, SpecError
from hetero.modules.hf.chat import Chat
from hetero.modules.hf.checkpoints import listed, without_optional
from hetero.modules.hf.continuous import Engine
from hetero.modules.hf.generation import Generate
from hetero.modules.hf.generation_plans import choose_batching
from hetero.modules.hf.losses import Padding
from hetero.modules.hf.model import PROBLEM_TYPES, Model
from hetero.modules.hf.padding import TOKENIZERS
from hetero.modules.hf.postprocessing import Decode, Labels, Pool
from hetero.modules.hf.preprocessing import Processor, Tokenizer
from hetero.spec import ModuleSpec, PipelineSpec, source_of
from hetero.spec.fields import canonical_dtype

_ONE_LABEL, _MANY_LABELS, _REGRESSION = PROBLEM_TYPES
# By the first of these that a classifier's logits reach on their way to the loss.
_PROBLEMS = {
    **dict.fromkeys(["CrossEntropyLoss", "Softmax", "LogSoftmax", "MultiMarginLoss"], _ONE_LABEL),
    **dict.fromkeys(["BCEWithLogitsLoss", "Sigmoid", "LogSigmoid", "SoftMarginLoss"], _MANY_LABELS),
    **dict.fromkeys(["MultiLabelSoftMarginLoss", "MultiLabelMarginLoss"], _MANY_LABELS),
    **dict.fromkeys(["MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss"], _REGRESSION),
}
_KEEP_LOGITS = ("Identity", "Cast", "Flatten", "Unflatten", "View", "ViewAs", "Scale")


def fit_to_spec(built: nn.Module, module: ModuleSpec, spec: PipelineSpec) -> nn.Module:
    sources = _sources(module, spec)
    if isinstance(built, Tokenizer):
        generators = [other.name for other in spec.modules if other.type == "hf.Generate"]
        if module.name in spec.needed(generators):
            built.tokenizer.truncation_side = "left"  # a prompt ends with its question
    if isinstance(built, Chat):
        readers = {other.type for other in spec.modules if module in _sources(other, spec)}
        is_shown = module.name in map(source_of, [*spec.outputs, *spec.evaluated])
        built.gives_labels = is_shown or readers != {"hf.Generate"}
        built.is_learned = is_learned(module, spec)
    if isinstance(built, Processor):
        readers = {other.type for other in spec.modules if module in _sources(other, spec)}
        built.feeds_generation = readers == {"hf.Generate"}
    if isinstance(built, Decode):
        before = [other for other in spec.modules if other.name in spec.needed([module.name])]
        built.shows_timestamps = any(other.args.get("return_timestamps") for other in before)
    if isinstance(built, Pool | Labels) and len(module.references) == 1:
        models = [source for source in sources if _is_tokenized(source, spec)]
        built.lacks_mask = bool(models) and module.references != (models[0].name,)
    if isinstance(built, Labels):
        for model in (source for source in sources if source.type == "hf.Model"):
            count = model.args.get("num_labels", len(built.labels))
            if classes := classes_of(model, spec, count):
                built.labels = np.array(classes, object)
            found = problem_type_of(model, spec, len(built.labels), built.problem_type)
            built.problem_type = found or built.problem_type
    if isinstance(built, Model):
        _refuse_random_answers(built, module, spec)
        _refuse_to_train_ties(built, module, spec)
        if built.adapters is not None:
            check_adapters_fit(module, built.adapters.peft.active_peft_config.target_parameters)
        if not isinstance(built, Generate):
            _tell_of_padding(built, module, spec)
        elif tokens := choose_batching(module, spec).cache_tokens:
            built.engine = Engine(built.model, tokens)
    return built


def check_adapters_fit(module: ModuleSpec, target_parameters: Any) -> None:
    """peft adds an adapter of a bare parameter to the weight itself, for each forward."""
    if module.quantize and target_parameters:
        raise SpecError.at(
            f"modules.{module.name}.quantize",
            "adapters on experts' weights need those as floats; drop quantize, or give "
            "target_modules only Linear layers, such as q_proj and v_proj",
        )


def is_learned(chat: ModuleSpec, spec: PipelineSpec) -> bool:
    """Whether the loss reads an hf.Chat's labels."""
    trained = [module for module in spec.modules if module.name in spec.needed(spec.loss)]
    read = {*spec.loss, *(reference for module in trained for reference in module.references)}
    return f"{chat.name}.labels" in read or any(
        chat.name in module.references and f"{module.name}.loss" in read for module in trained
    )


def _tell_of_padding(built: Model, module: ModuleSpec, spec: PipelineSpec) -> None:
    if built.own_loss is None:
        return
    built.is_tokenized = _is_tokenized(module, spec)
    tokenizers = [source for source in _sources(module, spec) if source.type in TOKENIZERS]
    chats = [source.name for source in tokenizers if source.type == "hf.Chat"]
    model: Any = built.model
    built.drops_labels = any(map(module.references.count, chats)) and not model.can_generate()
    ids = [f"{tokenizer.name}.input_ids" for tokenizer in tokenizers]
    if argument_of(module, "labels") in ids:
        padding = Padding._make(getattr(model.config, key, None) for key in Padding._fields)
        built.own_loss = replace(built.own_loss, padding=padding)
    if tokenizers and not built.is_tokenized:
        built.own_loss = replace(built.own_loss, is_certain=False)
    readers = [other.type for other in spec.modules if other.references == (module.name,)]
    is_per_token = built.own_loss.over in ("tokens", "next tokens")
    built.hands_on_mask = built.is_tokenized and (
        "hf.Pool" in readers or ("hf.Labels" in readers and is_per_token)
    )


def _refuse_random_answers(built: Model, module: ModuleSpec, spec: PipelineSpec) -> None:
    """Unless the spec shows that what the checkpoint lacks is to be trained or loaded."""
    if spec.loss or spec.weights or module.args.get("num_labels"):
        return
    read = [*spec.outputs, *(name for other in spec.modules for name in other.references)]
    pooler = [name for name in built.untrained if "pooler" in name.split(".")]
    is_pooler_read = f"{module.name}.pooler_output" in read or "submodule" in module.args
    if random := without_optional(built.untrained) or (is_pooler_read and pooler):
        field = f"modules.{module.name}.args"
        new = "" if isinstance(built, Generate) else ", or give num_labels to train a new head"
        raise SpecError.at(
            field,
            f"its checkpoint lacks {listed(random, 1)}, so its answers would be random; "
            f"name a model that was trained for this{new}",
        )
    built.hides_pooler = bool(pooler)


def _refuse_to_train_ties(built: Model, module: ModuleSpec, spec: PipelineSpec) -> None:
    """Each submodule is a copy. That is exact until a tied weight gets a gradient in one."""

    def refuse(own: str, other: str, _: Tensor) -> None:
        raise ModuleError(
            f"'{own}' of module '{module.name}' is tied to a weight of module '{other}', and "
            "training would part them; use one hf.Model with a device_map, or freeze both"
        )

    for other in spec.modules:
        if other.type == "hf.Model" and other.args.get("name") == module.args["name"]:
            for outside, own in built.ties.items():
                weight = built.model.get_parameter(own)
                if outside.startswith(f"{other.args.get('submodule')}.") and weight.requires_grad:
                    weight.register_hook(partial(refuse, own, other.name))


def classes_of(model: ModuleSpec, spec: PipelineSpec, num_labels: int) -> list[str] | None:
    """Those of a classifier's target. For a new head, also those of the one input that has any."""
    logits = f"{model.name}.logits"
    beside = [name for m in spec.modules if logits in m.references for name in m.references]
    named = {name: given.classes for name, given in spec.inputs.items() if given.classes}
    found = [named[name] for name in named if name in (argument_of(model, "labels"), *beside)]
    if not found and "num_labels" in model.args:
        found = list(named.values())
    return found[0] if len(found) == 1 and len(found[0]) == num_labels else None


def problem_type_of(
    model: ModuleSpec, spec: PipelineSpec, num_labels: int, saved: str | None
) -> str | None:
    """What the spec trains a classifier for, where it shows. `saved` is what its config says."""
    if given := model.args.get("problem_type"):
        return given
    trained = [module for module in spec.modules if module.name in spec.needed(spec.loss)]
    logits = {f"{model.name}.logits"}
    for module in (module for module in trained if logits.intersection(module.references)):
        if problem := _PROBLEMS.get(module.type.removeprefix("torch.nn:")):
            return None if (problem, num_labels) == (_ONE_LABEL, 1) else problem
        if module.type in _KEEP_LOGITS:
            logits.add(module.name)
    read = [*spec.loss, *(reference for module in trained for reference in module.references)]
    if f"{model.name}.loss" not in read:
        return None
    # transformers chooses its own loss so.
    if saved or num_labels == 1:
        return saved or _REGRESSION
    labels = argument_of(model, "labels")
    casts = {module.name: module.args for module in trained if module.type == "Cast"}
    if labels in casts:
        dtype = canonical_dtype(str(next(iter(casts[labels].values()))))
    elif labels in spec.inputs:
        dtype = spec.inputs[labels].dtype
    else:
        return None
    return _MANY_LABELS if "float" in dtype else _ONE_LABEL


def argument_of(module: ModuleSpec, keyword: str) -> str | None:
    """The reference that a module is given under this keyword."""
    return module.named_inputs.get(keyword)


def _is_tokenized(module: ModuleSpec, spec: PipelineSpec) -> bool:
    """Whether it is an hf.Model that gets a tokenizer's attention mask."""
    return module.type == "hf.Model" and any(
        reference in (source.name, f"{source.name}.attention_mask")
        for source in _sources(module, spec)
        for reference in module.references
        if source.type in TOKENIZERS
    )


def _sources(module: ModuleSpec, spec: PipelineSpec) -> list[ModuleSpec]:
    names = set(map(source_of, module.references))
    return [other for other in spec.modules if other.name in names]
