"""What a pretrained model's own loss is a mean over, so that batches can be weighed by it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from hetero.modules.hf.padding import IGNORED, labels_without_padding

DIVISOR = "_divisor"
"""After the key of a mean in a model's result, it gives the key of what that mean divides by."""
ROUTING = "_routing"
"""After `loss`, in eval mode, it gives the key of the sums that a balancing loss is made of."""

# Their labels are shifted by the caller, as are those of a seq2seq model's decoder.
_TAKE_SHIFTED_LABELS = ("trocr", "xlm", "xlnet", "cpmant")


class Padding(NamedTuple):
    """What a config tells of the padding among labels that are a tokenizer's ids."""

    is_encoder_decoder: bool
    pad_token_id: int | None
    eos_token_id: Any


@dataclass(frozen=True)
class OwnLoss:
    """`over` is None for a sum. Unless `is_certain`, it is a guess, which its user must check."""

    over: Literal["rows", "classes", "tokens", "next tokens", "spans"] | None
    is_certain: bool = True
    balances: bool = False  # it has a further term, for how evenly a whole batch uses the experts
    padding: Padding | None = None

    def labels_in(self, inputs: Mapping[str, Any]) -> Any:
        if self.padding is None:
            return inputs["labels"]
        return labels_without_padding(inputs, self.padding, self.over == "next tokens")

    @property
    def means(self) -> dict[str, str]:
        """The results whose mean the loss is, each with the argument that holds its targets."""
        if self.over == "spans":
            return {"start_loss": "start_positions", "end_loss": "end_positions"}
        return {"loss": "labels"}

    @property
    def is_over_tokens(self) -> bool:
        return self.over in ("tokens", "next tokens", "spans")

    def divisor(self, targets: Any, rows: int, tokens: int) -> Tensor:
        """For a batch of so many `rows`, each of so many `tokens`."""
        if self.over in (None, "rows") or not isinstance(targets, Tensor):
            return torch.tensor(rows)
        if self.over == "classes" and targets.is_floating_point():
            return torch.tensor(rows)
        if self.over == "spans":  # an answer beyond the text is ignored
            return (targets < tokens).sum()
        return ((targets[..., 1:] if self.over == "next tokens" else targets) != IGNORED).sum()

    def parts(
        self, inputs: Mapping[str, Any], result: Mapping[str, Any], masks_padding: bool
    ) -> dict[str, Tensor]:
        """What to add to a result that has a loss: its `means`, and their divisors."""
        rows = len(next(v for v in inputs.values() if isinstance(v, Tensor) and v.ndim))
        parts, tokens = {}, 0
        for key, argument in self.means.items():
            targets = inputs.get(argument)
            if self.over == "spans":
                logits = result[key.replace("loss", "logits")]
                if masks_padding:  # transformers counts it among the places where an answer may be
                    logits = logits.masked_fill(inputs["attention_mask"] == 0, -torch.inf)
                    targets = _beyond_if_padding(inputs[argument], inputs["attention_mask"])
                tokens = logits.shape[1]
                places = torch.as_tensor(targets).flatten().clamp(0, tokens)
                parts[key] = nn.functional.cross_entropy(logits, places, ignore_index=tokens)
            parts[key + DIVISOR] = self.divisor(targets, rows, tokens)
        if self.over == "spans" and masks_padding:
            parts["loss"] = (parts["start_loss"] + parts["end_loss"]) / 2
        return parts

    def of_all(self, results: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        """The loss and its `parts` for one batch, from the results of its rows."""
        parts = {}
        for key in self.means:
            weighed = [(result[key], int(result[key + DIVISOR])) for result in results]
            total = parts[key + DIVISOR] = torch.tensor(sum(count for _, count in weighed))
            shares = [loss * count for loss, count in weighed if count] or [results[0][key]]
            parts[key] = torch.stack(shares).sum() / (1 if self.over is None else total)
        return parts | {"loss": torch.stack([parts[key] for key in self.means]).mean()}


def routing_of(model: Any, inputs: Mapping[str, Any], result: Mapping[str, Any]) -> Tensor:
    """For each expert: how often it was chosen, times the loss's factor, and its summed chances.

    Unlike a balancing loss, these add up over batches. They are zeros if the model's is not the
    usual one, of the Switch Transformer.
    """
    config, nothing = model.config.get_text_config(), torch.zeros(2, 1)
    layers, mask = result.get("router_logits"), inputs.get("attention_mask")
    count, factor = getattr(config, "num_experts_per_tok", None), _balancing_factor(model)
    if not (count and factor and "aux_loss" in result and isinstance(layers, tuple)):
        return nothing
    chances = torch.cat([logits.detach().flatten(0, -2).softmax(-1) for logits in layers])
    if mask is not None and len(chances) == mask.numel() * len(layers):
        chances = chances[mask.flatten().repeat(len(layers)).to(chances.device) != 0]
    experts = chances.shape[1]
    chosen = chances.topk(count).indices.flatten().bincount(minlength=experts)
    routing = torch.stack([chosen * (factor * experts), chances.float().sum(0)])
    is_usual = math.isclose(
        balancing_loss(routing), factor * result["aux_loss"].item(), rel_tol=0.01
    )
    return routing if is_usual else nothing


def balancing_loss(routing: Tensor) -> float:
    chosen, chances = routing.double()
    return (chosen @ chances / chances.sum().square().clamp(min=1e-9)).item()


def _balancing_factor(model: Any) -> float | None:
    """None where it is not known."""
    holders = model, model.config.get_text_config()
    names = "router_aux_loss_coef", "aux_loss_coef"
    return next((getattr(h, name) for h in holders for name in names if hasattr(h, name)), None)


def own_loss(model: Any) -> OwnLoss:
    loss = _main_loss(model)
    has_routers = getattr(model.config.get_text_config(), "output_router_logits", False)
    if not has_routers or (factor := _balancing_factor(model)) == 0:
        return loss
    return replace(loss, is_certain=False, balances=factor is not None)


def _main_loss(model: Any) -> OwnLoss:
    from transformers.models.auto import modeling_auto

    name, config = type(model).__name__, model.config

    def is_for(task: str) -> bool:
        return name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values()

    if is_for("CTC"):
        is_sum = getattr(config, "ctc_loss_reduction", None) == "sum"
        return OwnLoss(None if is_sum else "rows", is_certain=is_sum)
    if is_for("QUESTION_ANSWERING") and config.model_type != "lxmert":
        return OwnLoss("spans")
    if is_for("TOKEN_CLASSIFICATION") or is_for("MASKED_LM"):
        return OwnLoss("tokens")
    if model.can_generate() and config.is_encoder_decoder:
        return OwnLoss("tokens", is_for("SEQ_TO_SEQ_CAUSAL_LM"))
    if model.can_generate():
        is_decoder_half = getattr(type(config), "is_encoder_decoder", False)
        if is_decoder_half or config.model_type in _TAKE_SHIFTED_LABELS:
            return OwnLoss("tokens", is_certain=False)
        return OwnLoss("next tokens", is_for("CAUSAL_LM"))
    is_classifier = name.endswith(("SequenceClassification", "ImageClassification"))
    return OwnLoss("classes", is_classifier or is_for("AUDIO_CLASSIFICATION"))


def _beyond_if_padding(places: Tensor, mask: Tensor) -> Tensor:
    """Places that lie past their own row's text are moved past the batch's, and so are ignored."""
    places = places.flatten()
    return places.masked_fill(places >= mask.sum(1), mask.shape[1])
