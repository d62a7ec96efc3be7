"""What the manual shows a program, as one line for each thing.

`python tests/released/surface.py > tests/released/surface.txt`, in a release's tree, writes the
list that later code must still satisfy.
"""

import inspect
import re
from pathlib import Path

import typer
from fastapi.testclient import TestClient

import hetero
import hetero.adapters
import hetero.modules.construction.catalogue
import hetero.spec
from hetero.api.app import create_app
from hetero.cli.main import app
from hetero.service.service import Service
from hetero.service.settings import Settings

ROOT = Path(hetero.__file__).parent.parent
MANUAL = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
SHOWN = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.S))))


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name in SHOWN and parameter.name != "self":
            is_plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
            default = f"={parameter.default!r}" if is_plain else ""
            position = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}"
            yield f"{name}({parameter.name}{default}){position}"


def described(name, value):
    yield name
    if callable(value) and not hasattr(value, "model_fields"):
        yield from parameters(name, value)
    if inspect.isclass(value) and not hasattr(value, "model_fields"):
        own = [kind for kind in value.__mro__ if kind.__module__.startswith("hetero")]
        for member in {member for kind in own for member in vars(kind)} & SHOWN:
            if not member.startswith("_"):
                yield from described(f"{name}.{member}", getattr(value, member))


def python_names():
    for name in hetero.__all__:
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
            yield from (f"hetero {name} {flag}" for flag in option.opts if flag in MANUAL)
    for name, field in Settings.model_fields.items():
        yield f"HETERO_{name.upper()} = {field.default!r}"


def spec_fields():
    schema = hetero.PipelineSpec.model_json_schema()
    for section, fields in {"spec": schema, **schema["$defs"]}.items():
        for name, field in fields["properties"].items():
            yield f"field {section}.{name} = {field.get('default')!r}"
    yield from (f"type {name}" for name in hetero.modules.construction.catalogue._BUILT_IN_HOMES)


def routes_and_metrics():
    http = TestClient(create_app(Service(Settings())), base_url="http://127.0.0.1:8000")
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            taken = (each["name"] for each in operation.get("parameters", ()))
            yield from (f"{route} takes {name}" for name in taken if f"{{{name}}}" not in path)
    for path in ("/", "/docs"):
        yield f"GET {path} answers {http.get(path).status_code}"
    for name, kind in re.findall(r"^# TYPE (hetero\w+) (\w+)", http.get("/metrics").text, re.M):
        if name in SHOWN:
            yield f"metric {name} {kind}"


def surface():
    return {*python_names(), *commands(), *spec_fields(), *routes_and_metrics()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
