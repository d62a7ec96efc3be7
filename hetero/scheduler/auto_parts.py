"""`device_map: auto`: what every token uses goes to the GPU first, then as many experts as fit."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from hetero.errors import PlacementError
from hetero.scheduler.amounts import in_bytes
from hetero.scheduler.capacities import usable
from hetero.scheduler.costs import CPU
from hetero.scheduler.plan import Choice, Resources
from hetero.spec.device_maps import is_within
from hetero.spec.fields import HOST


class Use(IntEnum):
    """How much of a piece a token reads, in the order in which pieces get the GPU."""

    DENSE = 0
    TABLE = 1
    EXPERTS = 2


class Piece(NamedTuple):
    paths: tuple[str, ...]
    bytes: int
    use: Use


def rooms_for(device: str, room: Mapping[str, float], resources: Resources) -> dict[str, float]:
    """By place, the quickest first: `device`, other GPUs, its node's memory, then other nodes'.

    `room` is by device, with all the nodes' memory under `cpu`.
    """
    rooms = {}
    if device != CPU and device in room:
        rooms = {device: room[device]} | {gpu: size for gpu, size in room.items() if gpu != CPU}
    nodes = sorted(resources.nodes, key=lambda node: -node.memory)
    own = max(nodes, key=lambda node: (max(node.gpu_memory, default=0), node.gpus, node.memory))
    left = room[CPU]
    for number, node in enumerate([own, *(node for node in nodes if node is not own)]):
        place = f"{CPU}:{number - 1}".removesuffix(":0") if number else HOST
        rooms[place] = min(left, usable(node.memory)) if node.memory else left
        left -= rooms[place]
        if not left > 0:
            break
    return rooms


def choose_places(
    name: str, pieces: Sequence[Piece], total: int, rooms: Mapping[str, float]
) -> tuple[dict[str, str], list[Choice]]:
    """The map, and a choice for each of its keys. It leaves out what lies in the first room.

    What the `total` has beyond the pieces cannot move.
    """
    places, left = list(rooms), dict(rooms)
    left[places[0]] -= total - sum(piece.bytes for piece in pieces)
    if left[places[0]] < 0:
        raise _refusal(name, "the weights outside its blocks", total, rooms)
    device_map: dict[str, str] = {}
    choices = []
    for piece in sorted(pieces, key=lambda piece: piece.use):
        outer = (place for path, place in device_map.items() if is_within(piece.paths[0], path))
        around = next(outer, places[0])  # experts go nowhere quicker than their block
        fitting = (place for place in places[places.index(around) :] if piece.bytes <= left[place])
        if (place := next(fitting, None)) is None:
            raise _refusal(name, f"'{piece.paths[0]}' ({in_bytes(piece.bytes)})", total, rooms)
        left[place] -= piece.bytes
        if place != around:
            device_map |= dict.fromkeys(piece.paths, place)
            reason = (
                f"it needs {in_bytes(piece.bytes)}, and {around} has {in_bytes(left[around])} left"
            )
            choices += [Choice(path, place, piece.bytes, reason) for path in piece.paths]
    return device_map, choices


def _refusal(name: str, what: str, total: int, rooms: Mapping[str, float]) -> PlacementError:
    on_offer = ", ".join(f"{place} has {in_bytes(max(size, 0))}" for place, size in rooms.items())
    return PlacementError(
        f"module '{name}' fits nowhere: it needs {in_bytes(total)}, and {on_offer:.300}, which "
        f"leaves no room for {what}; use `quantize: int8` or a smaller dtype, raise max_memory, or "
        "add nodes",
        "max_memory",
    )
