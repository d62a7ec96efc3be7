"""The plan's sentences on requests that are not merged, and on batches that are not cut."""

from collections.abc import Sequence

from hetero.modules.analysis.blueprint import Blueprint
from hetero.modules.analysis.tracing import made_up_shapes
from hetero.modules.rows.independence import RowAnalysis

_ANY_SIZE = 96  # in the place of a declared -1


def notes_from_spec(blueprint: Blueprint) -> tuple[str, ...]:
    """What the declared shapes show, for a spec that batches or trains."""
    spec, notes = blueprint.spec, []
    shapes = made_up_shapes(spec, _ANY_SIZE, _ANY_SIZE)
    if spec.batching:
        analysis = RowAnalysis(spec, blueprint.modules, shapes, is_training=False)
        for reference in spec.outputs:
            if mixing := analysis.of([reference]).mixing:
                notes.append(note_on_joining([reference], mixing))
    if spec.optimizer and not spec.optimizer.allow_inexact_micro_batches:
        analysis = RowAnalysis(spec, blueprint.modules, shapes, is_training=True)
        if mixing := analysis.of(spec.loss).mixing:
            notes.append(note_on_cutting(mixing))
    return tuple(notes)


def note_on_joining(wanted: Sequence[str], cause: str) -> str:
    outputs = " with ".join(f"'{output}'" for output in wanted)
    return f"requests for {outputs} run alone, since {cause}"


def note_on_cutting(cause: str) -> str:
    return f"training steps are not cut into micro-batches, since {cause}"
