"""Cuts a model into the pieces that `auto` places."""

import math
from collections.abc import Iterator

from torch import nn

from hetero.modules.analysis import sizes
from hetero.modules.analysis.families import TABLES
from hetero.modules.experts.routing import is_experts
from hetero.scheduler.auto_parts import Piece, Use
from hetero.scheduler.choosing import connected
from hetero.spec.device_maps import dotted, is_within

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def pieces_of(model: nn.Module, copies: sizes.Copies | None) -> list[Piece]:
    """Its blocks, and apart from them their experts. Those that share a weight are one piece."""
    experts: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        is_named_so = path.rpartition(".")[2] == "experts"
        if (is_named_so or is_experts(module)) and not _is_within_any(path, experts):
            experts[path] = module
    blocks = blocks_of(model, math.inf, copies)
    blocks = {path: block for path, block in blocks.items() if not _is_within_any(path, experts)}
    parts = experts | blocks  # in this order, a block's own weights are those outside its experts
    weights = sizes.own_weights(parts)
    in_experts = {id(weight) for path in experts for weight in weights[path]}
    held = {path: sizes.weights_of(module) for path, module in experts.items()}
    for path, block in blocks.items():
        held[path] = [weight for weight in sizes.weights_of(block) if id(weight) not in in_experts]

    def use_of(path: str) -> Use:
        is_table = isinstance(parts[path], TABLES)
        return Use.EXPERTS if path in experts else Use.TABLE if is_table else Use.DENSE

    pieces = [
        Piece(
            tuple(paths),
            sum(sizes.held_bytes(parts[path], weights[path], copies) for path in paths),
            min(map(use_of, paths)),
        )
        for paths in connected(parts, sizes.sharing_pairs(held))
    ]
    return [piece for piece in pieces if piece.bytes]


def blocks_of(
    model: nn.Module, most_bytes: float, copies: sizes.Copies | None
) -> dict[str, nn.Module]:
    """The submodules that move as a whole, by their paths."""
    # A transformers model names the classes of its blocks.
    unsplit = {
        name for part in model.modules() for name in getattr(part, "_no_split_modules", None) or ()
    }

    def blocks_in(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        fits = sizes.held_bytes(module, sizes.weights_of(module), copies) <= most_bytes
        if _is_block(module, unsplit, fits, is_root=not path):
            yield path, module
            return
        for name, child in module._modules.items():
            if child is not None:
                yield from blocks_in(child, dotted(path, name))

    return dict(blocks_in(model, ""))


def _is_block(module: nn.Module, unsplit: set[str], fits: bool, is_root: bool) -> bool:
    """Whether it moves as a whole. Torch's own layers read their children's weights directly."""
    parts = list(module.modules())[1:]
    if not parts or type(module).__name__ in unsplit:
        return True
    if is_root or isinstance(module, _CONTAINERS):
        return False
    holds_blocks = any(isinstance(part, (*_CONTAINERS, *TABLES)) for part in parts)
    has_own_weights = bool(list(module.parameters(recurse=False)))
    is_torchs = type(module).__module__.startswith("torch.nn.")
    if is_torchs:
        return not holds_blocks
    return fits and (has_own_weights or not holds_blocks)


def _is_within_any(path: str, outer: dict[str, nn.Module]) -> bool:
    return any(is_within(path, other) for other in outer)
