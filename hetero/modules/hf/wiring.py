"""What an `hf.*` module must know of the modules around it."""

from dataclasses import replace

from torch import nn

from hetero.modules.hf.generation import Generate
from hetero.modules.hf.model import PROBLEM_TYPES, Model
from hetero.modules.hf.postprocessing import Decode, Labels, Pool
from hetero.modules.hf.preprocessing import Tokenizer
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
    generators = [other for other in spec.modules if other.type == "hf.Generate"]
    if isinstance(built, Tokenizer):
        if module.name in spec.needed(generator.name for generator in generators):
            built.tokenizer.truncation_side = "left"  # a prompt ends with its question
    elif isinstance(built, Decode):
        sources = _sources(module, spec)
        timed = [source for source in sources if source.args.get("return_timestamps")]
        built.shows_timestamps = any(source in generators for source in timed)
    elif isinstance(built, Pool | Labels) and len(module.references) == 1:
        models = [source for source in _sources(module, spec) if _is_tokenized(source, spec)]
        built.lacks_mask = bool(models) and module.references != (models[0].name,)
    if isinstance(built, Labels):
        for model in (source for source in _sources(module, spec) if source.type == "hf.Model"):
            found = problem_type_of(model, spec, len(built.labels), built.problem_type)
            built.problem_type = found or built.problem_type
    elif isinstance(built, Model) and not isinstance(built, Generate) and built.own_loss:
        built.is_tokenized = _is_tokenized(module, spec)
        tokenizers = [s.name for s in _sources(module, spec) if s.type == "hf.Tokenizer"]
        ids = [f"{tokenizer}.input_ids" for tokenizer in tokenizers]
        built.has_tokenized_labels = argument_of(module, "labels") in ids
        if tokenizers and not built.is_tokenized:
            built.own_loss = replace(built.own_loss, is_certain=False)
        readers = [other.type for other in spec.modules if other.references == (module.name,)]
        is_per_token = built.own_loss.over in ("tokens", "next tokens")
        built.hands_on_mask = built.is_tokenized and (
            "hf.Pool" in readers or ("hf.Labels" in readers and is_per_token)
        )
    return built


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
    return module.inputs.get(keyword) if isinstance(module.inputs, dict) else None


def _is_tokenized(module: ModuleSpec, spec: PipelineSpec) -> bool:
    """Whether it is an hf.Model that gets an hf.Tokenizer's attention mask."""
    return module.type == "hf.Model" and any(
        reference in (source.name, f"{source.name}.attention_mask")
        for source in _sources(module, spec)
        for reference in module.references
        if source.type == "hf.Tokenizer"
    )


def _sources(module: ModuleSpec, spec: PipelineSpec) -> list[ModuleSpec]:
    names = set(map(source_of, module.references))
    return [other for other in spec.modules if other.name in names]
