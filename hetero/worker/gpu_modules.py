"""Makes modules on a GPU behave as they do on the CPU, where CUDA or cuDNN would not.

An id or a class that is out of range trips an assert in the kernel, which ruins the process. So
torch's layers that take them are checked first, wherever they lie within a module.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from hetero.adapters.transforms import is_transformed
from hetero.kernels import L1Cost, load_kernel
from hetero.modules.ids import check_ids

# During transformers' `generate`: the layers that have been given the prompt.
_prompted: ContextVar[set[nn.Module] | None] = ContextVar("prompted", default=None)


def prepare_for_gpu(
    roots: Iterable[nn.Module], device: torch.device, only: Container[nn.Module] | None = None
) -> None:
    within = (module for root in roots for module in root.modules())
    modules = {module: None for module in within if only is None or module in only}
    for module in modules:
        if isinstance(module, nn.RNNBase) or _check_for(module) is not None:
            _guard_by_hooks(module)
        if hasattr(module, "generation_config") and hasattr(module, "generate"):
            vars(module)["generate"] = functools.partial(_generate, module.generate)
    flatten_recurrent_weights(modules)
    if device.type == "cuda" and any(isinstance(module, L1Cost) for module in modules):
        load_kernel(device)  # now, so that a failure shows at the start


def flatten_recurrent_weights(modules: Iterable[nn.Module]) -> None:
    """cuDNN wants them in one block of memory, or else copies them for each call, and warns."""
    for module in modules:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


@contextlib.contextmanager
def guarding(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Around one call of a module's `forward`."""
    check, prompted = _check_for(module), _prompted.get()
    if check is not None and module not in (prompted or ()):
        if prompted is not None:
            prompted.add(module)
        with contextlib.suppress(TypeError, AttributeError):  # torch names a wrong argument better
            check(module, *args, **kwargs)
    has_cudnn = torch.backends.cudnn.enabled
    if isinstance(module, nn.RNNBase) and torch.is_grad_enabled() and not module.training:
        torch.backends.cudnn.enabled = False  # it has no backward for an RNN in eval mode
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = has_cudnn


def _generate(generate: Any, /, *args: Any, **kwargs: Any) -> Any:
    """After the prompt a layer sees only ids that the model made, and each check is a wait."""
    token = _prompted.set(set())
    try:
        return generate(*args, **kwargs)
    finally:
        _prompted.reset(token)


def _check_for(module: nn.Module) -> Callable[..., None] | None:
    """A subclass with a forward of its own may take anything, such as a mask for its positions."""
    return _CHECKS.get(getattr(type(module), "forward", None))  # TorchScript's classes have none


def _guard_by_hooks(module: nn.Module) -> None:
    entered: list[contextlib.AbstractContextManager[None]] = []

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            guard = guarding(module, args, kwargs)
            guard.__enter__()
            entered.append(guard)

    def after(*_: object) -> None:
        if entered:
            entered.pop().__exit__(None, None, None)

    module.register_forward_pre_hook(before, with_kwargs=True)
    module.register_forward_hook(after, always_call=True)


def check_range(what: str, values: Tensor, least: int, most: int) -> None:
    values = values.values() if values.is_nested else values
    if values.numel() and not is_transformed(values):
        for value in torch.stack(values.detach().aminmax()).tolist():
            if not least <= value <= most:
                raise IndexError(f"{what} {value} is out of range; give one from {least} to {most}")


def _check_ids(
    table: nn.Embedding | nn.EmbeddingBag, input: Tensor, offsets: Tensor | None = None
) -> None:
    if not is_transformed(input):
        check_ids(input, len(table.weight), offsets)


def _check_bags(
    table: nn.EmbeddingBag,
    input: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> None:
    _check_ids(table, input, offsets)
    check_offsets(offsets, input.numel())


def check_offsets(offsets: Tensor | None, ids: int) -> None:
    if offsets is None or offsets.dim() != 1 or not len(offsets) or is_transformed(offsets):
        return
    check_range("offset", offsets, 0, ids)
    if (offsets[0] != 0) | (offsets.diff() < 0).any():
        raise IndexError("the offsets are out of order; give ones that start at 0 and never fall")


def _check_classes(loss: nn.Module, input: Tensor, target: Tensor) -> None:
    if target.is_floating_point() or not input.dim():  # probabilities, or torch's to refuse
        return
    if (ignored := getattr(loss, "ignore_index", None)) is not None:
        target = torch.where(target.long() == ignored, 0, target)
    least = -1 if isinstance(loss, nn.MultiLabelMarginLoss) else 0  # -1 ends a row's labels
    check_range("class", target, least, input.shape[min(1, input.dim() - 1)] - 1)


def _check_probabilities(loss: nn.BCELoss, input: Tensor, target: Tensor) -> None:
    check_range("probability", input, 0, 1)
    check_range("target", target, 0, 1)


_CHECKS: dict[Callable[..., Any] | None, Callable[..., None]] = {
    nn.Embedding.forward: _check_ids,
    nn.EmbeddingBag.forward: _check_bags,
    nn.CrossEntropyLoss.forward: _check_classes,
    nn.NLLLoss.forward: _check_classes,
    nn.MultiMarginLoss.forward: _check_classes,
    nn.MultiLabelMarginLoss.forward: _check_classes,
    nn.BCELoss.forward: _check_probabilities,
}
