"""Digests of the files that decide what a module computes: its code, or a pretrained model's."""

import ast
import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

_SETTINGS = (".json", ".txt", ".model", ".jinja")  # of a pretrained model's folder
_ALWAYS_LOADED = ("config.json", "tokenizer_config.json", "preprocessor_config.json")


def digest_of_code(type_name: str) -> str | None:
    """Of a `module:Name`'s file and the user's files that it imports, comments and layout aside.

    An installed package counts whole. None if this process has no file for the module.
    """
    name = type_name.partition(":")[0]
    root = None if name == "__main__" else _find(name)
    if root is None or not root.has_location:
        return None
    digest = hashlib.sha256()
    for label, content in _installed_files(name) if _is_installed(root) else _own_files(name):
        digest.update(repr((label, len(content))).encode() + content)
    return digest.hexdigest()


def version_of_pretrained(name: str, revision: str | None) -> str | None:
    """Once it has been loaded: a hub name's commit, or a digest of a folder's small files."""
    if os.path.isdir(name):
        digest = hashlib.sha256()
        for path in sorted(Path(name).iterdir()):
            if path.suffix in _SETTINGS and path.is_file() and not path.stem.endswith(".index"):
                digest.update(os.fsencode(path.name) + path.read_bytes())
        return f"folder {digest.hexdigest()}"
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(name, file, revision=revision) for file in _ALWAYS_LOADED)
    return next((f"commit {Path(path).parent.name}" for path in found if type(path) is str), None)


def _own_files(name: str) -> list[tuple[str, bytes]]:
    files, seen, waiting = {}, set(), [name]
    while waiting:
        name = waiting.pop()
        if name in seen or name.partition(".")[0] in (*sys.stdlib_module_names, "hetero", ""):
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        found = None if name == "__main__" else _find(name)
        if found is None or not found.has_location or _is_installed(found):
            continue
        files[name] = _read(found.origin)
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):  # as for an extension
            tree = ast.parse(files[name])
            files[name] = ast.unparse(tree).encode()
            waiting += _imports_in(tree, found.parent)
    return sorted(files.items())


def _installed_files(name: str) -> Iterator[tuple[str, bytes]]:
    top = _find(name.partition(".")[0])
    assert top is not None
    if top.submodule_search_locations is None:
        yield top.name, _read(top.origin)
    for folder in map(Path, top.submodule_search_locations or ()):
        for path in sorted(folder.rglob("*.py")):
            yield path.relative_to(folder).as_posix(), _read(path)


def _imports_in(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                home = resolve_name("." * node.level + (node.module or ""), package)
                yield from (home, *(f"{home}.{alias.name}" for alias in node.names))


def _find(name: str) -> ModuleSpec | None:
    """It imports nothing."""
    parent = name.rpartition(".")[0]
    try:
        if not parent:
            return find_spec(name)
        folders = getattr(_find(parent), "submodule_search_locations", None)
        return PathFinder.find_spec(name, list(folders)) if folders else None
    except (ImportError, ValueError, KeyError):
        return None


def _is_installed(module: ModuleSpec) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(module.origin or "").parts)


def _read(path: str | Path | None) -> bytes:
    """A file within an archive, or one that is gone, counts as empty."""
    with contextlib.suppress(OSError):
        return Path(path or "").read_bytes()
    return b""
