"""`hf.Pool`, `hf.Decode` and `hf.Labels`: from a model's tensors to what a user wants."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hetero.adapters import ragged
from hetero.errors import ModuleError, SpecError, suggest
from hetero.modules.hf.answers import before_stop
from hetero.modules.hf.loading import configuration, load_tokenizer
from hetero.modules.hf.padding import IGNORED

_MODES = ("mean", "cls", "last", "max", "mean_sqrt_len", "weighted_mean")


class Pool(nn.Module):
    """One vector a row, from the hidden states of its tokens that are not padding.

    The vectors of several modes are joined. The first tokens of each row are left out too, as many
    as `prompt_lengths` gives for the `prompt_name`.
    """

    lacks_mask = False  # `fit_to_spec` tells it if it gets padded rows without their mask

    def __init__(
        self,
        mode: str | list[str] = "mean",
        normalize: bool = False,
        prompt_lengths: dict[str, int] | None = None,
        prompt_name: str | None = None,
    ) -> None:
        super().__init__()
        self.modes = mode if isinstance(mode, list) and mode else [mode]
        for own in self.modes:
            if own not in _MODES:
                raise SpecError(f"{own!r:.60} is not a mode{suggest(str(own), _MODES)}")
        self.prompt_lengths, self.prompt_name = dict(prompt_lengths or {}), prompt_name
        if not {*map(type, self.prompt_lengths.values())} <= {int}:
            raise SpecError(f"prompt_lengths is {prompt_lengths!r:.60}; give numbers by name")
        if prompt_name is not None and prompt_name not in self.prompt_lengths:
            raise SpecError(f"prompt_name is {prompt_name!r:.60}; name one of its prompt_lengths")
        self.normalize = normalize

    def forward(
        self, hidden_states: Any, attention_mask: Any = None, *, prompt_name: str | None = None
    ) -> Tensor:
        """Either may be the dict that holds it. Without a mask, every token counts."""
        hidden = _part(hidden_states, "last_hidden_state")
        if self.lacks_mask and self.modes != ["cls"]:
            _refuse_unmasked(hidden)
        hidden, mask = _with_mask(hidden, hidden_states, attention_mask)
        if hidden.ndim != 3 or mask.shape != hidden.shape[:2]:
            raise ModuleError(
                f"hf.Pool got the shapes {list(hidden.shape)} and {list(mask.shape)}; give it "
                "hidden states of rows × tokens × width, and then their attention mask"
            )
        places = mask.cumsum(1)[..., None]  # from 1, on whichever side the padding is
        skipped = self.prompt_lengths.get(prompt_name or self.prompt_name or "", 0)
        counted = mask[..., None] & (places > skipped)
        pooled = torch.cat([_pooled(mode, hidden, counted, places) for mode in self.modes], 1)
        return nn.functional.normalize(pooled, dim=1) if self.normalize else pooled


def _pooled(mode: Any, hidden: Tensor, mask: Tensor, places: Tensor) -> Tensor:
    if mode == "max":
        return hidden.masked_fill(~mask, torch.finfo(hidden.dtype).min).amax(1)
    if mode in ("cls", "last"):  # padding may be on either side
        position = (mask.long() if mode == "cls" else mask.cumsum(1)).argmax(1, keepdim=True)
        return hidden.take_along_dim(position, 1).squeeze(1)
    wide = torch.promote_types(hidden.dtype, torch.float32)
    terms, weights = hidden.masked_fill(~mask, 0), mask
    if mode == "weighted_mean":
        terms, weights = terms * places.to(wide), mask * places
    count = weights.sum(1).clamp(min=1).to(wide)
    divisor = count.sqrt() if mode == "mean_sqrt_len" else count
    return (terms.sum(1, dtype=wide) / divisor).to(hidden.dtype)


class Decode(nn.Module):
    """A text for each row of tokens, without the special ones."""

    shows_timestamps = False  # `fit_to_spec` tells it if Whisper was asked for them

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__()
        self.tokenizer = load_tokenizer(name, revision)

    def forward(self, tokens: Any, *, stop: Sequence[str] = ()) -> list[str]:
        """A CTC model's result may stand for its likeliest tokens. `stop` is a request's."""
        is_ctc = type(self.tokenizer).__name__.endswith("CTCTokenizer")
        if is_ctc and isinstance(tokens, Mapping) and "logits" in tokens:
            return [self.tokenizer.decode(row.argmax(-1)) for row in tokens["logits"].unbind()]
        tokens = _part(tokens, "input_ids")
        if tokens.ndim != 2 or tokens.is_floating_point():
            raise ModuleError("hf.Decode takes rows of token ids, such as hf.Generate gives")
        options = {"decode_with_timestamps": True} if self.shows_timestamps else {}
        # CTC's padding token is what tells a doubled letter from a long one.
        options["skip_special_tokens"] = not is_ctc
        rows = (row[row != IGNORED].tolist() for row in tokens.cpu().unbind())
        return [before_stop(self.tokenizer.decode(row, **options), stop) for row in rows]


class Labels(nn.Module):
    """Each row's best `label` and its `score`, or with a `top_k` above 1, a list of each.

    From a token classifier's logits, a row has those for each of its tokens.
    """

    lacks_mask = False  # as for `Pool`

    def __init__(self, name: str, top_k: int = 1, revision: str | None = None) -> None:
        super().__init__()
        if type(top_k) is not int or top_k < 1:
            raise SpecError(f"top_k is {top_k!r:.60}; give a whole number above 0")
        config = configuration(name, revision)
        self.labels = np.array([config.id2label[at] for at in range(config.num_labels)], object)
        self.top_k = top_k
        self.problem_type = getattr(config, "problem_type", None)

    def forward(self, logits: Any, attention_mask: Any = None) -> dict[str, Any]:
        values = _part(logits, "logits")
        if values.ndim not in (2, 3):
            raise ModuleError(
                f"hf.Labels got logits of shape {list(values.shape)}; give it those of a "
                "classifier of rows or of tokens"
            )
        if values.shape[-1] != len(self.labels):
            raise ModuleError(
                f"the model that hf.Labels names has {len(self.labels)} labels, but the logits "
                f"have {values.shape[-1]}; name the classifier that made them, or its export if "
                "its head is new"
            )
        if values.ndim == 2:
            return self._best(values)
        if self.lacks_mask:
            _refuse_unmasked(values)
        values, mask = _with_mask(values, logits, attention_mask)
        best, lengths = self._best(values[mask]), mask.sum(1)
        ends = pairwise([0, *lengths.cumsum(0).tolist()])
        return {
            "label": [best["label"][start:stop] for start, stop in ends],
            "score": ragged.with_lengths(best["score"], lengths),
        }

    def _best(self, logits: Tensor) -> dict[str, Any]:
        scores, indices = self._scores(logits).topk(min(self.top_k, len(self.labels)))
        if self.top_k == 1:
            scores, indices = scores[:, 0], indices[:, 0]
        return {"label": self.labels[indices.cpu().numpy()].tolist(), "score": scores}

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


def _with_mask(values: Tensor, holder: Any, given: Any) -> tuple[Tensor, Tensor]:
    """Padded values, and which of their tokens count. `holder` is what the values came in."""
    if values.is_nested:
        rows = list(ragged.rows_of(values))
        ones = [row.new_ones(len(row), dtype=torch.bool) for row in rows]
        return pad_sequence(rows, batch_first=True), pad_sequence(ones, batch_first=True)
    if given is None and isinstance(holder, Mapping):
        given = holder.get("attention_mask")
    if given is None:
        return values, values.new_ones(values.shape[:2], dtype=torch.bool)
    return values, _part(given, "attention_mask") != 0


def _refuse_unmasked(values: Tensor) -> None:
    if len(values) > 1:
        raise ModuleError(
            "it cannot tell these texts' tokens from their padding; give it the hf.Tokenizer's "
            "result as a second input"
        )
