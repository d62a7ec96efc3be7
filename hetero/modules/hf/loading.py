"""Loads a pretrained model's parts, without running any code that comes with it."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from hetero.errors import SpecError
from hetero.modules.weight_files import fault_of_file

AUTO_CLASSES = {
    "base": "AutoModel",
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "sequence-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "image-classification": "AutoModelForImageClassification",
}


def import_transformers() -> Any:
    # Otherwise a hub model with no safetensors would be sent to a public service for conversion.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


def load_tokenizer(name: str) -> Any:
    return import_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def configuration(name: str) -> Any:
    config = import_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    weights_file = getattr(config, "transformers_weights", None) or ".safetensors"
    if not weights_file.endswith((".safetensors", ".safetensors.index.json")):
        raise SpecError(f"its weights are in {weights_file}; save the model as safetensors")
    # A config may name kernels on the hub, which are code.
    config._attn_implementation = config._experts_implementation = None
    if hasattr(config, "use_cache"):
        config.use_cache = False  # no run could ever use another's
    return config


def generating_task(name: str) -> str | None:
    """None where the class that was saved can generate."""
    config = configuration(name)
    saved = getattr(import_transformers(), (config.architectures or [""])[0], None)
    if hasattr(saved, "generate"):
        return None
    return "seq2seq-lm" if config.is_encoder_decoder else "causal-lm"


def load_model(
    name: str, config: Any, task: str | None, dtype: torch.dtype | None
) -> tuple[Any, dict[str, Any]]:
    """The model, in its saved type if `dtype` is None, and what did not fit."""
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(_is_not_load_report)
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
    finally:
        logger.removeFilter(_is_not_load_report)


def meta_model(config: Any, task: str | None) -> Any:
    kind = _model_class(config, task)
    with torch.device("meta"):
        if hasattr(kind, "from_config"):
            return kind.from_config(config, trust_remote_code=False)
        return kind(config)


def _is_not_load_report(record: logging.LogRecord) -> bool:
    """hetero tells of missing and unused weights itself, once, unless others replace them."""
    return record.funcName != "log_state_dict_report" or "CONVERSION" in record.getMessage()


def _model_class(config: Any, task: str | None) -> Any:
    transformers = import_transformers()
    if task is None and config.architectures:
        saved = getattr(transformers, config.architectures[0], None)
        if not (isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel)):
            raise SpecError(
                f"it was saved as {config.architectures[0]:.60}, which transformers does not "
                "define; give a task"
            )
        return saved
    return getattr(transformers, AUTO_CLASSES[task or "base"])
