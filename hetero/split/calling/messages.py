"""What passes between a caller and a worker: calls and their answers."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hetero.split.calling.modes import Modes
from hetero.split.results.kept_tensors import Kept
from hetero.split.sharing.pickling import SharedObjects
from hetero.storage.state_dicts import TensorInfo
from hetero.worker.state.weights import Weights


class Keeping(NamedTuple):
    """Which of a call's results stay on the worker."""

    above: int | None  # bytes; None if none may
    but: tuple[int, ...] = ()  # places among the results


class Call(NamedTuple):
    """`data` holds the arguments, and the attributes that the caller has changed."""

    run: int
    path: str
    data: bytes
    tensors: list[Tensor | Kept]
    modes: Modes
    dtype: torch.dtype | None
    trainable: list[bool]  # for each parameter of the module
    keeping: Keeping
    mirror: int | None  # the handle of the objects that `data` names by number


class Mirrored(NamedTuple):
    """The mirror that the worker holds after a call. The counts let the caller check its own."""

    handle: int
    roots: list[int]  # the places of the arguments, keywords last
    objects: int
    tensors: int


class Held(NamedTuple):
    """A tensor that the worker keeps for the caller. Two that are alike in all else are one."""

    handle: int
    info: TensorInfo
    layout: torch.layout
    memory: tuple[object, ...]


class BufferState(NamedTuple):
    info: TensorInfo | None
    is_saved: bool
    has_graph: bool
    replaced: Held | None = None  # the tensor that had this name before


class Answer(NamedTuple):
    """`data` holds the result, the changes made to arguments, and those made to attributes."""

    data: bytes
    tensors: list[Tensor | Kept]
    overwritten: dict[int, Tensor]  # new values for the call's tensors, by place
    differentiable: list[int]  # the places of the call's tensors that gradients may reach
    buffers: dict[str, BufferState]  # those that are new, replaced or reshaped
    random_state: bytes | None
    sources: dict[int, list[int]]  # for each of several results, those that it was computed from
    hooked: list[int]  # the places of the call's tensors on which the forward put a hook
    retaining: list[int]  # those on which it called `retain_grad`
    thawed: list[int]  # those on which it called `requires_grad_`
    keeping: list[int]  # the places of the answer's tensors whose `.grad` a backward sets
    runs_user_code: bool  # in its backward: a hook, or a custom autograd function
    mirrored: Mirrored | None


class Backward(NamedTuple):
    run: int
    path: str
    gradients: list[Tensor | Kept | None]
    reaches_weights: bool
    keeps_graph: bool
    checks_nan: bool
    settings: bytes
    keeping: Keeping
    trainable: list[bool]  # as they are now: a call since the forward may have left them otherwise


class ModuleState(NamedTuple):
    """What a backward that runs the user's code can see and change, besides gradients."""

    data: bytes  # the attributes that have changed
    tensors: list[Tensor]
    random_state: bytes | None
    buffers: dict[str, BufferState]


class Gradients(NamedTuple):
    of_inputs: list[Tensor | Kept | None]
    of_results: list[Tensor | None]  # for the answer's `keeping`
    module_state: ModuleState | None


class Inventory:
    """What one worker holds, listed alike on both sides."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.roots = roots
        self.modules = {
            path: module
            for prefix, root in roots.items()
            for path, module in root.named_modules(prefix=prefix)
        }
        self.paths = {id(module): path for path, module in reversed(self.modules.items())}
        self.parameters = Weights(roots).parameters()
        self.buffers = Weights(roots).buffers()
        self.weights: dict[str, Tensor] = {**self.parameters, **self.buffers}
        self.shared = SharedObjects([*self.modules.values(), *self.weights.values()])
        self._families = {
            path: (
                [self.paths[id(each)] for each in module.modules()],
                list(module.parameters()),
                list(module.modules()),
            )
            for path, module in self.modules.items()
        }

    def paths_under(self, path: str) -> list[str]:
        """The module's own path first, then those of its descendants."""
        return self._families[path][0]

    def modules_under(self, path: str) -> list[nn.Module]:
        return self._families[path][2]

    def parameters_under(self, path: str) -> list[nn.Parameter]:
        return self._families[path][1]


def info_of(tensor: Tensor) -> TensorInfo:
    return tensor.dtype, tuple(tensor.shape)
