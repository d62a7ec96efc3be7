"""LoRA adapters, which peft adds to a pretrained model in place, and which alone are its state."""

import copy
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from hetero.errors import SpecError, import_extra, suggest, summarize
from hetero.modules.hf.checkpoints import listed
from hetero.modules.hf.fingerprints import fingerprint_of_files, fingerprint_of_model
from hetero.modules.hf.loading import find_file, read_json

OF_ADAPTERS = "_hetero_of_adapters"
"""The attribute that marks a module which peft has added to an `hf.Model`."""

_CONFIG, _WEIGHTS, _BASE = "adapter_config.json", "adapter_model.safetensors", "hetero_base.json"
_BASE_VERSION = 1
_PREFIX = "base_model.model."  # of each key in peft's files
_MOST_RANK = 4096
# peft's others import code by name, need data before training, or add layers to the base.
_KEYWORDS = (
    *("r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules", "target_parameters"),
    *("bias", "lora_bias", "use_rslora", "use_dora", "init_lora_weights", "fan_in_fan_out"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "task_type"),
    *("layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern"),
)
_OF_LAYERS = ("orthogonal", "pissa", "olora")  # which read a layer's `weight`
_INITIALIZERS = (True, False, "gaussian", *_OF_LAYERS)
_WITHOUT_EFFECT = (
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "megatron_core", "qalora_group_size"),
)


def check_adapter_arguments(lora: Any, adapter: Any, submodule: Any) -> None:
    """As far as can be told with no file, and without peft."""
    if lora is not None and adapter is not None:
        raise SpecError("lora makes new adapters, and adapter names trained ones; give one of them")
    if submodule is not None and (lora, adapter) != (None, None):
        raise SpecError("adapters need the whole model; use a device_map in place of submodule")
    if adapter is not None and not (isinstance(adapter, str) and adapter):
        raise SpecError(f"adapter is {adapter!r:.60}; give a folder or a hub name")
    if lora is None:
        return
    if not isinstance(lora, Mapping):
        raise SpecError(f"lora is {lora!r:.60}; give a map, such as {{r: 8}}")
    for key in (str(key) for key in lora if key not in _KEYWORDS):
        raise SpecError(f"lora takes no {key!r:.60}{suggest(key, _KEYWORDS)}")
    patterns = lora.get("rank_pattern") or {}
    for rank in (lora.get("r", 1), *(patterns.values() if isinstance(patterns, dict) else [None])):
        if not (type(rank) is int and 0 < rank <= _MOST_RANK):
            raise SpecError(f"lora's rank is {rank!r:.60}; give a number from 1 to {_MOST_RANK:,}")
    for key in ("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out", "ensure_weight_tying"):
        if isinstance(lora.get(key), str):  # which would count as true
            raise SpecError(f"lora's {key} is {lora[key]!r:.60}; give true or false")
    for key in ("lora_alpha", "lora_dropout"):
        if type(lora.get(key, 0)) not in (int, float):
            raise SpecError(f"lora's {key} is {lora[key]!r:.60}; give a number")
    if (start := lora.get("init_lora_weights", True)) not in _INITIALIZERS:
        choices = ", ".join(map(str, _INITIALIZERS)).lower()
        raise SpecError(f"lora's init_lora_weights is {start!r:.60}; use one of {choices}")


def lora_keywords(lora: Mapping[str, Any] | None, adapter: str | None) -> dict[str, Any] | None:
    """`LoraConfig`'s, for new or for trained adapters. None if there are neither."""
    if adapter is None:
        return None if lora is None else copy.deepcopy(dict(lora))
    saved = _config_of(adapter)
    keywords = {key: value for key, value in saved.items() if key in _KEYWORDS}
    others = {key for key in saved.keys() - {*_KEYWORDS, *_WITHOUT_EFFECT} if saved[key]}
    if saved.get("peft_type") != "LORA" or others:
        kind = f"uses {min(others)}" if saved.get("peft_type") == "LORA" else "is not LoRA"
        raise SpecError(
            f"the adapter {adapter!r:.100} {kind:.60}; merge it with peft, and name the result"
        )
    if keywords.get("init_lora_weights") == "eva":  # which, unlike others, leaves the base alone
        keywords["init_lora_weights"] = True
    check_adapter_arguments(keywords, None, None)
    return keywords


def add_adapters(model: Any, keywords: Mapping[str, Any], heads: Sequence[str] = ()) -> Any:
    """Freezes all else, and gives peft's wrapper around it. `heads` are trained whole."""
    peft, own = import_extra("peft", "hf", "LoRA"), set(model.modules())
    layers = [name for name, _ in model.named_modules() if name]
    weights = [name for name, _ in model.named_parameters()]
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    linear = [name for name, part in model.named_modules() if _is_linear(part)]
    keywords = dict(keywords)
    keywords["task_type"] = keywords.get("task_type") or ("CAUSAL_LM" if is_causal else None)
    try:
        if heads:
            keywords["modules_to_save"] = [*(keywords.get("modules_to_save") or ()), *heads]
        wrapper = peft.get_peft_model(model, peft.LoraConfig(**keywords))
    except (ValueError, TypeError, AttributeError, NotImplementedError) as error:
        names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
        start = keywords.get("init_lora_weights")
        if isinstance(error, AttributeError) and error.name == "weight" and start in _OF_LAYERS:
            raise SpecError(
                f"peft's init_lora_weights {start} needs Linear layers, which experts are not; "
                f"drop it, or adapt only some of {names:.110}"
            ) from error
        raise SpecError(
            f"peft refuses these adapters ({summarize(error):.130}); target_modules may name "
            f"{names:.110}"
        ) from error
    # peft passes over a name that matches nothing. Those of a checkpoint's experts it has replaced.
    kept = wrapper.active_peft_config.target_modules or ()
    if isinstance(targets := keywords.get("target_modules"), list):
        _check_names("layer", [name for name in targets if name in kept], layers)
    _check_names("weight", keywords.get("target_parameters") or (), weights)
    for part in set(model.modules()) - own:
        vars(part)[OF_ADAPTERS] = True
    return wrapper


def _check_names(kind: str, names: Iterable[str], paths: list[str]) -> None:
    for name in names:
        if not any(f".{path}".endswith(f".{name}") for path in paths):
            length = str(name).count(".") + 1
            endings = dict.fromkeys(".".join(path.split(".")[-length:]) for path in paths)
            hint = suggest(str(name), endings)
            raise SpecError(f"the model has no {kind} {name!r:.60} to adapt{hint:.200}")


class Adapters:
    """Those of one `hf.Model`. `identity` has a digest for the `base`, and for any `adapter`."""

    def __init__(
        self, name: str, revision: str | None, keywords: dict[str, Any], adapter: str | None
    ) -> None:
        """Before the base is loaded, so that adapters of another are refused without that wait."""
        self.identity = {"base": fingerprint_of_model(name, revision)}
        self._name, self._revision, self._keywords = name, revision, keywords
        self._adapter, self._has_base_layers = adapter, False
        if adapter is not None:
            _check_base(adapter, name, self.identity["base"])
            contents = [keywords, fingerprint_of_files([_weights_of(adapter)])]
            text = json.dumps(contents, sort_keys=True).encode()
            self.identity["adapter"] = hashlib.sha256(text).hexdigest()[:32]

    def add_to(self, model: Any, untrained: list[str]) -> list[str]:
        """A new head is trained with them. Gives those of `untrained` that are still random."""
        parents = dict.fromkeys(name.rpartition(".")[0] for name in untrained)
        heads = [path for path in parents if not model.get_submodule(path)._modules]
        self.peft = add_adapters(model, self._keywords, heads)
        norms = [
            f"{path}.{name}"
            for path, part in model.named_modules()
            if getattr(part, "track_running_stats", False)
            for name in part._buffers
        ]
        self._statistics = [name for name in norms if not _is_saved_whole(name)]
        weights = model.state_dict(keep_vars=True)
        self._state = {name for name in weights if weights[name].requires_grad}.union(norms)
        loaded = self._load(self._adapter, heads) if self._adapter else set()
        return [name for name in untrained if _PREFIX + name not in loaded]

    def leave_out_base(self, state: dict[str, Any], prefix: str) -> None:
        """From a `state_dict`, in which the pretrained model's names follow the `prefix`."""
        for key in [key for key in state if key.startswith(prefix)]:
            if key.removeprefix(prefix) not in self._state:
                del state[key]

    def save(self, folder: Path) -> None:
        """For peft's `from_pretrained`."""
        if self._statistics:
            raise SpecError(
                f"peft's folder has no place for {listed(self._statistics, 1)}, which training "
                "changes; export with --merge"
            )
        config, is_folder = self.peft.active_peft_config, os.path.isdir(self._name)
        config.base_model_name_or_path = os.path.abspath(self._name) if is_folder else self._name
        config.revision = self._revision
        self.peft.save_pretrained(folder, save_embedding_layers=self._has_base_layers)
        record = {"version": _BASE_VERSION, "fingerprint": self.identity["base"]}
        (folder / _BASE).write_text(json.dumps(record))

    def _load(self, adapter: str, heads: Sequence[str]) -> set[str]:
        """peft would pass over a tensor that has no place, and leave a missing one as it began."""
        import peft

        saved = safetensors.torch.load(_weights_of(adapter).read_bytes())
        own = peft.get_peft_model_state_dict(self.peft, save_embedding_layers=False)
        new = {
            key: own[key] for key in own if key.removeprefix(_PREFIX).rpartition(".")[0] in heads
        }
        self._has_base_layers = any("lora_" not in key for key in saved.keys() - own.keys())
        try:
            result: Any = peft.set_peft_model_state_dict(self.peft, new | saved)
        except KeyError as error:
            raise _of_another_base(adapter, f"it lacks {error}") from error
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().rpartition("\n")[2].strip().replace(_PREFIX, "")
            raise _of_another_base(adapter, f"{cause:.180}") from error
        if unknown := [key.removeprefix(_PREFIX) for key in result.unexpected_keys]:
            raise _of_another_base(adapter, f"this one has no place for {listed(unknown, 1)}")
        missing = (key.removeprefix(_PREFIX) for key in result.missing_keys if ".lora_" in key)
        if lacking := list(missing):
            raise _of_another_base(adapter, f"it lacks {listed(lacking, 1)}")
        return set(saved)


def is_of_adapters(module: nn.Module) -> bool:
    return OF_ADAPTERS in vars(module)


def _is_linear(part: nn.Module) -> bool:
    return isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D"


def _is_saved_whole(name: str) -> bool:
    return ".modules_to_save." in name or ".original_module." in name


def _config_of(adapter: str) -> dict[str, Any]:
    try:
        config = read_json(adapter, None, _CONFIG)
    except (OSError, ValueError) as error:
        cause = str(error) if isinstance(error, SpecError) else summarize(error)
        raise SpecError(f"the adapter {adapter!r:.100} cannot be read ({cause:.150})") from error
    if config is None:
        raise SpecError(
            f"the adapter {adapter!r:.100} has no {_CONFIG}; name a folder that peft or "
            "`hetero export` wrote"
        )
    return config


def _weights_of(adapter: str) -> Path:
    if (path := find_file(adapter, None, _WEIGHTS)) is None:
        raise SpecError(f"the adapter {adapter!r:.100} has no {_WEIGHTS}; save it as safetensors")
    return Path(path)


def _check_base(adapter: str, name: str, fingerprint: str) -> None:
    """By the base's weights where those are known, and else by its name. Shapes come later."""
    record = read_json(adapter, None, _BASE) or {}
    base = str(_config_of(adapter).get("base_model_name_or_path") or "")
    if record.get("version") == _BASE_VERSION:
        is_same, fix = record.get("fingerprint") == fingerprint, f"delete its {_BASE}"
    else:
        is_same, fix = not base or _is_same_model(base, name, fingerprint), f"edit its {_CONFIG}"
    if not is_same:
        raise SpecError(
            f"the adapter was trained on another base, {base!r:.150} as it then was; name that, "
            f"or {fix} if this is the same model"
        )


def _is_same_model(base: str, name: str, fingerprint: str) -> bool:
    if os.path.isdir(base):
        return fingerprint_of_model(base, None) == fingerprint
    return _last_name(base) == _last_name(os.path.abspath(name))


def _last_name(name: str) -> str:
    """Of a hub name, of a folder that is called after it, or of its place in the hub's cache."""
    return Path(name.partition("/snapshots/")[0]).name.rpartition("--")[2].casefold()


def _of_another_base(adapter: str, cause: str) -> SpecError:
    return SpecError(
        f"the adapter is of another base or task, as {cause}; name the model that "
        f"{os.path.basename(adapter)!r:.40} was trained on"
    )
