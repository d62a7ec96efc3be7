"""`hf.Model`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hetero.errors import SpecError, did_you_mean, summarize
from hetero.modules.hf.checkpoints import listed, new_weights, unused_weights
from hetero.modules.hf.loading import (
    AUTO_CLASSES,
    configuration,
    generating_task,
    load_model,
    meta_model,
)


class Model(nn.Module):
    """A pretrained model, or one `submodule` of it.

    Without a `task` it is the class that was saved. `num_labels` gives a task a new head.
    `dtype` is the type to load in, which a spec gives beside the module's type.
    """

    def __init__(
        self,
        name: str,
        task: str | None = None,
        submodule: str | None = None,
        num_labels: int | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        config = _configured(name, task, num_labels)
        random_state = torch.get_rng_state()
        model, info = load_model(name, config, task, dtype)
        self.model = model if submodule is None else _submodule(model, submodule)
        self._new = new_weights(model, self.model, info, relabels=num_labels is not None)
        self._unused = unused_weights(model, info) if submodule is None else []
        if self._new and dtype not in (None, config.dtype):
            # Each type draws other numbers, and a seed must give the same head in all of them.
            torch.set_rng_state(random_state)
            drawn = load_model(name, config, task, None)[0].state_dict()
            model.load_state_dict({key: drawn[key] for key in self._new}, strict=False)

    def reports(self, with_new_weights: bool) -> list[str]:
        """How it differs from its checkpoint, as sentences that lack their subject."""
        reports = []
        if self._new and with_new_weights:
            reports.append(
                f"starts with random values for {listed(self._new, 12)}, which its checkpoint "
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
        if isinstance(self.model, nn.ModuleList):
            result = _run_in_turn(self.model, *args, **kwargs)
        else:
            result = self.model(*args, **kwargs)
        # A plain dict, so that no other process needs transformers to read it.
        return dict(result) if isinstance(result, Mapping) else result


def empty_model(type_name: str, args: Mapping[str, Any]) -> nn.Module:
    """The `model` of an `hf.Model` or an `hf.Generate`, on the meta device, from its config."""
    name, submodule = args["name"], args.get("submodule")
    try:
        task = generating_task(name) if type_name == "hf.Generate" else args.get("task")
        model = meta_model(_configured(name, task, args.get("num_labels")), task)
    except SpecError:
        raise
    except Exception as error:
        raise SpecError(f"{name!r:.100} cannot be read ({summarize(error):.300})") from error
    return model if submodule is None else _submodule(model, submodule)


def _configured(name: str, task: str | None, num_labels: int | None) -> Any:
    if task is not None and task not in AUTO_CLASSES:
        hint = did_you_mean(str(task), AUTO_CLASSES) or f"; use {', '.join(AUTO_CLASSES)}"
        raise SpecError(f"{task!r:.60} is not a task{hint}")
    if num_labels is not None and not (type(num_labels) is int and 0 < num_labels <= 100_000):
        raise SpecError(f"num_labels is {num_labels!r:.60}; give a number from 1 to 100,000")
    config = configuration(name)
    if num_labels is not None:
        config.num_labels = num_labels
    return config


def _submodule(model: nn.Module, path: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if path not in modules:
        hint = did_you_mean(str(path), modules) or f"; it has {', '.join(model._modules)}"
        raise SpecError(f"{type(model).__name__} has no submodule {path!r:.60}{hint}")
    return modules[path]


def _run_in_turn(layers: nn.ModuleList, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """A stack of blocks has no forward of its own. Each gets the same further arguments."""
    for layer in layers:
        result = layer(hidden, *args, **kwargs)
        hidden = result[0] if isinstance(result, tuple) else result
    return hidden
