"""A pipeline's `state_dict`, as torch lays it out: tensors, and extra state of any kind."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hetero.errors import InputError
from hetero.pipeline.state.manager import StateManager
from hetero.spec import PipelineSpec, source_of
from hetero.storage.state_dicts import ChunkedStateDict, fetch
from hetero.worker.state.module_state import PACKED, ModuleState, is_extra_state


def fetch_state_dict(state: StateManager, spec: PipelineSpec) -> dict[str, Any]:
    workers = state.workers
    found = state.in_turn(
        lambda: fetch(workers.weights()) | workers.ask_modules(ModuleState.extra_values)
    )
    order = {module.name: number for number, module in enumerate(spec.modules)}
    return {name: found[name] for name in sorted(found, key=lambda name: order[source_of(name)])}


def load_state_dict(state: StateManager, given: Mapping[str, Any], strict: bool) -> list[str]:
    """Returns the names that the pipeline has a place for."""
    extra = {name: value for name, value in given.items() if name.endswith("._extra_state")}
    tensors = {name: value for name, value in given.items() if name not in extra}
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise InputError(f"weight '{name}' is a {type(value).__name__}, not a tensor", name)
    if extra:
        tensors |= state.in_turn(
            lambda: state.workers.ask_modules(ModuleState.packed_extra_state, extra)
        )
    taken = [name.removesuffix(PACKED) for name in tensors if is_extra_state(name)]
    for name in extra.keys() - taken if strict else ():
        raise InputError(f"the state dict has '{name}', but that module has no extra state", name)
    return state.load_weights(ChunkedStateDict(tensors), "the state dict", strict) + taken
