"""A plain function as a module."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from hetero.errors import SpecError
from hetero.modules.construction.arguments import check_arguments, refusing_inputs
from hetero.spec import ModuleSpec


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def check_call(module: ModuleSpec, function: Callable[..., Any]) -> None:
    """Its inputs and its args together must fit the function's signature."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # A compiled function may have none.
        return
    positional, named = module.positional_inputs, module.named_inputs
    field = f"modules.{module.name}.args"
    with refusing_inputs(module, signature):
        given = {*named, *signature.bind_partial(*positional, **named).arguments}
        if repeated := sorted(given & module.args.keys()):
            cause = f"its inputs give {repeated[0]!r} too; drop one of the two"
            raise SpecError.at(f"{field}.{repeated[0]}", cause)
        check_arguments(function, module.args, field, given, "add to its inputs or args")
        signature.bind(*positional, **named, **module.args)
