"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Spec = Annotated[Path, Argument(help="The pipeline spec, in YAML or JSON.", show_default=False)]
Data = Annotated[
    Path, Option(help="CSV, JSON, JSON Lines, .npy, .npz or safetensors.", show_default=False)
]
Address = Annotated[
    str | None,
    Option(envvar="RAY_ADDRESS", help="A running Ray cluster. Default: start an embedded Ray."),
]
Fallback = Annotated[
    str | None, Option(help="'cpu': with no GPU, run each cuda worker as a CPU actor.")
]
Weights = Annotated[Path | None, Option(help="A safetensors file, in place of the spec's.")]
Trace = Annotated[Path | None, Option(help="Write a timeline that Perfetto opens.")]
WaitForNodes = Annotated[
    float, Option(min=0, help="Seconds to wait for an autoscaling cluster to add nodes.")
]
