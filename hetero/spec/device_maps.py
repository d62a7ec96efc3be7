"""What the keys of a device map say of a submodule, by its path alone."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import NamedTuple

from hetero.errors import SpecError
from hetero.spec.fields import HOST


class Whereabouts(NamedTuple):
    worker: str | None = None  # its place in the map, or None for the process of the `forward`
    is_on_host: bool = False


def whereabouts(path: str, places: Mapping[str, str]) -> Whereabouts:
    """The key that names the innermost module decides."""
    found = Whereabouts()
    for _, place in _named_on_the_way(path, places):
        found = Whereabouts(found.worker, True) if place == HOST else Whereabouts(place)
    return found


def expand(path: str, places: Mapping[str, str]) -> dict[str, str]:
    """The keys without `*` that the map has for this submodule and those around it."""
    return dict(_named_on_the_way(path, places))


def dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_within(path: str, outer: str) -> bool:
    """A module is within itself."""
    return path == outer or path.startswith(dotted(outer, ""))


def is_pattern(key: str) -> bool:
    return "*" in key


def _named_on_the_way(path: str, places: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """A pattern names the outermost module that it matches, whose descendants go with that one."""
    if "" in places:
        yield "", places[""]
    patterns = sorted(filter(is_pattern, places), key=len, reverse=True)
    for prefix in accumulate(path.split(".") if path else (), "{}.{}".format):
        matching = [pattern for pattern in patterns if fnmatchcase(prefix, pattern)]
        patterns = [pattern for pattern in patterns if pattern not in matching]
        if prefix in places:
            yield prefix, places[prefix]
        elif matching:
            longest, *others = matching
            for other in others:
                if len(other) == len(longest) and places[other] != places[longest]:
                    raise SpecError(
                        f"the keys '{longest}' and '{other}' both match '{prefix}'; "
                        "name it in a key without *",
                        longest,
                    )
            yield prefix, places[longest]
