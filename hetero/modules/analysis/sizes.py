"""The memory and the time that a module takes, reckoned from its weights without running it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn, optim

from hetero.errors import SpecError
from hetero.modules.analysis.families import TABLES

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
    sized = (tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))
    return sum(tensor.numel() * tensor.itemsize for tensor in sized)


def weights_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def own_weights(modules: Mapping[str, nn.Module]) -> dict[str, list[Tensor]]:
    """By module. A weight that several share counts for the first of them."""
    holders: dict[int, str] = {}
    return {
        name: [
            weight for weight in weights_of(module) if holders.setdefault(id(weight), name) == name
        ]
        for name, module in modules.items()
    }


def sharing_pairs(held: Mapping[str, Iterable[object]]) -> list[tuple[str, str]]:
    """For each object that is held under several names: the first of them, with each other."""
    holders: dict[int, str] = {}
    pairs = [(holders.setdefault(id(item), name), name) for name in held for item in held[name]]
    return [(first, other) for first, other in dict.fromkeys(pairs) if first != other]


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


def training_bytes(module: nn.Module, weights: Iterable[Tensor], copies: Copies | None) -> int:
    """Gradients and state for these of its weights. A sparse gradient has only a batch's rows."""
    if copies is None:  # the module is not trained
        return 0
    sparse = {id(table.weight) for table in _tables_in(module) if table.sparse}
    trained = [weight for weight in weights if weight.requires_grad]
    dense = [weight for weight in trained if id(weight) not in sparse]
    return bytes_of(trained) * copies.states + bytes_of(dense) * (1 + copies.temporaries)


def held_bytes(module: nn.Module, weights: list[Tensor], copies: Copies | None) -> int:
    return bytes_of(weights) + training_bytes(module, weights, copies)


def estimate_seconds(module: nn.Module, positions: int, result_bytes: int) -> tuple[float, float]:
    """On the CPU and on a GPU. A position, such as a token, uses each dense weight and one row."""
    dense = {
        id(weight): weight
        for part in module.modules()
        if not isinstance(part, TABLES)
        for weight in part.parameters(recurse=False)
        if not nn.parameter.is_lazy(weight)
    }
    multiplying = 2 * sum(weight.numel() for weight in dense.values()) / _FLOPS
    row_bytes = sum(table.embedding_dim * table.weight.itemsize for table in _tables_in(module))
    gathering = row_bytes / _GATHERED_BYTES_A_SECOND
    seconds = positions * (multiplying + gathering) + result_bytes / _BYTES_A_SECOND
    return seconds, seconds / _GPU_SPEEDUP


def _tables_in(module: nn.Module) -> Iterator[nn.Embedding | nn.EmbeddingBag]:
    return (part for part in module.modules() if isinstance(part, TABLES))
