"""Reads YAML or JSON into plain data, within limits, refusing what a parser would let slip."""

import gc
import json
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import yaml

from hetero.errors import SpecError, TooLargeError, UnreadableError
from hetero.spec.text import RepeatedKey, unique_keys

MAX_DEPTH = 64
MAX_ALIASES = 10_000
# An alias may stand for a value that itself holds aliases, so their number bounds nothing.
VALUES_PER_ALIAS = 100

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {f"{_TAG}{name}" for name in ("null", "bool", "int", "float", "str", "seq", "map")}
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    """YAML with numbers as people mean them: `1e-3` is one, `010` is ten, `1:30` is text."""

    yaml_implicit_resolvers: ClassVar = {
        first: [pair for pair in pairs if pair[0].endswith(("null", "bool", "merge"))]
        for first, pairs in _SafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors: ClassVar = {
        tag: construct
        for tag, construct in _SafeLoader.yaml_constructors.items()
        if tag is None or tag in _PLAIN_TAGS
    }

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        text = self.construct_scalar(node)
        return int(text, 16 if "x" in text else 10)


_Loader.add_constructor(f"{_TAG}int", _Loader.construct_integer)
_Loader.add_implicit_resolver(
    f"{_TAG}int", re.compile(r"[-+]?([0-9]+(_[0-9]{3})*|0x[0-9a-fA-F]+)$"), list("-+0123456789")
)
_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(
        r"([-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$"
    ),
    list("-+.0123456789"),
)


class _Dumper(yaml.SafeDumper):
    """It quotes every text that this loader or a usual one would take for a number."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: pairs + _Loader.yaml_implicit_resolvers.get(first, [])
        for first, pairs in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }


def dump_document(document: Any) -> str:
    """YAML that `parse_document` reads back as it was."""
    return yaml.dump(
        document,
        Dumper=_Dumper,
        sort_keys=False,
        default_flow_style=None,
        allow_unicode=True,
        width=100,
    )


def parse_document(text: str, place: str, max_depth: int, max_aliases: int) -> Any:
    """JSON goes to its own parser, because YAML's refuses some of it, such as escaped emoji."""
    try:
        document = json.loads(text, object_pairs_hook=unique_keys)
    except RecursionError:
        raise _too_deep(place, max_depth) from None
    except RepeatedKey as repeated:
        raise _repeated(repeated.key, place) from None
    except ValueError:
        # Text copied from a web page is often spaced with these, which YAML takes for letters.
        return _parse_yaml(text.replace("\N{NO-BREAK SPACE}", " "), place, max_depth, max_aliases)
    _check_depth(document, place, max_depth)
    if "\\u" in text:
        _check_escapes(document, place)
    return document


def _check_escapes(document: Any, place: str) -> None:
    """Python reads half of a surrogate pair into a text that can never be written out again."""
    try:
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise UnreadableError(f"{place}: {half} is half of a character; remove it") from None


def _check_depth(document: Any, place: str, max_depth: int) -> None:
    level = [document]
    for _ in range(max_depth + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return
        level = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
        ]
    raise _too_deep(place, max_depth)


def _parse_yaml(text: str, place: str, max_depth: int, max_aliases: int) -> Any:
    try:
        _check_events(text, place, max_depth, max_aliases)
        with _collector_paused():
            document = yaml.load(text, _Loader)
    except (SpecError, TooLargeError):
        raise
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # The parser looks ahead, to a limit of its own.
            raise _too_deep(place, max_depth) from None
        raise _syntax_error(error, text, place) from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        cause = str(error).partition("\n")[0]
        raise UnreadableError(f"{place}: not valid YAML or JSON ({cause:.200})") from None
    _check_depth(document, place, max_depth)
    return document


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A long document's nodes set off full collections, each of which walks all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _OpenCollection:
    """A list or a map that the parser is inside of."""

    def __init__(self, anchor: str | None, is_map: bool, values_before: int) -> None:
        self.anchor = anchor
        self.is_map = is_map
        self.values_before = values_before
        self.items = 0
        self.keys: set[Hashable] = set()

    def add(self, event: yaml.Event, place: str) -> None:
        if self.is_map and self.items % 2 == 0 and isinstance(event, yaml.ScalarEvent):
            if event.value in self.keys:
                raise _repeated(event.value, _line_of(event.start_mark, place))
            self.keys.add(event.value)
        self.items += 1


def _check_events(text: str, place: str, max_depth: int, max_aliases: int) -> None:
    """Walk the text before building from it: building recurses, and expands each alias."""
    stack = [_OpenCollection(None, False, 0)]
    size_of_anchor: dict[str | None, int] = {}
    values = aliases = aliased_values = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            size_of_anchor[closed.anchor] = values - closed.values_before
        elif isinstance(event, yaml.NodeEvent):
            stack[-1].add(event, place)
            size = 1
            if isinstance(event, yaml.CollectionStartEvent):
                is_map = isinstance(event, yaml.MappingStartEvent)
                stack.append(_OpenCollection(event.anchor, is_map, values))
                if len(stack) > max_depth + 1:
                    raise _too_deep(place, max_depth)
            elif isinstance(event, yaml.AliasEvent):
                if any(event.anchor == outer.anchor for outer in stack):
                    raise SpecError(
                        f"{_line_of(event.start_mark, place)}: the alias *{event.anchor} stands "
                        "inside the value that it names; write the value out"
                    )
                size = size_of_anchor.get(event.anchor, 1)
                aliases += 1
                aliased_values += size
                if aliases > max_aliases or aliased_values > max_aliases * VALUES_PER_ALIAS:
                    raise TooLargeError(
                        f"{place}: YAML aliases are limited to {max_aliases}, standing for "
                        f"{max_aliases * VALUES_PER_ALIAS} values in all; use fewer"
                    )
            values += size


def _syntax_error(error: yaml.MarkedYAMLError, text: str, place: str) -> UnreadableError:
    mark = error.problem_mark
    cause = ", ".join(part for part in (error.context, error.problem) if part)
    line = "".join(text.splitlines()[mark.line : mark.line + 1]) if mark else ""
    fix = "indent with spaces, not tabs" if line.startswith("\t") else "correct the syntax there"
    return UnreadableError(f"{_line_of(mark, place)}: not valid YAML or JSON ({cause:.200}); {fix}")


def _line_of(mark: Any, place: str) -> str:
    return f"{place}, line {mark.line + 1}, column {mark.column + 1}" if mark else place


def _repeated(key: str, place: str) -> SpecError:
    return SpecError(f"{place}: {RepeatedKey(key)}", f"{key!r:.100}".strip("'"))


def _too_deep(place: str, max_depth: int) -> TooLargeError:
    return TooLargeError(f"{place}: values are nested more than {max_depth} deep; flatten them")
