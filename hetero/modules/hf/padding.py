"""A model's positions, and what it must be given so that padding does not change a row's answer."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from hetero.adapters import ragged
from hetero.errors import ModuleError

IGNORED = -100
"""In the place of a token: no loss counts it, and hf.Decode leaves it out."""
NO_PADDING_TOKEN = -1
TOKENIZERS = ("hf.Tokenizer", "hf.Chat")
"""The types that pad each row to the longest, and give an attention mask."""

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids")


def positions_of(model: Any, side: Literal["encoder", "decoder"]) -> int | None:
    """The most tokens that it takes. None if its config sets no limit."""
    configs = getattr(model.config, side, None), getattr(model.config, "text_config", None)
    config = next((config for config in configs if hasattr(config, "model_type")), model.config)
    is_stretched = "factor" in (getattr(config, "rope_parameters", None) or {})
    if is_stretched or not getattr(config, "position_biased_input", True):  # DeBERTa's are relative
        return None
    for key in ("max_position_embeddings", f"max_{side}_position_embeddings", "max_seq_len"):
        if (count := getattr(config, key, None) or 0) > 0:
            return count - _first_position(model)
    return None


def _first_position(model: Any) -> int:
    """RoBERTa and its kin number a text's tokens themselves, from after the padding token's id."""
    for part in model.modules():
        table = getattr(part, "position_embeddings", None)
        if getattr(table, "padding_idx", None) is not None and hasattr(part, "padding_idx"):
            return part.padding_idx + 1
    return 0


def check_length(ids: Any, positions: int | None) -> None:
    if not (isinstance(ids, Tensor) and ids.ndim == 2):
        return
    if not ids.shape[1]:
        raise _no_tokens()
    if positions is not None and ids.shape[1] > positions and not ids.is_floating_point():
        raise ModuleError(
            f"a text has {ids.shape[1]:,} tokens, and the model takes {positions:,}; shorten it, "
            f"or give the hf.Tokenizer a max_length of at most {positions}"
        )


def with_padding_moved(inputs: dict[str, Any], to_front: bool) -> dict[str, Any]:
    mask = (inputs["attention_mask"] != 0).long()
    if not mask.shape[1]:
        raise _no_tokens()
    shifts = -mask.flip(1).argmax(1) if to_front else mask.argmax(1)
    places = (torch.arange(mask.shape[1], device=mask.device) + shifts[:, None]) % mask.shape[1]
    return inputs | {key: inputs[key].gather(1, places) for key in _PER_TOKEN if key in inputs}


def without_padding(inputs: dict[str, Any]) -> dict[str, Any]:
    """As jagged tensors."""
    kept = inputs["attention_mask"] != 0
    keys = [key for key in _PER_TOKEN if key in inputs]
    return inputs | {key: ragged.with_lengths(inputs[key][kept], kept.sum(1)) for key in keys}


class PaddingRules:
    """A classifier reads a text at its first token or at its last, so either side can be wrong."""

    def __init__(self, model: Any, parameters: Collection[str]) -> None:
        config = model.config.get_text_config() if hasattr(model, "score") else model.config
        self._is_classifier = type(model).__name__.endswith("ForSequenceClassification")
        self._takes_positions = "position_ids" in parameters and not _first_position(model)
        self._leads = getattr(config, "summary_type", None) == "last"  # as XLNet's
        self._filler = None
        # Those of GPT's kind read the last token that is not their config's padding token.
        if self._is_classifier and (hasattr(model, "score") or config.model_type == "ctrl"):
            if getattr(config, "pad_token_id", None) in (None, NO_PADDING_TOKEN):
                config.pad_token_id, self._leads = NO_PADDING_TOKEN, True
            else:
                self._filler = config.pad_token_id

    def applied(self, inputs: dict[str, Any], is_tokenized: bool) -> dict[str, Any]:
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        is_text = isinstance(ids, Tensor) and isinstance(mask, Tensor) and ids.shape == mask.shape
        if not (is_text and (self._is_classifier or is_tokenized)) or "position_ids" in inputs:
            return inputs
        if self._is_classifier:
            inputs = with_padding_moved(inputs, self._leads)
        kept = inputs["attention_mask"] != 0
        if self._filler is not None:
            is_after_text = kept.flip(1).cumsum(1).flip(1) == 0
            inputs["input_ids"] = inputs["input_ids"].masked_fill(is_after_text, self._filler)
        if kept[:, 0].all():
            return inputs
        if (self._is_classifier or "labels" not in inputs) and not kept.any(1).all():
            raise _no_tokens()
        if not self._takes_positions:
            return inputs
        return inputs | {"position_ids": ((kept.cumsum(1) > 0).cumsum(1) - 1).clamp(min=0)}


def labels_without_padding(inputs: Mapping[str, Any], config: Any, is_causal: bool) -> Tensor:
    """For labels that are an hf.Tokenizer's ids."""
    labels, mask = inputs["labels"], inputs.get("attention_mask")
    if config.is_encoder_decoder:  # then the mask is another text's
        is_padding = labels == config.pad_token_id
        ends_with_one = config.pad_token_id == config.eos_token_id
        return labels.masked_fill(is_padding & (is_padding.cumsum(1) > ends_with_one), IGNORED)
    if mask is None or mask.shape != labels.shape:
        return labels
    is_padding = mask == 0
    if is_causal:  # nor is a text's first token to be told from the padding before it
        is_padding = is_padding | torch.nn.functional.pad(is_padding[:, :-1], (1, 0))
    return labels.masked_fill(is_padding, IGNORED)


def _no_tokens() -> ModuleError:
    return ModuleError("a text has no tokens, so the model has nothing to read; leave it out")
