"""A plain function as a module."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from hetero.errors import SpecError
from hetero.modules.construction.arguments import check_arguments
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
    positional, named = ((), module.inputs) if type(module.inputs) is dict else (module.inputs, {})
    place = f"modules.{module.name}"
    try:
        given = {*named, *signature.bind_partial(*positional, **named).arguments}
        for key in sorted(given & module.args.keys()):
            field = f"{place}.args.{key}"
            raise SpecError(f"{field}: its inputs give {key!r} too; drop one of the two", field)
        check_arguments(function, module.args, f"{place}.args", given, "add to its inputs or args")
        signature.bind(*positional, **named, **module.args)
    except TypeError as error:
        raise SpecError(
            f"{place}.inputs: {module.function} takes ({', '.join(signature.parameters)}), but is "
            f"given ({', '.join(module.inputs)}): {error}; correct its inputs",
            f"{place}.inputs",
        ) from None
