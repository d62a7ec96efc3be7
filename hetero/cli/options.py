"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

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


def _table_option(*names: str, help: str) -> Any:
    return Option(*names, help=help, show_default=False, rich_help_panel="Reading a table")


Header = Annotated[
    bool | None,
    _table_option(
        "--header/--no-header",
        help="The first row names the columns; or it is data, and they are c0, c1 and so on.",
    ),
]
SkipLines = Annotated[int, _table_option(help="Lines of title to leave out at the top.")]
Delimiter = Annotated[
    str | None, _table_option(help="What divides cells: a character, or tab, space or none.")
]
Quotes = Annotated[
    bool | None,
    _table_option("--quotes/--no-quotes", help="Double quotes enclose cells, or are plain text."),
]
Decimal = Annotated[str | None, _table_option(help="The decimal mark: '.' or ','.")]
KeepBlankRows = Annotated[
    bool | None,
    _table_option(
        "--keep-blank-rows/--skip-blank-rows", help="A row of empty cells is data, or spacing."
    ),
]
KeepRepeatedHeader = Annotated[
    bool | None,
    _table_option(
        "--keep-repeated-header/--skip-repeated-header",
        help="A row that equals the header is data, or the header again.",
    ),
]
