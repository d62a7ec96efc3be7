"""Builds a module with weights that depend on the seed and its name alone."""

from functools import partial

import torch
from torch import nn

from hetero.errors import HeteroError, SpecError, summarize
from hetero.modules.construction.arguments import check_arguments, prepare_arguments
from hetero.modules.construction.casting import cast_module
from hetero.modules.construction.catalogue import Factory, is_foreign
from hetero.modules.construction.functions import Function, check_call
from hetero.modules.construction.generators import seeded
from hetero.modules.hf import Generate, Model
from hetero.spec import ModuleSpec

_IF_PLAIN = "if it makes no nn.Module but computes on the inputs, write `function` for `type`"


def build(module: ModuleSpec, factory: Factory, *, seed: int, dtype: str) -> nn.Module:
    """The module, in its own type or else `dtype`, and in eval mode."""
    check_module_arguments(module, factory)
    with seeded(seed, module.name):
        return construct(module, factory, dtype)


def check_module_arguments(module: ModuleSpec, factory: Factory) -> None:
    if module.function:
        check_call(module, factory)
        return
    field = f"modules.{module.name}.args"
    takes_own_dtype = module.type == "Cast" or is_foreign(module.type)
    for key in ["device"] if takes_own_dtype else ["device", "dtype"]:
        if key in module.args:
            raise SpecError.at(
                f"{field}.{key}",
                f"hetero sets a module's {key} itself; "
                f"move {key} out of args, beside the module's type",
            )
    advice = "" if isinstance(factory, type) else f", or {_IF_PLAIN}"
    check_arguments(factory, module.args, field, fix=f"add to its args{advice}")


def construct(module: ModuleSpec, factory: Factory, dtype: str) -> nn.Module:
    """As `build`, but with whatever random state and default device are in force."""
    if module.function:
        return Function(partial(factory, **prepare_arguments(factory, module.args))).eval()
    field = f"modules.{module.name}.args"
    own_dtype = getattr(torch, module.dtype or dtype)
    loads_in_type = {"dtype": own_dtype} if factory in (Model, Generate) else {}
    try:
        built = factory(**prepare_arguments(factory, module.args), **loads_in_type)
    except Exception as error:
        cause = str(error) if isinstance(error, HeteroError) else f"{summarize(error):.300}"
        may_be_plain = isinstance(error, TypeError) and not isinstance(factory, type)
        raise SpecError.at(
            field,
            f"{module.type} cannot be built with these args ({cause:.500})"
            + f"; {_IF_PLAIN}" * may_be_plain,
        ) from error
    if not isinstance(built, nn.Module):
        raise SpecError.at(
            module.type_field, f"{module.type} returned a {type(built).__name__}; {_IF_PLAIN}"
        )
    if not loads_in_type:
        cast_module(built, own_dtype)
    if module.frozen:
        built.requires_grad_(False)
    return built.eval()
