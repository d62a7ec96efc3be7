"""What the manual shows a program, as one line for each thing.

`python tests/released/surface.py > tests/released/surface.txt`, in a release's tree, writes the
list that later code must still satisfy.
"""

import inspect
import re
from importlib import import_module
from pathlib import Path

import typer
from starlette.testclient import TestClient

import hetero
import hetero.adapters
import hetero.modules.construction.catalogue
import hetero.spec
from hetero.api.app import create_app
from hetero.cli.main import app
from hetero.service.service import Service
from hetero.service.settings import Settings

ROOT = Path(hetero.__file__).parent.parent
ABOUT_INTERNALS = {"architecture.md", "performance.md"}
PAGES = [page for page in ROOT.glob("docs/*.md") if page.name not in ABOUT_INTERNALS]
MANUAL = "".join(page.read_text() for page in PAGES)
CODE = " ".join(re.findall(r"```.*?```|`[^`]+`", re.sub(r"# .*", "", MANUAL), re.S))
SHOWN = {*re.findall(r"\w+", CODE), *re.findall(r"[\w-]+", CODE)}
NAMESAKES = {"forward", "module_type", "reduction"}  # shown, but not as members of hetero's classes


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name in SHOWN and parameter.name != "self":
            is_plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
            default = f"={parameter.default!r}" if is_plain else ""
            position = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}"
            yield f"{name}({parameter.name}{default}){position}"


def described(name, value):
    yield name
    if hasattr(value, "model_fields"):  # a spec, whose fields are listed apart
        return
    if inspect.isclass(value):
        own = [kind for kind in value.__mro__ if kind.__module__.startswith("hetero")]
        members = {member for kind in own for member in vars(kind)}
        if "__init__" in members:
            yield from parameters(name, value)
        for member in (members & SHOWN) - NAMESAKES:
            if not member.startswith("_"):
                yield from described(f"{name}.{member}", getattr(value, member))
    elif callable(value):
        yield from parameters(name, value)


def python_names():
    for name in SHOWN.intersection(hetero.__all__):
        yield from described(f"hetero.{name}", getattr(hetero, name))
    yield from described("hetero.adapters.adapt", hetero.adapters.adapt)
    yield from described("hetero.spec.load_spec", hetero.spec.load_spec)
    for name, kind in vars(hetero.errors).items():
        if name.endswith("Error") and name in SHOWN:
            yield f"hetero.errors.{name} has the code {kind.code}"
            bases = (base.__name__ for base in kind.__mro__[1:] if base.__name__ in SHOWN)
            yield from (f"hetero.errors.{name} is a {base}" for base in bases)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            flags = SHOWN.intersection([*option.opts, *option.secondary_opts])
            yield from (f"hetero {name} {flag}" for flag in flags if flag.startswith("--"))
    for name, field in Settings.model_fields.items():
        variable = f"HETERO_{name.upper()}"
        if SHOWN & {variable, f"--{name.replace('_', '-')}"}:
            yield f"{variable} = {field.default!r}"


def spec_fields():
    schema = hetero.PipelineSpec.model_json_schema()
    for section, fields in {"spec": schema, **schema["$defs"]}.items():
        for name, field in fields["properties"].items():
            if name in SHOWN:
                yield f"field {section}.{name} = {field.get('default')!r}"


def module_types():
    for name, home in hetero.modules.construction.catalogue._BUILT_IN_HOMES.items():
        if f"`{name}" not in CODE:
            continue
        yield f"type {name}"
        kind = getattr(import_module(home), name.removeprefix("hf."))
        for argument in inspect.signature(kind).parameters.values():
            if argument.name in SHOWN and argument.kind is argument.POSITIONAL_OR_KEYWORD:
                yield f"type {name} takes {argument.name}"


def routes_and_metrics():
    http = TestClient(create_app(Service(Settings())), base_url="http://127.0.0.1:8000")
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            taken = SHOWN & {parameter["name"] for parameter in operation.get("parameters", ())}
            yield from (f"{route} takes {name}" for name in taken if f"{{{name}}}" not in path)
    for path in ("/", "/docs"):
        yield f"GET {path} answers {http.get(path).status_code}"
    for name, kind in re.findall(r"^# TYPE (hetero\w+) (\w+)", http.get("/metrics").text, re.M):
        if name in SHOWN:
            yield f"metric {name} {kind}"


def surface():
    return {*python_names(), *commands(), *spec_fields(), *module_types(), *routes_and_metrics()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
