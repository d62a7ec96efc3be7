"""How a command opens the spec that it is given, and starts it."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import echo

if TYPE_CHECKING:
    from hetero.pipeline.pipeline import Pipeline
    from hetero.spec import PipelineSpec


def open_spec(path: Path, **overrides: Any) -> "PipelineSpec":
    """Load a spec, and let its `package.module:Name` types be found beside it or the user."""
    from hetero.spec import load_spec

    spec = load_spec(path, **overrides)
    # Appended, so that a stray random.py there cannot stand in for an installed module.
    for folder in (Path.cwd(), path.absolute().parent):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    return spec


def start_pipeline(spec: "PipelineSpec", **keywords: Any) -> "Pipeline":
    from hetero.pipeline.pipeline import Pipeline
    from hetero.scheduler import fallback_notes

    pipeline = Pipeline(spec, **keywords)
    for note in fallback_notes(pipeline.plan.workers):
        echo(f"note: {note}", err=True)
    return pipeline
