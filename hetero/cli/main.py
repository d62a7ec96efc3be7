"""The `hetero` command: its subcommands, and how an error becomes an exit status."""

import gc
import sys
from typing import Annotated

from typer import Exit, Option, Typer, echo

from hetero import __version__
from hetero.cli.doctor import doctor
from hetero.cli.evaluate import evaluate
from hetero.cli.export import export
from hetero.cli.init import init
from hetero.cli.plan import plan
from hetero.cli.profile import profile
from hetero.cli.run import run
from hetero.cli.serve import serve
from hetero.cli.signals import end_if_signalled
from hetero.cli.train import train
from hetero.cli.tune import tune
from hetero.errors import HeteroError, UserError

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (init, plan, run, train, evaluate, export, profile, tune, serve, doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        echo(f"hetero {__version__}")
        raise Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run, train and serve one PyTorch model across CPU and GPU Ray actors."""


def main() -> None:
    """Exits with 0 when done, 2 if the user's input is wrong, and 1 for anything else."""
    gc.set_threshold(10_000)  # at the default, importing torch sets off hundreds of collections
    try:
        app(prog_name="hetero")
    except SystemExit:
        end_if_signalled()
        raise
    except HeteroError as error:
        for note in error.notes:
            echo(note, err=True)
        echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, UserError) else 1)
