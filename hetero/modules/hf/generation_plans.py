"""Whether an `hf.Generate` batches continuously, and with how large a cache.

It follows from the spec and the model's configuration, so the plan and the worker agree.
"""

import dataclasses
import inspect
from typing import Any, NamedTuple

import torch

from hetero.modules.hf.loading import read_json
from hetero.modules.hf.model import empty_model
from hetero.modules.hf.padding import positions_of
from hetero.spec import ModuleSpec, PipelineSpec
from hetero.spec.device_maps import whereabouts

MOST_SEQUENCES = 64  # in one step
STEP_TOKENS = 512  # a longer prompt is read in several steps, so that the others go on
PAGE_TOKENS = 32
_USUAL_TOKENS, _FEWEST_TOKENS = 16_384, 1024  # of the cache
_SHARE_OF_MAX_MEMORY = 4  # the cache takes one part in so many, unless the spec gives its size
_OTHER_SEARCHES = (
    *("penalty_alpha", "dola_layers", "guidance_scale", "prompt_lookup_num_tokens"),
    *("force_words_ids", "token_healing", "assistant_early_exit"),
)


class Batching(NamedTuple):
    why_plain: str | None
    cache_tokens: int = 0
    cache_bytes: int = 0


def choose_batching(module: ModuleSpec, spec: PipelineSpec) -> Batching:
    if any(other.part_workers for other in spec.modules if other.worker == module.worker):
        return Batching("its worker calls parts on other workers")
    model = empty_model(module.type, module.args)
    reason = _why_unsupported(model) or _why_declined(model, module, spec)
    return Batching(reason) if reason else Batching(None, *_cache_size(model, module, spec))


def _why_declined(model: Any, module: ModuleSpec, spec: PipelineSpec) -> str | None:
    saved = read_json(module.args["name"], module.args.get("revision"), "generation_config.json")
    settings = (saved or {}) | module.args
    if settings.get("num_beams") not in (None, 1) or any(map(settings.get, _OTHER_SEARCHES)):
        return "its search is neither greedy nor sampling"
    if module.args.get("use_cache") is False:
        return "it has use_cache: false"
    if module.compile or spec.autocast_of(module):
        return f"it has {'compile' if module.compile else 'autocast'}"
    table = model.get_input_embeddings()
    for path, part in model.named_modules() if module.places else ():
        is_beside_cache = part is table or type(part).__name__.endswith("Attention")
        if is_beside_cache and whereabouts(path, module.places).is_on_host:
            return f"'{path}' is on the host, away from the cache"
    return None


def _why_unsupported(model: Any) -> str | None:
    config = model.config
    if config.is_encoder_decoder or model.main_input_name != "input_ids":
        return "its model has an encoder"
    if config.get_text_config() is not config:
        return "its model takes more than text"
    rope = str(getattr(config, "rope_parameters", None))
    if "'dynamic'" in rope or "'longrope'" in rope:
        return "its model scales positions by the longest text in a batch"
    if (
        not model._supports_attention_backend
        or "position_ids" not in inspect.signature(model.forward).parameters
        or set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        or bool(getattr(config, "num_kv_shared_layers", 0))
        or bool(getattr(config, "attn_logit_softcapping", None))  # paged attention drops it
        or _has_stray_window(config)
        or not _reaches_paged_cache(model)
    ):
        return f"transformers' paged cache does not fit a {type(model).__name__}"
    return None


def _has_stray_window(config: Any) -> bool:
    """The paged cache obeys a `sliding_window` in the file even if the architecture has none."""
    is_known = any(field.name == "sliding_window" for field in dataclasses.fields(config))
    return bool(getattr(config, "sliding_window", None)) and not is_known


def _reaches_paged_cache(model: Any) -> bool:
    """transformers has no flag for it, so the empty model runs as far as its first keys."""

    class Reached(Exception):
        pass

    class PagedCache:
        def update(self, keys: Any, values: Any, layer: int, kwargs: dict[str, Any]) -> None:
            raise Reached

    ids = torch.zeros(1, 2, dtype=torch.long, device="meta")
    mask = torch.zeros(1, 1, 2, 2, dtype=model.dtype, device="meta")
    try:
        model.eval()(input_ids=ids, position_ids=ids, attention_mask=mask, cache=PagedCache())
    except Exception as error:
        return isinstance(error, Reached)
    return False


def _cache_size(model: Any, module: ModuleSpec, spec: PipelineSpec) -> tuple[int, int]:
    """In tokens and in bytes, with the mask by which a step reads it."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    numbers = 2 * heads * width
    if getattr(config, "kv_lora_rank", None):
        numbers = config.kv_lora_rank + config.qk_rope_head_dim
    positions = positions_of(model, "decoder") or _USUAL_TOKENS
    numbers = numbers * config.num_hidden_layers + min(STEP_TOKENS, positions)
    token_bytes = numbers * getattr(torch, module.dtype or spec.dtype).itemsize
    tokens = min(_USUAL_TOKENS, MOST_SEQUENCES * positions)
    if limits := [size for device, size in (spec.max_memory or {}).items() if device != "cpu"]:
        affordable = max(limits) // _SHARE_OF_MAX_MEMORY // token_bytes
        tokens = min(tokens, max(affordable, min(_FEWEST_TOKENS, positions)))
    tokens = max(tokens, min(module.args.get("max_new_tokens", 0) + _FEWEST_TOKENS, positions))
    tokens = -(-(module.args.get("cache_tokens") or tokens) // PAGE_TOKENS) * PAGE_TOKENS
    return tokens, (tokens + 2 * PAGE_TOKENS) * token_bytes  # transformers keeps two spare pages
