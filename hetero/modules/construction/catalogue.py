"""Finds what a module's `type` or `function` names."""

from collections.abc import Callable
from functools import reduce
from importlib import import_module
from importlib.util import find_spec

from torch import nn

from hetero.errors import SpecError, did_you_mean, summarize
from hetero.spec import ModuleSpec

Factory = Callable[..., nn.Module]

_HUGGING_FACE = (
    *("Tokenizer", "Chat", "Processor", "Model", "Generate"),
    *("Pool", "Layer", "Decode", "Labels"),
)
_BUILT_IN_HOMES = {
    **dict.fromkeys(["L1Cost", "L1Penalty"], "hetero.kernels"),
    **dict.fromkeys(
        [
            *("Scale", "Add", "Mul", "Concat", "Cast"),
            *("Expand", "ExpandAs", "View", "ViewAs", "Repeat", "Permute", "Split", "Chunk"),
        ],
        "hetero.modules.builtin.operations",
    ),
    "Hash": "hetero.modules.builtin.hashing",
    **dict.fromkeys([f"hf.{name}" for name in _HUGGING_FACE], "hetero.modules.hf"),
}
_TORCH_TYPES = {
    name: value
    for name, value in vars(nn).items()
    if isinstance(value, type) and issubclass(value, nn.Module)
}
_CONTAINERS = (
    *("Module", "Container", "Sequential", "DataParallel"),
    *("ModuleList", "ModuleDict", "ParameterList", "ParameterDict"),
)


def is_foreign(type_name: str) -> bool:
    """Whether resolving this type imports code that is neither torch's nor hetero's."""
    return ":" in type_name


def is_pretrained(type_name: str) -> bool:
    """Whether building this type reads a model from a folder or the Hugging Face hub."""
    return type_name.startswith("hf.") and type_name != "hf.Pool"


def resolve(module: ModuleSpec) -> Factory:
    """The class, or the function, that makes this module; or its plain `function`."""
    if is_foreign(module.type):
        return _import_foreign(module)
    if module.type in _BUILT_IN_HOMES:
        if is_pretrained(module.type) and find_spec("transformers") is None:
            raise _bad_type(module, "needs transformers; install hetero[hf]")
        return getattr(import_module(_BUILT_IN_HOMES[module.type]), module.type.removeprefix("hf."))
    return _find_in_torch(module)


def _find_in_torch(module: ModuleSpec) -> Factory:
    name = module.type
    if name in _CONTAINERS:
        raise _bad_type(module, "only holds other modules; list those in the spec instead")
    if name not in _TORCH_TYPES:
        hint = did_you_mean(name, [*_BUILT_IN_HOMES, *_TORCH_TYPES])
        hint = hint or "; write package.module:Name for a class of your own"
        raise _bad_type(module, f"is neither a torch.nn module nor a built-in type{hint}")
    if name.startswith("Lazy"):
        eager = name.removeprefix("Lazy")
        raise _bad_type(module, f"has no weights until its first call; use {eager} with its sizes")
    return _TORCH_TYPES[name]


def _import_foreign(module: ModuleSpec) -> Factory:
    path, _, name = module.type.partition(":")
    try:
        home = import_module(path)
    except Exception as error:
        raise _bad_type(
            module,
            f"cannot be imported ({summarize(error)}); "
            "install its package, or run from the folder that holds it",
        ) from error
    try:
        factory = reduce(getattr, name.split("."), home)
    except AttributeError:
        hint = did_you_mean(name, dir(home)) or "; check the name after the colon"
        raise _bad_type(module, f"is not defined in {path}{hint}") from None
    if module.function:
        if not callable(factory) or isinstance(factory, type | nn.Module):
            raise _bad_type(module, "is not a function; name one, or an nn.Module class as `type`")
    elif not callable(factory) or (
        isinstance(factory, type) and not issubclass(factory, nn.Module)
    ):
        raise _bad_type(module, "is not a module; name an nn.Module, or a function that makes one")
    return factory


def _bad_type(module: ModuleSpec, fault: str) -> SpecError:
    return SpecError.at(module.type_field, f"{module.type!r} {fault}")
