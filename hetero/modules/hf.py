"""`hf.Tokenizer` and `hf.Model`: pretrained parts from the Hugging Face hub or from a folder.

Specs may come from strangers. So the arguments are a closed list in which only `name` reaches a
file, weights are read from safetensors alone, and code that comes with a model is never run.
transformers is imported in the constructors, which run on workers: a caller only reads signatures.
"""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from hetero.errors import ModuleError, SpecError, did_you_mean
from hetero.modules.hf_loading import listed, new_weights, unused_weights
from hetero.modules.weight_files import fault_of_file

_AUTO_CLASSES = {
    "base": "AutoModel",
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "sequence-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "image-classification": "AutoModelForImageClassification",
}


class Tokenizer(nn.Module):
    """Texts, or pairs of texts, to a dict of tensors with one row for each.

    Rows are cut at `max_length` tokens, by default the model's limit, and padded to the longest.
    """

    def __init__(self, name: str, max_length: int | None = None) -> None:
        super().__init__()
        if max_length is not None and (type(max_length) is not int or max_length < 1):
            raise SpecError(f"max_length is {max_length!r:.60}; give a whole number above 0")
        self.tokenizer = _transformers().AutoTokenizer.from_pretrained(
            name, trust_remote_code=False
        )
        if self.tokenizer.pad_token is None:  # GPT-2 and its kin have none
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.max_length = max_length

    def forward(self, text: list[str], text_pair: list[str] | None = None) -> dict[str, Tensor]:
        for texts in [text] if text_pair is None else [text, text_pair]:
            if not (isinstance(texts, list) and texts and all(type(t) is str for t in texts)):
                raise ModuleError(
                    "hf.Tokenizer takes a list of at least one text; feed it an input whose "
                    "dtype is string"
                )
        options = {"padding": True, "truncation": True, "max_length": self.max_length}
        return dict(self.tokenizer(text, text_pair, return_tensors="pt", **options))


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
        if task is not None and task not in _AUTO_CLASSES:
            hint = did_you_mean(str(task), _AUTO_CLASSES) or f"; use {', '.join(_AUTO_CLASSES)}"
            raise SpecError(f"{task!r:.60} is not a task{hint}")
        if num_labels is not None and not (type(num_labels) is int and 0 < num_labels <= 100_000):
            raise SpecError(f"num_labels is {num_labels!r:.60}; give a number from 1 to 100,000")
        config = _configuration(name)
        if num_labels is not None:
            config.num_labels = num_labels
        random_state = torch.get_rng_state()
        model, info = _load(name, config, task, dtype)
        self.model = model if submodule is None else _submodule(model, submodule)
        self._new = new_weights(model, self.model, info, relabels=num_labels is not None)
        self._unused = unused_weights(model, info) if submodule is None else []
        if self._new and dtype not in (None, config.dtype):
            # Each type draws other numbers, and a seed must give the same head in all of them.
            torch.set_rng_state(random_state)
            drawn = _load(name, config, task, None)[0].state_dict()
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


def _transformers() -> Any:
    # Otherwise a hub model with no safetensors would be sent to a public service for conversion.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


def _configuration(name: str) -> Any:
    config = _transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    weights_file = getattr(config, "transformers_weights", None) or ".safetensors"
    if not weights_file.endswith((".safetensors", ".safetensors.index.json")):
        raise SpecError(f"its weights are in {weights_file}; save the model as safetensors")
    # A config may name kernels on the hub, which are code.
    config._attn_implementation = config._experts_implementation = None
    if hasattr(config, "use_cache"):
        config.use_cache = False  # no run could ever use another's
    return config


def _load(
    name: str, config: Any, task: str | None, dtype: torch.dtype | None
) -> tuple[Any, dict[str, Any]]:
    """The model, in its saved type if `dtype` is None, and what did not fit."""
    try:
        return _model_class(config, task).from_pretrained(
            name,
            config=copy.deepcopy(config),
            dtype=dtype or "auto",
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # `new_weights` judges them, and names the cause
            output_loading_info=True,
        )
    except SafetensorError as error:
        files = sorted(Path(name).glob("*.safetensors"))
        cause = next(
            (f"{path.name} {fault}" for path in files if (fault := fault_of_file(path))),
            f"its weights are damaged ({error}); download or save them again",
        )
        raise SpecError(cause) from error


def _model_class(config: Any, task: str | None) -> Any:
    transformers = _transformers()
    if task is None and config.architectures:
        saved = getattr(transformers, config.architectures[0], None)
        if not (isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel)):
            raise SpecError(
                f"it was saved as {config.architectures[0]:.60}, which transformers does not "
                "define; give a task"
            )
        return saved
    return getattr(transformers, _AUTO_CLASSES[task or "base"])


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
