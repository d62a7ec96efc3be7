"""`hf.Model`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hetero.errors import SpecError, did_you_mean, suggest, summarize
from hetero.modules.hf.checkpoints import listed, new_weights, ties_leaving, unused_weights
from hetero.modules.hf.loading import (
    AUTO_CLASSES,
    configuration,
    generating_task,
    load_model,
    meta_model,
)
from hetero.modules.hf.lora import Adapters, add_adapters, check_adapter_arguments, lora_keywords
from hetero.modules.hf.losses import ROUTING, OwnLoss, own_loss, routing_of
from hetero.modules.hf.padding import (
    PaddingRules,
    check_length,
    positions_of,
    without_padding,
)
from hetero.modules.hf.uneven import is_uneven, joined, rows_of

PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")


class Model(nn.Module):
    """A pretrained model, or one `submodule` of it.

    Without a `task` it is the class that was saved. `num_labels` gives a task a new head.
    `dtype` is the type to load in, which a spec gives beside the module's type.
    With `lora` or an `adapter`, its `state_dict` leaves out the frozen base.
    """

    # `fit_to_spec` sets these.
    is_tokenized = False  # its attention mask is an hf.Tokenizer's
    drops_labels = False  # it gets all of an hf.Chat's result, but is no language model
    hands_on_mask = False
    hides_pooler = False

    def __init__(
        self,
        name: str,
        task: str | None = None,
        submodule: str | None = None,
        num_labels: int | None = None,
        problem_type: str | None = None,
        revision: str | None = None,
        lora: Mapping[str, Any] | None = None,
        adapter: str | None = None,
        gradient_checkpointing: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        config = _configured(name, revision, task, num_labels, problem_type)
        check_adapter_arguments(lora, adapter, submodule)
        keywords = lora_keywords(lora, adapter)
        self.adapters = None if keywords is None else Adapters(name, revision, keywords, adapter)
        random_state = torch.get_rng_state()
        model, info = load_model(name, revision, config, task, dtype)
        self.model = model if submodule is None else _submodule(model, submodule)
        self.untrained = new_weights(model, self.model, info, relabels=num_labels is not None)
        self._unused = unused_weights(model, info) if submodule is None else []
        self.ties = {} if submodule is None else ties_leaving(model, submodule)
        if self.untrained and dtype not in (None, config.dtype):
            # Each type draws other numbers, and a seed must give the same head in all of them.
            torch.set_rng_state(random_state)
            drawn = load_model(name, revision, config, task, None)[0].state_dict()
            model.load_state_dict({key: drawn[key] for key in self.untrained}, strict=False)
        if self.adapters is not None:
            self.untrained = self.adapters.add_to(model, self.untrained)
            self.register_state_dict_post_hook(_leave_out_base)
        if gradient_checkpointing:
            _recompute_in_backward(model)
        self._is_whole = hasattr(self.model, "main_input_name")
        takes_text = self._is_whole or hasattr(self.model, "position_embeddings")
        self._positions = positions_of(model, "encoder") if takes_text else None
        self.own_loss: OwnLoss | None = None
        if self._is_whole:
            parameters = inspect.signature(self.model.forward).parameters.values()
            self._parameters_in_order = [
                parameter.name
                for parameter in parameters
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            ]
            self._padding = PaddingRules(self.model, self._parameters_in_order)
            self.own_loss = own_loss(self.model)

    def reports(self, with_new_weights: bool) -> list[str]:
        """How it differs from its checkpoint, as sentences that lack their subject."""
        reports = []
        # SpecAugment's mask has no part in an answer.
        untrained = [name for name in self.untrained if not name.endswith("masked_spec_embed")]
        if untrained and with_new_weights and not self.hides_pooler:
            reports.append(
                f"starts with random values for {listed(untrained, 12)}, which its checkpoint "
                "lacks; train them or load weights before you rely on its answers"
            )
        if self._unused:
            reports.append(
                f"has no place for {listed(self._unused, 3)} of its checkpoint; check that "
                "config.json was saved with these weights"
            )
        return reports

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A lone dict, such as a tokenizer's, stands for keywords."""
        if args and isinstance(args[0], Mapping):
            args, kwargs = args[1:], {**args[0], **kwargs}
        if self.drops_labels:
            kwargs.pop("labels", None)
        if self._is_whole and len(args) <= len(self._parameters_in_order):
            inputs = dict(**dict(zip(self._parameters_in_order, args, strict=False)), **kwargs)
            takes_mask = "attention_mask" in self._parameters_in_order  # FNet does not
            if self.is_tokenized and not takes_mask and "labels" not in inputs:
                inputs = without_padding(inputs)
            is_even = not any(map(is_uneven, inputs.values()))
            return self._of_batch(inputs) if is_even else self._row_by_row(inputs)
        check_length(args[0] if args else kwargs.get("input_ids"), self._positions)
        if isinstance(self.model, nn.ModuleList):
            return _run_layers(self.model, *args, **kwargs)
        return _plain(self.model(*args, **kwargs))

    def _of_batch(self, inputs: dict[str, Any]) -> Any:
        assert self.own_loss is not None
        check_length(inputs.get("input_ids"), self._positions)
        inputs = self._padding.applied(inputs, self.is_tokenized)
        if "labels" in inputs:
            inputs["labels"] = self.own_loss.labels_in(inputs)
        result = _plain(self.model(**inputs))
        if not isinstance(result, dict):
            return result
        if "loss" in result:
            result |= self.own_loss.parts(inputs, result, self.is_tokenized and not self.training)
            if self.own_loss.balances and not self.training:
                result["loss" + ROUTING] = routing_of(self.model, inputs, result)
        if self.hides_pooler:
            result.pop("pooler_output", None)
        if self.hands_on_mask:
            result["attention_mask"] = inputs["attention_mask"]
        return result

    def _row_by_row(self, inputs: dict[str, Any]) -> Any:
        """No mask hides padding from a convolution or a norm, so sound and pictures get none."""
        assert self.own_loss is not None
        results = [self._of_batch(row) for row in rows_of(inputs)]
        if isinstance(results[0], dict) and "loss" in results[0]:
            return joined(results) | self.own_loss.of_all(results)
        return joined(results)


def _leave_out_base(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    module.adapters.leave_out_base(state, f"{prefix}model.")


def _recompute_in_backward(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise SpecError(f"{type(model).__name__} has no gradient_checkpointing; leave it out")
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
    if hasattr(model, "_require_grads_hooks"):  # which only the reentrant kind needs
        model.disable_input_require_grads()


def _plain(result: Any) -> Any:
    """A plain dict, so that no other process needs transformers to read it."""
    return dict(result) if isinstance(result, Mapping) else result


def empty_model(type_name: str, args: Mapping[str, Any]) -> nn.Module:
    """The `model` of an `hf.Model` or an `hf.Generate`, with any adapters, on the meta device."""
    name, revision, submodule = args["name"], args.get("revision"), args.get("submodule")
    try:
        task = generating_task(name, revision) if type_name == "hf.Generate" else args.get("task")
        config = _configured(name, revision, task, args.get("num_labels"), args.get("problem_type"))
        model = meta_model(config, task)
        check_adapter_arguments(args.get("lora"), args.get("adapter"), submodule)
        if (keywords := lora_keywords(args.get("lora"), args.get("adapter"))) is not None:
            with torch.device("meta"):  # some ways to begin need the base's values
                add_adapters(model, keywords | {"init_lora_weights": False})
    except SpecError:
        raise
    except Exception as error:
        raise SpecError(f"{name!r:.100} cannot be read ({summarize(error):.300})") from error
    return model if submodule is None else _submodule(model, submodule)


def _configured(
    name: str,
    revision: str | None,
    task: str | None,
    num_labels: int | None,
    problem_type: str | None,
) -> Any:
    if task is not None and task not in AUTO_CLASSES:
        raise SpecError(f"{task!r:.60} is not a task{suggest(str(task), AUTO_CLASSES)}")
    if num_labels is not None and not (type(num_labels) is int and 0 < num_labels <= 100_000):
        raise SpecError(f"num_labels is {num_labels!r:.60}; give a number from 1 to 100,000")
    if problem_type not in (None, *PROBLEM_TYPES):
        raise SpecError(f"problem_type is {problem_type!r:.60}; use {', '.join(PROBLEM_TYPES)}")
    config = configuration(name, revision)
    if problem_type is not None:
        config.problem_type = problem_type
    if num_labels is not None:
        config.num_labels = num_labels
    return config


def _submodule(model: nn.Module, path: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if path not in modules:
        hint = did_you_mean(str(path), modules) or f"; it has {', '.join(model._modules)}"
        raise SpecError(f"{type(model).__name__} has no submodule {path!r:.60}{hint}")
    return modules[path]


def _run_layers(layers: nn.ModuleList, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """A stack of blocks has no forward of its own. Each gets the same further arguments."""
    for layer in layers:
        result = layer(hidden, *args, **kwargs)
        hidden = result[0] if isinstance(result, tuple) else result
    return hidden
