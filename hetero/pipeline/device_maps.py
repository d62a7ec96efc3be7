"""A spec's module that has a `device_map`: which of its parts each worker is to hold."""

import contextlib
from collections.abc import Iterator
from functools import partial

from torch import nn

from hetero.errors import SpecError
from hetero.modules import Blueprint, is_pretrained, resolve
from hetero.modules.construction.building import construct
from hetero.modules.construction.partial import build_hollow
from hetero.modules.hf.model import empty_model
from hetero.spec import ModuleSpec
from hetero.spec.device_maps import dotted
from hetero.split.placement.device_map import Roots, assign, check_stand_alone, divide, host_parts


def check_device_maps(blueprint: Blueprint) -> None:
    """Refuse a key that matches nothing, or a tie across workers, before any worker starts."""
    for module in (module for module in blueprint.spec.modules if module.places):
        with _naming(module):
            if (model := _without_weights(module, blueprint)) is not None:
                divide(model, module.device_map)


def parts_of(module: ModuleSpec, built: nn.Module) -> dict[str, Roots]:
    """By worker, and then by their names in the pipeline. `built` is on the CPU."""
    prefix, model = _mapped(module, built)
    with _naming(module):
        assigned = assign(model, module.device_map)
        check_stand_alone(model, assigned)
    return {
        worker: {
            dotted(prefix, path).removesuffix("."): root
            for path, root in assigned.get(device, {}).items()
        }
        for device, worker in module.part_workers.items()
    }


def host_parts_of(module: ModuleSpec, built: nn.Module) -> list[nn.Module]:
    if not module.places:
        return []
    _, model = _mapped(module, built)
    with _naming(module):
        divide(model, module.places)  # for its refusals, which planning may have had no means of
        return list(host_parts(model, module.places).values())


def _mapped(module: ModuleSpec, built: nn.Module) -> tuple[str, nn.Module]:
    """A pretrained model's keys are its own."""
    if is_pretrained(module.type):
        return f"{module.name}.model", built.get_submodule("model")
    return module.name, built


def _without_weights(module: ModuleSpec, blueprint: Blueprint) -> nn.Module | None:
    if is_pretrained(module.type):
        return empty_model(module.type, module.args)
    if module.name in blueprint.modules:
        return blueprint.modules[module.name]
    try:
        return build_hollow(partial(construct, module, resolve(module), blueprint.spec.dtype))
    except SpecError:  # it may need a file that only its workers' node has, so they will judge it
        return None


@contextlib.contextmanager
def _naming(module: ModuleSpec) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        field = f"modules.{module.name}.device_map"
        raise SpecError(f"{field}: {error}", field) from None
