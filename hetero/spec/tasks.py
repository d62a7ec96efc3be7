"""What a standard route needs of a pipeline's inputs, and which of its modules it speaks to.

A route answers with the pipeline's first output.
"""

from hetero.errors import SpecError
from hetero.spec.fields import source_of
from hetero.spec.parts import ModuleSpec
from hetero.spec.pipeline import PipelineSpec

_INPUTS: dict[str | None, tuple[str, list[list[str]]]] = {
    "embeddings": ("one string input", [["string"]]),
    "rerank": ("two string inputs, the query and then the document", [["string", "string"]]),
    "chat": ("one input of messages, or one string input", [["messages"], ["string"]]),
    "transcription": ("one bytes input", [["bytes"]]),
}


def task_inputs(spec: PipelineSpec) -> list[str]:
    """The inputs that the first output needs: any named `query`, and the others as declared."""
    needed = spec.needed(spec.outputs[:1])
    names = [name for name in spec.inputs if name in needed]
    return sorted(names, key=lambda name: name != "query")


def task_modules(spec: PipelineSpec, kind: str) -> list[ModuleSpec]:
    """Those of this type that the first output needs."""
    needed = spec.needed(spec.outputs[:1])
    return [module for module in spec.modules if module.type == kind and module.name in needed]


def readers_of(spec: PipelineSpec, name: str) -> list[ModuleSpec]:
    """The modules that take this input or result, on the way to the first output."""
    needed = spec.needed(spec.outputs[:1])
    return [
        module
        for module in spec.modules
        if module.name in needed and name in map(source_of, module.references)
    ]


def check_task_inputs(spec: PipelineSpec) -> None:
    wanted, choices = _INPUTS[spec.task]
    inputs = {name: spec.inputs[name] for name in task_inputs(spec)}
    if [declared.dtype for declared in inputs.values()] not in choices:
        found = ", ".join(f"'{name}' ({declared.dtype})" for name, declared in inputs.items())
        raise SpecError.at(
            "task",
            f"{spec.task} takes {wanted}, but the output '{spec.outputs[0]}' needs "
            f"{found or 'none'}; change the inputs, or drop task",
        )
    for name, declared in inputs.items():
        if declared.ragged or (declared.shape or [-1])[0] != -1:
            raise SpecError.at(
                "task",
                f"{spec.task} gives input '{name}' one item a row, in any number of rows; "
                "drop its ragged and shape",
            )
