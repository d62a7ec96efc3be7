"""Arguments and flags that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Spec = Annotated[Path, Argument(help="The pipeline spec, in YAML or JSON.", show_default=False)]
Data = Annotated[
    str,
    Option(
        metavar="PATH",
        help="CSV, JSON Lines, JSON, Parquet or arrays; a folder; or a glob in quotes. "
        "It may be a URL such as s3://…",
        show_default=False,
    ),
]
Address = Annotated[
    str | None,
    Option(envvar="RAY_ADDRESS", help="A running Ray cluster. Default: start an embedded Ray."),
]
Fallback = Annotated[
    str | None, Option(help="'cpu': with no GPU, run each cuda worker as a CPU actor.")
]
Weights = Annotated[
    str | None,
    Option(metavar="PATH", help="A safetensors file or its URL, in place of the spec's."),
]
Trace = Annotated[Path | None, Option(help="Write a timeline that Perfetto opens.")]
InProcess = Annotated[
    bool,
    Option("--in-process", help="No Ray and no actors, so that breakpoints and profilers work."),
]
WaitForNodes = Annotated[
    float, Option(min=0, help="Seconds to wait for an autoscaling cluster to add nodes.")
]


def _model_option(*names: str, help: str, metavar: str | None = None) -> Any:
    panel = "A model by its name"
    return Option(*names, help=help, metavar=metavar, show_default=False, rich_help_panel=panel)


ModelDtype = Annotated[
    str | None, _model_option(help="Default: as it was saved on a GPU, and float32 without one.")
]
ModelCompile = Annotated[bool, _model_option("--compile", help="Compile it with torch.compile.")]
ModelQuantize = Annotated[str | None, _model_option(help="'int8': hold its weights in 8 bits.")]
ModelAdapter = Annotated[str | None, _model_option(help="A peft adapter's folder or hub name.")]
ModelMaxMemory = Annotated[
    list[str] | None,
    _model_option(metavar="DEVICE=SIZE", help="As cuda=20GiB. Default: the GPU's free memory."),
]


def with_table_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `_table_flags`, which it takes as `**table_flags`.

    Typer reads a command's flags from its signature, and has no other way to share a group.
    """
    signature = inspect.signature(command)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    shared = inspect.signature(_table_flags).parameters.values()
    command.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
    return command


def _table_option(*names: str, help: str) -> Any:
    return Option(*names, help=help, show_default=False, rich_help_panel="Reading a table")


def _table_flags(
    header: Annotated[
        bool | None,
        _table_option(
            "--header/--no-header",
            help="The first row names the columns; or it is data, and they are c0, c1 and so on.",
        ),
    ] = None,
    skip_lines: Annotated[int, _table_option(help="Lines of title to leave out at the top.")] = 0,
    delimiter: Annotated[
        str | None, _table_option(help="What divides cells: a character, or tab, space or none.")
    ] = None,
    quotes: Annotated[
        bool | None,
        _table_option(
            "--quotes/--no-quotes", help="Double quotes enclose cells, or are plain text."
        ),
    ] = None,
    decimal: Annotated[str | None, _table_option(help="The decimal mark: '.' or ','.")] = None,
    keep_blank_rows: Annotated[
        bool | None,
        _table_option(
            "--keep-blank-rows/--skip-blank-rows", help="A row of empty cells is data, or spacing."
        ),
    ] = None,
    keep_repeated_header: Annotated[
        bool | None,
        _table_option(
            "--keep-repeated-header/--skip-repeated-header",
            help="A row that equals the header is data, or the header again.",
        ),
    ] = None,
) -> None:
    """One flag for each field of `TableOptions`."""
