"""All that a user's program can depend on, as one line for each thing.

`python tests/released/surface.py > tests/released/surface.txt`, with a release on PYTHONPATH,
writes the list that later code must still satisfy.
"""

import ast
import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import typer
from fastapi.testclient import TestClient

import hetero
from hetero.api.app import create_app
from hetero.cli.main import app
from hetero.service.service import Service
from hetero.service.settings import Settings

PACKAGES = ["", ".adapters", ".data", ".kernels", ".modules", ".scheduler", ".spec", ".split"]
# What the manual names, and the types of arguments and results.
MODULES = {
    "actors.cluster": ["connect"],
    "actors.embedded": ["quiet_environment"],
    "engine.history": ["Entry", "History", "Receipt"],
    "engine.pipeline": ["Pipeline"],
    "engine.planning": ["plan"],
    "engine.statistics": ["LinkTotals", "StageTotals", "Statistics"],
    "modules.hf": ["Model", "Tokenizer"],
    "scheduler.plan": ["Bundle", "Crossing", "Node", "Replica", "Stage", "Worker"],
}
INTERNAL = {"keeps_rows", "submit_on_loop"}  # without an underscore, but only for the server


def parameters(name, function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return
    for place, each in enumerate(found):
        position = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f" at {place}"
        yield f"{name}({each.name}){position}"
        if each.default is not each.empty:
            is_plain = isinstance(each.default, bool | int | float | str | tuple | None)
            yield f"{name}({each.name}={repr(each.default) if is_plain else '...'})"


def described(name, value):
    yield name
    if callable(value) and not hasattr(value, "model_fields"):
        yield from parameters(name, value)
    if inspect.isclass(value):
        for kind in value.__mro__:
            if issubclass(value, Exception):
                yield f"{name} is a {kind.__name__} with code {value.code}"
            for member, each in vars(kind).items() if kind.__module__.startswith("hetero") else ():
                if not member.startswith(("_", "model_")) and member not in INTERNAL:
                    yield from described(f"{name}.{member}", each)
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))


def python_names():
    homes = {f"hetero{each}": import_module(f"hetero{each}").__all__ for each in PACKAGES}
    homes |= {f"hetero.{home}": names for home, names in MODULES.items()}
    homes["hetero.errors"] = [name for name in vars(hetero.errors) if name.endswith("Error")]
    for home, names in homes.items():
        for name in names:
            yield from described(f"{home}.{name}", getattr(import_module(home), name))


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            yield from (f"hetero {name} {flag} = {option.default!r}" for flag in option.opts)
    for name, field in Settings.model_fields.items():
        yield f"HETERO_{name.upper()} = {field.default!r}"


def spec_fields():
    schema = hetero.PipelineSpec.model_json_schema()
    for section, fields in {"spec": schema, **schema["$defs"]}.items():
        for name, field in fields["properties"].items():
            yield f"field {section}.{name} = {field.get('default')!r}"
    yield from (f"type {name}" for name in hetero.modules.catalogue._BUILT_IN_HOMES)


def routes_and_metrics():
    http = TestClient(create_app(Service(Settings())), base_url="http://127.0.0.1:8000")
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield from (f"{route} answers {status}" for status in operation["responses"])
            yield from (f"{route} takes {each['name']}" for each in operation.get("parameters", ()))
    for path in ("/", "/status", "/docs", "/v2/", "/static/hetero.css"):
        yield f"GET {path} answers {http.get(path).status_code}"
    for name, kind in re.findall(r"^# TYPE (hetero\w+) (\w+)", http.get("/metrics").text, re.M):
        yield f"metric {name} {kind}"


def loggers():
    root = Path(hetero.__file__).parent
    for path in root.rglob("*.py"):
        for name in re.findall(r"^logger = logging.getLogger\((.+?)\)", path.read_text(), re.M):
            module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            yield f"logger {module if name == '__name__' else ast.literal_eval(name)}"


def surface():
    return {*python_names(), *commands(), *spec_fields(), *routes_and_metrics(), *loggers()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
