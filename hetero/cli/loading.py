"""How a command opens the spec that it is given, and starts it."""

import atexit
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import echo

from hetero.scratch import scratch_folder

if TYPE_CHECKING:
    from hetero.data.stores import Location
    from hetero.pipeline.pipeline import Pipeline
    from hetero.spec import PipelineSpec

_downloads = ExitStack()
atexit.register(_downloads.close)


def tell(sentence: str) -> None:
    """stdout is for a command's result alone."""
    echo(sentence, err=True)


def open_spec(path: Path, weights: str | None = None, **overrides: Any) -> "PipelineSpec":
    """Load a spec, and let its `package.module:Name` types be found beside it or the user."""
    from hetero.spec import load_spec

    spec = load_spec(path, weights=weights and local_copy(weights), **overrides)
    # Appended, so that a stray random.py there cannot stand in for an installed module.
    for folder in (Path.cwd(), path.absolute().parent):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    return spec


def locate(given: str) -> "Location":
    """A path costs no import."""
    if "://" not in given:
        return Path(given)
    from hetero.data import stores

    return stores.locate(given)


def local_copy(given: str) -> Path:
    """The file itself, or for a URL a download that lasts as long as this process."""
    if isinstance(location := locate(given), Path):
        return location
    path = _downloads.enter_context(scratch_folder("hetero-weights-")) / location.name
    location.download(path)
    return path


def default_batch_size(spec: "PipelineSpec", wanted: Iterable[str], usual: int) -> int:
    """For a command that was given no --batch-size."""
    if (own := spec.unbatched_class(wanted)) is None:
        return spec.batching.max_size if spec.batching else usual
    tell(
        f"note: rows run one at a time, since module '{own.name}' ({own.type}) may let them affect "
        "one another; if it does not, pass --batch-size, which is much faster"
    )
    return 1


def start_pipeline(spec: "PipelineSpec", **keywords: Any) -> "Pipeline":
    import torch

    from hetero.pipeline.pipeline import Pipeline
    from hetero.scheduler import fallback_notes

    if not keywords.get("in_process"):
        torch.set_num_threads(1)  # it only moves rows, and its idle threads would spin
    pipeline = Pipeline(spec, **keywords)
    for note in fallback_notes(pipeline.plan.workers):
        tell(f"note: {note}")
    return pipeline
