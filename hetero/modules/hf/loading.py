"""Loads a pretrained model's parts, without running any code that comes with it."""

import contextlib
import copy
import json
import logging
import os
import re
from collections.abc import Iterable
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
    "audio-classification": "AutoModelForAudioClassification",
}
SENTENCE_SETTINGS = "sentence_bert_config.json"

# The cache makes a path of it, so no part may be "..", nor the first one empty.
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json"),
    *("vocab.txt", "vocab.json", "spiece.model"),
)
_OLDER_SENTENCE_MODELS = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


def import_transformers() -> Any:
    # Otherwise a hub model with no safetensors would be sent to a public service for conversion.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


def check_revision(name: str, revision: str | None) -> None:
    if revision is None:
        return
    if not (isinstance(revision, str) and len(revision) < 256 and _REVISION.fullmatch(revision)):
        raise SpecError(f"revision is {revision!r:.60}; give a branch, a tag or a commit, as text")
    if revision != "main" and os.path.isdir(name):
        raise SpecError(f"{name!r:.100} is a folder, which has no revisions; drop `revision`")


def pretrained(kind: Any, name: str, revision: str | None, **options: Any) -> Any:
    """Every `from_pretrained` goes through here."""
    check_revision(name, revision)
    return kind.from_pretrained(name, revision=revision, trust_remote_code=False, **options)


def find_tokenizer(name: str, revision: str | None) -> Any:
    """None if the model comes without one."""
    return load_tokenizer(name, revision) if _has_any(name, revision, _TOKENIZER_FILES) else None


def load_tokenizer(name: str, revision: str | None) -> Any:
    """Without its files, transformers makes up one that knows no word, or blames a library."""
    try:
        tokenizer = pretrained(import_transformers().AutoTokenizer, name, revision)
        files = tokenizer.vocab_files_names.values()
        if not files or _has_any(name, revision, ["tokenizer.json", *files]):
            return tokenizer
    except (TypeError, ValueError):
        if _has_any(name, revision, _TOKENIZER_FILES):
            raise
    raise SpecError(f"{name!r:.100} has no tokenizer; save one there, or name the model's own")


def load_processor(name: str, revision: str | None) -> Any:
    """With its tokenizer, unless the model has none, as a classifier of sound does not."""
    transformers = import_transformers()
    settings = read_json(name, revision, "preprocessor_config.json")
    if settings is None:
        return pretrained(transformers.AutoProcessor, name, revision)
    with contextlib.suppress(OSError, TypeError, ValueError):
        whole = pretrained(transformers.AutoProcessor, name, revision)
        if not isinstance(whole, transformers.PreTrainedTokenizerBase):  # as a captioner's is
            return whole
    is_sound = "sampling_rate" in settings
    kind = transformers.AutoFeatureExtractor if is_sound else transformers.AutoImageProcessor
    return pretrained(kind, name, revision)


def sentence_settings(name: str, revision: str | None) -> dict[str, Any] | None:
    """How sentence-transformers reads texts for it. None unless that library saved it."""
    settings = read_json(name, revision, SENTENCE_SETTINGS)
    if settings is None and find_file(name, revision, "modules.json"):
        files = (f"sentence_{model}_config.json" for model in _OLDER_SENTENCE_MODELS)
        return next(filter(None, (read_json(name, revision, file) for file in files)), {})
    return settings


def read_json(name: str, revision: str | None, file: str, kind: type = dict) -> Any:
    """None if the model has no such file."""
    path = find_file(name, revision, file)
    try:
        return None if path is None else kind(json.loads(Path(path).read_bytes()))
    except (TypeError, ValueError) as error:
        raise SpecError(f"its {file} is damaged ({error}); download or save it again") from None


def _has_any(name: str, revision: str | None, files: Iterable[str]) -> bool:
    return any(find_file(name, revision, file) for file in files)


def find_file(name: str, revision: str | None, file: str) -> str | None:
    check_revision(name, revision)
    return import_transformers().utils.cached_file(
        name, file, revision=revision, _raise_exceptions_for_missing_entries=False
    )


def configuration(name: str, revision: str | None) -> Any:
    config = pretrained(import_transformers().AutoConfig, name, revision)
    weights_file = getattr(config, "transformers_weights", None) or ".safetensors"
    if not weights_file.endswith((".safetensors", ".safetensors.index.json")):
        raise SpecError(f"its weights are in {weights_file}; save the model as safetensors")
    # A config may name kernels on the hub, which are code.
    config._attn_implementation = config._experts_implementation = None
    if hasattr(config, "use_cache"):
        config.use_cache = False  # no run could ever use another's
    return config


def generating_task(name: str, revision: str | None) -> str | None:
    """None where the class that was saved can generate."""
    config = configuration(name, revision)
    saved = getattr(import_transformers(), (config.architectures or [""])[0], None)
    if hasattr(saved, "generate"):
        return None
    return "seq2seq-lm" if config.is_encoder_decoder else "causal-lm"


def load_model(
    name: str, revision: str | None, config: Any, task: str | None, dtype: torch.dtype | None
) -> tuple[Any, dict[str, Any]]:
    """The model, in its saved type if `dtype` is None, and what did not fit."""
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(_is_not_load_report)
    try:
        return pretrained(
            _model_class(config, task),
            name,
            revision,
            config=copy.deepcopy(config),
            dtype=dtype or "auto",
            use_safetensors=True,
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
