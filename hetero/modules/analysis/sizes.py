"""The memory and the time that a module takes, reckoned from its weights without running it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn, optim

from hetero.errors import SpecError

TABLES = (nn.Embedding, nn.EmbeddingBag)

# Only the ratios of these speeds matter, to each other and to a crossing's. Until a profile says
# otherwise, they make a dense layer worth a crossing, and a module with no weights not.
_FLOPS = 2e9
_BYTES_A_SECOND = 20e9
_GATHERED_BYTES_A_SECOND = 8e9
_GPU_SPEEDUP = 100

# Tensors of a weight's size that an optimizer keeps for it. Each option that is set adds one.
_STATES = {"SGD": 0, "Adafactor": 0, "Adagrad": 1, "ASGD": 1, "Muon": 1, "RMSprop": 1}
_USUAL_STATES = 2
_ADDING_OPTIONS = ("amsgrad", "centered", "momentum")
# And those that it makes for a moment, of all dense weights at once, in its `foreach` form.
_TEMPORARIES = {"SGD": 0, "Muon": 0, "Adagrad": 2, "Adadelta": 2, "RAdam": 2}
_USUAL_TEMPORARIES = 1


class Copies(NamedTuple):
    """Of each trained weight, beside its gradient."""

    states: int = 0
    temporaries: int = 0


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(each.numel() * each.itemsize for each in tensors if not nn.parameter.is_lazy(each))


def weights_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def count_states(optimizer: str, args: Mapping[str, Any]) -> int:
    options = [key for key in _ADDING_OPTIONS if args.get(key) and optimizer != "Muon"]
    return _STATES.get(optimizer, _USUAL_STATES) + len(options)


def count_copies(optimizer: str, args: Mapping[str, Any]) -> Copies:
    if args.get("fused") or args.get("foreach") is False:
        return Copies(count_states(optimizer, args))
    is_decoupled = optimizer in ("AdamW", "Muon") or args.get("decoupled_weight_decay")
    changes_gradients = args.get("maximize") or (args.get("weight_decay") and not is_decoupled)
    temporaries = _TEMPORARIES.get(optimizer, _USUAL_TEMPORARIES) + bool(changes_gradients)
    return Copies(count_states(optimizer, args), temporaries)


def most_copies(optimizer: type | str) -> Copies:
    """For an optimizer whose options are not known, and so may include a momentum."""
    name = str(getattr(optimizer, "__name__", optimizer))
    kind = optimizer if isinstance(optimizer, type) else getattr(optim, name, None)
    if not (isinstance(kind, type) and issubclass(kind, optim.Optimizer)):
        raise SpecError(
            f"optimizer is {optimizer!r:.60}; pass a torch.optim class, such as Adam", "optimizer"
        )
    return count_copies(name, {"momentum": name in ("SGD", "RMSprop")})


def training_bytes(module: nn.Module, weights: Iterable[Tensor], copies: Copies) -> int:
    """Gradients and state for these of its weights. A sparse gradient has only a batch's rows."""
    sparse = {id(table.weight) for table in _tables_in(module) if table.sparse}
    trained = (each for each in weights if each.requires_grad)
    dense = copies.states + 1 + copies.temporaries
    return sum(bytes_of([e]) * (copies.states if id(e) in sparse else dense) for e in trained)


def estimate_seconds(module: nn.Module, positions: int, result_bytes: int) -> tuple[float, float]:
    """On the CPU and on a GPU. A position, such as a token, uses each dense weight and one row."""
    tables = list(_tables_in(module))
    dense = {
        id(weight): weight
        for part in module.modules()
        if not isinstance(part, TABLES)
        for weight in part.parameters(recurse=False)
        if not nn.parameter.is_lazy(weight)
    }
    multiplying = 2 * sum(each.numel() for each in dense.values()) / _FLOPS
    gathering = sum(e.embedding_dim * e.weight.itemsize for e in tables) / _GATHERED_BYTES_A_SECOND
    seconds = positions * (multiplying + gathering) + result_bytes / _BYTES_A_SECOND
    return seconds, seconds / _GPU_SPEEDUP


def _tables_in(module: nn.Module) -> Iterator[nn.Embedding | nn.EmbeddingBag]:
    return (part for part in module.modules() if isinstance(part, TABLES))
