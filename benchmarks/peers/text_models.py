"""The text models that are served, in plain PyTorch: for the peers, and to check every answer."""

from typing import Any, NamedTuple

import torch


class TextModel(NamedTuple):
    title: str
    name: str
    auto_class: str
    output: str


MODELS = {
    "distilbert": TextModel(
        "DistilBERT",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        "logits",
    ),
    "minilm": TextModel(
        "MiniLM", "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "pooler_output"
    ),
}


class Plain:
    def __init__(self, key: str) -> None:
        import transformers

        _, name, auto_class, self._output = MODELS[key]
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = getattr(transformers, auto_class).from_pretrained(name)

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> torch.Tensor:
        tokens = self._tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        return self._model(**tokens)[self._output]


def spec_of(key: str) -> dict[str, Any]:
    """As the manual has it: a tokenizer on the CPU, and the model on a GPU if there is one."""
    model = MODELS[key]
    args = {"name": model.name}
    cutting = args | {"max_length": 512}  # where `Plain` cuts
    return {
        "name": "model",
        "fallback": "cpu",
        "inputs": {"text": {"dtype": "string"}},
        "modules": [
            {"name": "tokens", "type": "hf.Tokenizer", "args": cutting, "inputs": ["text"]},
            {"name": "model", "type": "hf.Model", "args": args, "device": "cuda"},
        ],
        "outputs": [f"model.{model.output}"],
        "batching": {"max_size": 16, "max_wait_ms": 2},
    }
