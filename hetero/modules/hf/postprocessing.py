"""`hf.Pool`, `hf.Decode` and `hf.Labels`: from a model's tensors to what a user wants."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hetero.errors import ModuleError, SpecError, did_you_mean
from hetero.modules.hf.loading import configuration, load_tokenizer

_MODES = ("mean", "cls", "last", "max")


class Pool(nn.Module):
    """One vector a row, from the hidden states of its tokens that are not padding."""

    def __init__(self, mode: str = "mean", normalize: bool = False) -> None:
        super().__init__()
        if mode not in _MODES:
            hint = did_you_mean(str(mode), _MODES) or f"; use {', '.join(_MODES)}"
            raise SpecError(f"{mode!r:.60} is not a mode{hint}")
        self.mode = mode
        self.normalize = normalize

    def forward(self, hidden_states: Any, attention_mask: Any = None) -> Tensor:
        """Either may be the dict that holds it. Without a mask, every token counts."""
        hidden = _part(hidden_states, "last_hidden_state")
        if attention_mask is None:
            mask = hidden.new_ones(hidden.shape[:2], dtype=torch.bool)
        else:
            mask = _part(attention_mask, "attention_mask") != 0
        if hidden.ndim != 3 or mask.shape != hidden.shape[:2]:
            raise ModuleError(
                f"hf.Pool got the shapes {list(hidden.shape)} and {list(mask.shape)}; give it "
                "hidden states of rows × tokens × width, and then their attention mask"
            )
        pooled = self._pooled(hidden, mask[..., None])
        return nn.functional.normalize(pooled, dim=1) if self.normalize else pooled

    def _pooled(self, hidden: Tensor, mask: Tensor) -> Tensor:
        if self.mode == "mean":
            wide = torch.promote_types(hidden.dtype, torch.float32)
            total = hidden.masked_fill(~mask, 0).sum(1, dtype=wide)
            return (total / mask.sum(1).clamp(min=1)).to(hidden.dtype)
        if self.mode == "max":
            return hidden.masked_fill(~mask, torch.finfo(hidden.dtype).min).amax(1)
        # Padding may be on either side.
        position = (mask.long() if self.mode == "cls" else mask.cumsum(1)).argmax(1, keepdim=True)
        return hidden.take_along_dim(position, 1).squeeze(1)


class Decode(nn.Module):
    """A text for each row of tokens, without the special ones."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokenizer = load_tokenizer(name)

    def forward(self, tokens: Any) -> list[str]:
        tokens = _part(tokens, "input_ids")
        if tokens.ndim != 2 or tokens.is_floating_point():
            raise ModuleError("hf.Decode takes rows of token ids, such as hf.Generate gives")
        return self.tokenizer.batch_decode(tokens.tolist(), skip_special_tokens=True)


class Labels(nn.Module):
    """Each row's best `label` and its `score`, or with a `top_k` above 1, a list of each."""

    def __init__(self, name: str, top_k: int = 1) -> None:
        super().__init__()
        if type(top_k) is not int or top_k < 1:
            raise SpecError(f"top_k is {top_k!r:.60}; give a whole number above 0")
        config = configuration(name)
        self.labels = [config.id2label[index] for index in range(config.num_labels)]
        self.top_k = top_k
        self.problem_type = getattr(config, "problem_type", None)

    def forward(self, logits: Any) -> dict[str, Any]:
        logits = _part(logits, "logits")
        if logits.ndim != 2 or logits.shape[1] != len(self.labels):
            raise ModuleError(
                f"hf.Labels has {len(self.labels)} labels, but got logits of shape "
                f"{list(logits.shape)}; give it the `name` of the model that made them"
            )
        scores, indices = self._scores(logits).topk(min(self.top_k, len(self.labels)))
        labels = [[self.labels[index] for index in row] for row in indices.tolist()]
        if self.top_k == 1:
            return {"label": [row[0] for row in labels], "score": scores[:, 0]}
        return {"label": labels, "score": scores}

    def _scores(self, logits: Tensor) -> Tensor:
        """As transformers' own pipelines choose them."""
        if self.problem_type == "regression":
            return logits
        is_each_alone = self.problem_type == "multi_label_classification" or len(self.labels) == 1
        return logits.sigmoid() if is_each_alone else logits.softmax(1)


def _part(value: Any, key: str) -> Tensor:
    found = value.get(key) if isinstance(value, Mapping) else value
    if not isinstance(found, Tensor):
        raise ModuleError(f"it needs a tensor, or a dict that has one under '{key}'")
    return found
