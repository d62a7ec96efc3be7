"""Judges what `from_pretrained` did not find in a checkpoint: a new head, or a damaged base."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from hetero.errors import SpecError

# Parts of a base that only some tasks use, and that sound checkpoints therefore lack.
_OPTIONAL_PARTS = {"pooler", "mask_token", "masked_spec_embed", "num_batches_tracked"}


def new_weights(model: Any, part: nn.Module, info: Mapping[str, Any], relabels: bool) -> list[str]:
    """The weights of `part` that start untrained, by their names in `model`, or a `SpecError`.

    `info` is transformers' loading info. `relabels` lets a head have another size than was saved.
    """
    used = set(map(id, part.state_dict(keep_vars=True).values()))
    names = [
        name for name, weight in model.state_dict(keep_vars=True).items() if id(weight) in used
    ]
    resized = {name: sizes for name, *sizes in info["mismatched_keys"]}
    new = [name for name in names if name in info["missing_keys"] or name in resized]
    heads = _heads(model) if new else set()
    in_base = [name for name in new if name.partition(".")[0] not in heads]
    for name in new:
        if name in resized and (name in in_base or not relabels):
            saved, needed = map(list, resized[name])
            raise SpecError(
                f"its checkpoint has '{name}' with shape {saved}, but the model needs {needed}; "
                "use the config.json that was saved with these weights"
            )
    lacking = [name for name in in_base if not _is_optional(model, name)]
    if lacking:
        cause = _cause(model, lacking, info["unexpected_keys"])
        raise SpecError(f"its checkpoint lacks {listed(lacking, 1)}{cause}")
    return new


def without_optional(names: list[str]) -> list[str]:
    return [name for name in names if _OPTIONAL_PARTS.isdisjoint(name.split("."))]


def unused_weights(model: Any, info: Mapping[str, Any]) -> list[str]:
    """Saved weights inside the base that its class does not know, such as an old release's masks.

    Those that only the config keeps out, such as further layers, are a `SpecError`.
    """
    prefix, base = f"{model.base_model_prefix}.", model.base_model
    unused = sorted(
        name
        for name in info["unexpected_keys"]
        if name.removeprefix(prefix).partition(".")[0] in base._modules
        and not _is_optional(model, name)
    )
    if dropped := [name for name in unused if _is_left_out(base, name.removeprefix(prefix))]:
        raise SpecError(
            f"its config.json leaves out {listed(dropped, 1)} of its checkpoint; use the one that "
            "was saved with these weights, or save the smaller model with save_pretrained"
        )
    return unused


def ties_leaving(model: nn.Module, submodule: str) -> dict[str, str]:
    """The weights of `model` outside a submodule that are tied to it, each with its name there."""
    inside = {id(p): name for name, p in model.get_submodule(submodule).named_parameters()}
    return {
        name: inside[id(weight)]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if id(weight) in inside and submodule and not name.startswith(f"{submodule}.")
    }


def listed(names: list[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + more


def _heads(model: Any) -> set[str]:
    """The names of the children and weights that the class adds to its base."""
    import transformers

    added = {
        name
        for name, child in model.named_children()
        if not any(isinstance(part, transformers.PreTrainedModel) for part in child.modules())
    } | {*model._parameters, *model._buffers}
    if model.base_model is not model:
        return added - {model.base_model_prefix}
    if type(model.config) not in transformers.MODEL_MAPPING:
        return set()
    with torch.device("meta"):  # some classes, as T5's, hold the parts of their base directly
        base = transformers.AutoModel.from_config(
            copy.deepcopy(model.config), trust_remote_code=False
        )
    return added - {name.partition(".")[0] for name in base.state_dict()}


def _is_left_out(module: nn.Module, name: str) -> bool:
    """Whether it is in a layer beyond the last, or is a weight that is switched off, as a bias."""
    first, _, rest = name.partition(".")
    if (child := module._modules.get(first)) is not None:
        return _is_left_out(child, rest)
    return isinstance(module, nn.ModuleList) or first in module._parameters


def _is_optional(model: Any, name: str) -> bool:
    parts = _OPTIONAL_PARTS.intersection(name.split("."))
    was_saved_with_head = model.base_model is not model and type(model).__name__ in (
        model.config.architectures or ()
    )
    return bool(parts - {"pooler"} if was_saved_with_head else parts)


def _cause(model: Any, lacking: list[str], unexpected: Collection[str]) -> str:
    ending = lacking[0].removeprefix(f"{model.base_model_prefix}.")
    for name in sorted(unexpected):
        if name.replace("_orig_mod.", "").endswith(ending):
            return (
                f", and has '{name}' instead; save the model itself, not a compiled or wrapped "
                "one, or rename the keys"
            )
    if len(unexpected) >= len(lacking):  # fewer may be just the head of another task
        return (
            f", and has other names such as '{min(unexpected)}'; rename the keys, or use the "
            "config.json that was saved with these weights"
        )
    return "; save the whole model, or use the config.json that was saved with these weights"
