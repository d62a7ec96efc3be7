"""Whether a pipeline fits its `task`. Where an output cannot be told, its route judges it."""

from hetero.errors import SpecError
from hetero.modules.analysis.probing import Shape
from hetero.spec import PipelineSpec, source_of
from hetero.spec.tasks import check_task_inputs

_OUTPUTS: dict[str | None, tuple[str, str]] = {
    "embeddings": ("a vector for each text", "as an hf.Pool gives"),
    "rerank": ("one score for each document", "such as a classifier's `.logits`"),
    "chat": ("a text for each row", "as an hf.Decode gives"),
    "transcription": ("a text for each file", "as an hf.Decode gives"),
}
_KNOWN_RESULTS = {
    **dict.fromkeys(["hf.Tokenizer", "hf.Processor", "hf.Chat", "hf.Labels"], "a dict"),
    "hf.Pool": "vectors",
    "hf.Generate": "token ids",
}


def check_task(spec: PipelineSpec, dtype: str | None, shape: Shape | None) -> None:
    """`dtype` and `shape` are those of the first output, where known."""
    check_task_inputs(spec)
    found = _kind_of_output(spec, dtype, shape)
    fitting = {"embeddings": ("vectors", "numbers"), "rerank": ("scores", "numbers")}
    if found not in (None, *fitting.get(spec.task or "", ("texts",))):
        wanted, example = _OUTPUTS[spec.task]
        raise SpecError.at(
            "task",
            f"{spec.task} answers with the first output, which must be {wanted}, {example}, "
            f"but '{spec.outputs[0]}' gives {found}; change the outputs, or drop task",
        )


def _kind_of_output(spec: PipelineSpec, dtype: str | None, shape: Shape | None) -> str | None:
    reference = spec.outputs[0]
    if dtype is not None:
        if "float" not in dtype or shape is None:
            return "texts" if dtype == "string" else f"values of {dtype}"
        if len(shape) not in (1, 2):
            return f"the shape {list(shape)}"
        return "scores" if len(shape) == 1 else "numbers" if shape[1] in (1, -1) else "vectors"
    module = next(module for module in spec.modules if module.name == source_of(reference))
    if module.type == "hf.Model" and "submodule" not in module.args:
        if reference.endswith(".last_hidden_state"):
            return "a vector for each token"
        return "a dict" if reference == module.name else "numbers"
    if module.type == "hf.Layer":  # a Dense one may have one output
        return "numbers"
    return _KNOWN_RESULTS.get(module.type) if reference == module.name else None
