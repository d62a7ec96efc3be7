"""`hetero serve`. A flag that is left out falls back on its HETERO_* variable, then its default."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hetero.cli import options
from hetero.cli.destinations import check_outlives_job
from hetero.cli.init import ModelFlags, SpecWriter, is_model
from hetero.errors import SpecError


def _access(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Access")


def _limit(text: str) -> Any:
    return Option(help=text, rich_help_panel="Limits")


def serve(
    specs: Annotated[
        list[str] | None,
        Argument(metavar="[SPEC|MODEL]...", help="Spec files, and models by hub name or folder."),
    ] = None,
    host: Annotated[str | None, Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="Default: 8000. 0 picks a free one.")] = None,
    state_dir: Annotated[
        Path | None, Option(help="Keep specs, weights and training steps in this folder.")
    ] = None,
    address: options.Address = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    wait_for_nodes: options.WaitForNodes = 0.0,
    in_process: options.InProcess = False,
    dtype: options.ModelDtype = None,
    compile: options.ModelCompile = False,
    quantize: options.ModelQuantize = None,
    adapter: options.ModelAdapter = None,
    max_memory: options.ModelMaxMemory = None,
    log_level: Annotated[str | None, Option(help="debug, info (default), warning, error.")] = None,
    log_format: Annotated[str | None, Option(help="json (default) or text.")] = None,
    allow_import: Annotated[
        list[str] | None, _access("A package whose modules REST specs may name.")
    ] = None,
    allow_folder: Annotated[
        list[Path] | None, _access("A folder whose files REST specs may name.")
    ] = None,
    allow_hub: Annotated[
        bool | None, _access("Let REST specs name Hugging Face hub models.", "--allow-hub")
    ] = None,
    allow_compile: Annotated[
        bool | None, _access("Let REST specs compile, which can take minutes.", "--allow-compile")
    ] = None,
    read_only: Annotated[
        bool | None, _access("Refuse training, and any change of a pipeline.", "--read-only")
    ] = None,
    allow_host: Annotated[
        list[str] | None, _access("With no token: another host name to answer to.")
    ] = None,
    allow_no_token: Annotated[
        bool | None, _access("Listen beyond loopback without HETERO_TOKEN.", "--allow-no-token")
    ] = None,
    ssl_certfile: Annotated[Path | None, _access("Serve TLS with this PEM certificate.")] = None,
    ssl_keyfile: Annotated[Path | None, _access("The certificate's key.")] = None,
    max_body_bytes: Annotated[int | None, _limit("A request, also decompressed.")] = None,
    max_buffered_bytes: Annotated[int | None, _limit("All bodies; all unread answers.")] = None,
    max_spec_bytes: Annotated[int | None, _limit("A spec.")] = None,
    max_depth: Annotated[int | None, _limit("Nesting in a spec or an input.")] = None,
    max_aliases: Annotated[int | None, _limit("YAML aliases in a spec.")] = None,
    max_modules: Annotated[int | None, _limit("Modules in a spec.")] = None,
    max_layers: Annotated[int | None, _limit("Layers that a spec's args ask for.")] = None,
    max_workers: Annotated[int | None, _limit("Actors of a spec, replicas included.")] = None,
    max_pipelines: Annotated[int | None, _limit("Pipelines in the server.")] = None,
    max_weight_bytes: Annotated[int | None, _limit("A spec's weights.")] = None,
    max_result_bytes: Annotated[int | None, _limit("A value that a request computes.")] = None,
    max_texts: Annotated[int | None, _limit("Texts to embed or rerank at once.")] = None,
    max_queue: Annotated[int | None, _limit("Requests in hand for each pipeline.")] = None,
    deadline: Annotated[float | None, _limit("Seconds that a request may take.")] = None,
) -> None:
    """Serve pipelines over REST, OpenAI's API and the Open Inference Protocol."""
    flags: dict[str, Any] = dict(
        locals(), wait_for_nodes=wait_for_nodes or None, in_process=in_process or None
    )
    del flags["specs"], flags["weights"]
    model_flags = ModelFlags(**{flag.name: flags.pop(flag.name) for flag in fields(ModelFlags)})
    from hetero.cli.loading import local_copy, open_spec
    from hetero.service.settings import read_settings
    from hetero.spec import load_spec

    settings = read_settings(**flags)
    check_outlives_job("--state-dir", settings.state_dir)
    if weights is not None and len(specs or []) != 1:
        raise SpecError("--weights belongs to one pipeline; give exactly one spec with it")
    if not any(map(is_model, specs or [])):
        model_flags.refuse_any()
    writer = SpecWriter(model_flags, settings.address, settings.in_process)
    loaded = [
        load_spec(writer.spec_for(given), weights=weights and local_copy(weights))
        if is_model(given)
        else open_spec(Path(given), weights=weights)
        for given in specs or []
    ]

    from hetero.api.monitoring.logs import configure_logging
    from hetero.api.server.main import run_server

    configure_logging(settings.log_level, settings.log_format)
    run_server(settings, loaded)
