"""The modules of a spec that computes what sentence-transformers does, from the model's files."""

from collections.abc import Mapping
from typing import Any

from hetero.errors import SpecError
from hetero.modules.hf.loading import read_json, sentence_settings
from hetero.modules.hf.preprocessing import Tokenizer
from hetero.modules.hf.sentence_layers import (
    LAYERS,
    layer_config,
    listed_modules,
    torch_module,
    weights_of_layer,
)

Fields = dict[str, Any]

# By the library's name: hf.Pool's, and the flag of older files. The order is that of those flags.
_POOLING = {
    "cls": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
# Settings of the Transformer module that are reproduced, or that `encode` does not depend on.
_KNOWN_SETTINGS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
    *("module_output_name", "unpad_inputs", "query_length", "document_length"),
)
_OWN_MODULE = "write a spec with a module of your own for it"


def library_settings(name: str) -> Mapping[str, Any]:
    return read_json(name, None, "config_sentence_transformers.json") or {}


def positions_in(config: Any) -> int | None:
    return max(getattr(config, "max_position_embeddings", None) or 0, 0) or None


def refuse_unknown_modules(name: str) -> None:
    listed = listed_modules(name, None)
    for _, kind in listed or ():
        if kind not in ("Transformer", "Pooling", *LAYERS):
            raise _cannot_reproduce(kind)
    if listed is not None and listed[:1] != [("", "Transformer")]:
        raise SpecError(
            "its first module is not a Transformer in the model's own folder; load the model in "
            "sentence-transformers, and save it again"
        )


def embedding_fields(name: str, config: Any) -> Fields:
    """A model that the library did not save is pooled by the mean, as it is there."""
    listed = _checked_modules(name, "feature-extraction", "last_hidden_state")
    tokens, tokenizer = _tokens(name, config)
    pool: Fields = {"mode": "mean"}
    layers = []
    if listed is not None:
        if [kind for _, kind in listed[:1]] != ["Pooling"]:
            found = f"{listed[0][1]!r:.100}" if listed else "nothing"
            raise SpecError(f"its Transformer is followed by {found}, not Pooling; {_OWN_MODULE}")
        pool = _pooling(name, listed[0][0], tokenizer)
        layers = _layers(name, listed[1:])
        if [kind for _, kind in listed[1:2]] == ["Normalize"]:
            pool["normalize"] = True
            del layers[0]
    inputs = ["model.last_hidden_state", "tokens.attention_mask"]
    modules = [
        tokens,
        {"name": "model", "type": "hf.Model", "args": _encoder_args(name, config)},
        {"name": "pooled", "type": "hf.Pool", "args": pool, "inputs": inputs},
        *layers,
    ]
    fields = {"task": "embeddings", "inputs": {"text": {"dtype": "string"}}, "modules": modules}
    if size := library_settings(name).get("truncate_dim"):
        modules.append({"name": "parts", "type": "Split", "args": {"split_size": size, "dim": 1}})
        modules.append({"name": "embedding", "type": "Identity", "inputs": "parts.0"})
    modules[-1]["name"] = "embedding"
    return fields


def rerank_fields(name: str, config: Any, dtype: str) -> Fields:
    for _, kind in _checked_modules(name, "sequence-classification", "logits") or ():
        raise _cannot_reproduce(kind)
    if config.num_labels != 1:
        raise SpecError(
            f"it gives {config.num_labels} scores for a pair, and a ranking takes one; write a "
            "spec that picks one of them"
        )
    activation = (
        library_settings(name).get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Sigmoid"
    )
    score: Fields = {"name": "score", "type": torch_module(activation), "inputs": "model.logits"}
    if dtype.endswith("16"):  # in which good documents would tie
        score |= {"dtype": "float32", "cast_out": False}
    return {
        "task": "rerank",
        "inputs": {"query": {"dtype": "string"}, "document": {"dtype": "string"}},
        "modules": [
            _tokens(name, config)[0] | {"inputs": ["query", "document"]},
            {"name": "model", "type": "hf.Model", "args": {"name": name}},
            score,
        ],
    }


def _checked_modules(name: str, task: str, output: str) -> list[tuple[str, str]] | None:
    """Those after the Transformer, which must take plain text. None without a modules.json."""
    listed = listed_modules(name, None)
    if listed is None:
        return None
    settings = sentence_settings(name, None) or {}
    plain = {"method": "forward", "method_output_name": output}
    modalities = settings.get("modality_config") or {"text": plain}
    unknown = [key for key, value in settings.items() if value and key not in _KNOWN_SETTINGS]
    if settings.get("transformer_task", task) != task:
        unknown.append("transformer_task")
    if modalities != {"text": plain}:
        unknown.append("modality_config")
    for key in unknown:
        raise SpecError(
            f"its Transformer module has the {key} {settings[key]!r:.100}, which hetero cannot "
            f"reproduce; {_OWN_MODULE}"
        )
    return listed[1:]


def _tokens(name: str, config: Any) -> tuple[Fields, Tokenizer]:
    settings = library_settings(name)
    args: Fields = {}
    if prompts := {key: text or "" for key, text in (settings.get("prompts") or {}).items()}:
        args["prompts"] = prompts
        if prompts.get(settings.get("default_prompt_name")):
            args["prompt_name"] = settings["default_prompt_name"]
    if not any(prompts.values()):
        args = {}
    tokenizer = Tokenizer(name, **args)
    most = tokenizer.max_length or min(tokenizer.limit, positions_in(config) or tokenizer.limit)
    args = {"name": name, "max_length": most, **args}
    return {"name": "tokens", "type": "hf.Tokenizer", "args": args, "device": "cpu"}, tokenizer


def _encoder_args(name: str, config: Any) -> Fields:
    """Without any head or decoder that it was saved with."""
    saved = (config.architectures or [""])[0]
    if config.is_encoder_decoder and not saved.endswith("EncoderModel"):
        return {"name": name, "task": "base", "submodule": "encoder"}
    is_base = saved.endswith("Model") and "Head" not in saved
    return {"name": name} if is_base else {"name": name, "task": "base"}


def _pooling(name: str, path: str, tokenizer: Tokenizer) -> Fields:
    config = read_json(name, None, f"{path}/config.json")
    if config is None:
        raise SpecError(f"its Pooling module has no {path}/config.json; save the model again")
    flagged = [mode for mode, (_, flag) in _POOLING.items() if config.get(f"pooling_mode_{flag}")]
    given = config.get("pooling_mode") or flagged or "mean"
    modes = []
    for mode in [given] if isinstance(given, str) else given:
        if mode not in _POOLING:
            raise _cannot_reproduce(f"Pooling({mode})")
        modes.append(_POOLING[mode][0])
    args: Fields = {"mode": modes if modes[1:] else modes[0]}
    if tokenizer.prompts and not config.get("include_prompt", True):
        args["prompt_lengths"] = {key: tokenizer.prompt_length(key) for key in tokenizer.prompts}
        if tokenizer.prompt_name:
            args["prompt_name"] = tokenizer.prompt_name
    return args


def _layers(name: str, listed: list[tuple[str, str]]) -> list[Fields]:
    layers = []
    for number, (path, kind) in enumerate(listed, 1):
        if kind not in LAYERS:
            raise _cannot_reproduce(kind)
        config = layer_config(name, None, path, kind)
        if "activation_function" in config:
            torch_module(config["activation_function"])
        if kind != "Normalize":
            weights_of_layer(name, None, path)
        args = {"name": name, "path": path}
        layers.append({"name": f"layer{number}", "type": "hf.Layer", "args": args})
    return layers


def _cannot_reproduce(kind: str) -> SpecError:
    return SpecError(
        f"it has the module {kind!r:.100}, which hetero cannot reproduce; {_OWN_MODULE}"
    )
