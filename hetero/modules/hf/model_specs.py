"""An ordinary spec for a pretrained model, from the model's own files. None of its code is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hetero.errors import HeteroError, SpecError, summarize
from hetero.modules.hf.generation import KEYWORDS
from hetero.modules.hf.loading import (
    configuration,
    find_file,
    import_transformers,
    load_tokenizer,
    read_json,
)
from hetero.modules.hf.sentence_specs import (
    Fields,
    embedding_fields,
    library_settings,
    positions_in,
    refuse_unknown_modules,
    rerank_fields,
)

MODEL = "model"
"""The name of the module that holds the weights, which is still to be placed."""

_NEW_TOKENS = 256  # unless the model says otherwise, or has little room
# A model that hears a clip in one pass, as wav2vec2 does, takes about 1 GiB for each minute.
_WHOLE_CLIP_SECONDS, _WHOLE_CLIPS = 120, 2
_SOUND = ("input_values", "input_features")
_RESULTS = {"Labels": "labels", "Decode": "answer"}


def saved_dtype(name: str) -> str:
    with _reading(name):
        return str(configuration(name, None).dtype or "float32").removeprefix("torch.")


def model_fields(name: str, dtype: str) -> Fields:
    """A spec's `inputs`, `modules` and `batching`, with a `task` if a standard route fits it."""
    with _reading(name):
        fields = _fields(name, dtype)
    is_generating = any(module["type"] == "hf.Generate" for module in fields["modules"])
    size = 8 if is_generating else 32
    if "max_seconds" in fields["modules"][0]["args"]:
        size = _WHOLE_CLIPS
    return fields | {"batching": {"max_size": size}}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except HeteroError as error:
        raise SpecError(f"model {name!r:.200}: {error}") from None
    except Exception as error:
        raise SpecError(
            f"model {name!r:.200} cannot be read ({summarize(error):.300}); name a model on the "
            "Hugging Face hub, or a folder that one was saved in, that needs no code of its own"
        ) from None


def _fields(name: str, dtype: str) -> Fields:
    kind = library_settings(name).get("model_type")
    if kind not in (None, "SentenceTransformer", "CrossEncoder"):
        raise SpecError(f"it is a {kind!r:.60}, which hetero cannot reproduce; write a spec for it")
    refuse_unknown_modules(name)
    config = configuration(name, None)
    saved = (config.architectures or [""])[0]
    if kind == "CrossEncoder":
        return rerank_fields(name, config, dtype)
    if find_file(name, None, "modules.json"):
        return embedding_fields(name, config)
    model_class = getattr(import_transformers(), saved, None)
    takes = getattr(model_class, "main_input_name", "input_ids")
    if saved.endswith("ForSequenceClassification"):
        if takes in _SOUND:
            return _of_whole_clips(name, "Model", "Labels")
        if config.num_labels == 1:
            return rerank_fields(name, config, dtype)
        return _chain(name, "text", "string", "Tokenizer", "Model", "Labels")
    if saved.endswith("ForTokenClassification"):
        return _chain(name, "text", "string", "Tokenizer", "Model", "Labels")
    if saved.endswith("ForImageClassification"):
        return _chain(name, "file", "bytes", "Processor", "Model", "Labels")
    if saved.endswith("ForAudioClassification"):
        return _of_whole_clips(name, "Model", "Labels")
    if saved.endswith("ForCTC"):
        return {"task": "transcription"} | _of_whole_clips(name, "Model", "Decode")
    if hasattr(model_class, "generate"):
        return _generating_fields(name, config, takes)
    if takes == "input_ids" and (saved.endswith(("Model", "MaskedLM", "PreTraining")) or not saved):
        return embedding_fields(name, config)
    raise SpecError(f"hetero knows no usual way to serve a {saved:.100}; write a spec for it")


def _generating_fields(name: str, config: Any, takes: str) -> Fields:
    if takes != "input_ids":
        fields = _chain(name, "file", "bytes", "Processor", "Generate", "Decode")
        if config.model_type != "whisper":  # which keeps within its positions itself
            if takes in _SOUND:
                fields = _of_whole_clips(name, "Generate", "Decode")
            fields["modules"][1]["args"] |= _generation_settings(name, config)
        return fields if takes == "pixel_values" else {"task": "transcription"} | fields
    if load_tokenizer(name, None).chat_template and not config.is_encoder_decoder:
        fields = _chain(name, "messages", "messages", "Chat", "Generate", "Decode")
    else:
        fields = _chain(name, "prompt", "string", "Tokenizer", "Generate", "Decode")
    fields["modules"][1]["args"] |= _generation_settings(name, config)
    return {"task": "chat"} | fields


def _generation_settings(name: str, config: Any) -> Fields:
    """Its special tokens are left to its files, and it is given room for an answer."""
    saved = read_json(name, None, "generation_config.json") or {}
    keys = [key for key in saved if key in KEYWORDS and not key.endswith("token_id")]
    settings = {key: saved[key] for key in keys if key != "max_length" and saved[key] is not None}
    room = (positions_in(config) or 4 * _NEW_TOKENS) // 4
    return {"max_new_tokens": max(min(_NEW_TOKENS, room), 1)} | settings


def _of_whole_clips(name: str, model: str, last: str) -> Fields:
    fields = _chain(name, "file", "bytes", "Processor", model, last)
    fields["modules"][0]["args"]["max_seconds"] = _WHOLE_CLIP_SECONDS
    return fields


def _chain(name: str, input_name: str, dtype: str, first: str, model: str, last: str) -> Fields:
    names = "features" if first == "Processor" else "tokens", MODEL, _RESULTS[last]
    modules: list[Fields] = [
        {"name": own, "type": f"hf.{kind}", "args": {"name": name}}
        for own, kind in zip(names, (first, model, last), strict=True)
    ]
    modules[0]["device"] = modules[2]["device"] = "cpu"
    return {"inputs": {input_name: {"dtype": dtype}}, "modules": modules}
