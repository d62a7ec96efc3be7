"""From what workers ask for to actors on nodes, or to a refusal that says what is lacking."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from hetero.errors import PlacementError, did_you_mean
from hetero.scheduler.amounts import in_bytes
from hetero.scheduler.bundles import WHOLE, BundleRequest, WorkerRequest, request_bundles
from hetero.scheduler.gpus import as_labelled
from hetero.scheduler.nodes import NoRoom, choose_nodes, matches
from hetero.scheduler.plan import Bundle, Node, Replica, Resources, Worker


def place(
    requests: Sequence[WorkerRequest],
    resources: Resources,
    *,
    fallback: str | None,
    neighbours: Iterable[tuple[str, str]] = (),
) -> tuple[tuple[Worker, ...], tuple[Bundle, ...]]:
    """Give every replica a node and a bundle. `neighbours` are workers that exchange tensors."""
    if resources.in_process:
        requests = [
            replace(worker, cpus=None, gpus=None, accelerator=None, labels={})
            for worker in requests
        ]
    running = [
        replace(worker, accelerator=as_labelled(worker.accelerator, resources.nodes))
        if worker.accelerator
        else worker
        for worker in apply_fallback(requests, resources, fallback)
    ]
    bundles, nodes = _fit(running, list(neighbours), resources)
    replicas = _replicas(bundles, nodes)
    workers = tuple(
        Worker(
            name=declared.name,
            declared_device=declared.device,
            device=actual.device,
            modules=tuple(declared.modules),
            replicas=tuple(replicas[declared.name, index] for index in range(declared.replicas)),
            part_of=declared.part_of,
            memory=declared.memory,
        )
        for declared, actual in zip(requests, running, strict=True)
    )
    return workers, tuple(
        Bundle(node.id, bundle.cpus / WHOLE, bundle.gpus / WHOLE)
        for bundle, node in zip(bundles, nodes, strict=True)
    )


def apply_fallback(
    requests: Sequence[WorkerRequest], resources: Resources, fallback: str | None
) -> Sequence[WorkerRequest]:
    """The requests as they would run on this cluster."""
    on_gpu = [worker for worker in requests if worker.device != "cpu"]
    if not on_gpu or any(node.gpus for node in resources.nodes):
        return requests
    if fallback != "cpu":
        raise PlacementError(
            f"worker '{on_gpu[0].name}' asks for {on_gpu[0].device}, but the cluster has no GPU; "
            "add one, or set `fallback: cpu` to run that worker on the CPU",
            "fallback",
        )
    return [
        worker
        if worker.device == "cpu"
        else replace(worker, device="cpu", gpus=None, accelerator=None)
        for worker in requests
    ]


def _fit(
    requests: Sequence[WorkerRequest], pairs: Sequence[tuple[str, str]], resources: Resources
) -> tuple[list[BundleRequest], list[Node]]:
    for spread in _spreads(requests, resources):
        bundles = request_bundles(requests, spread)
        try:
            return bundles, choose_nodes(bundles, _adjacent(bundles, requests, pairs), resources)
        except NoRoom as no_room:
            left_out = no_room.bundle
    if any(worker.memory for worker in requests):
        _fit([replace(worker, on_host=None) for worker in requests], pairs, resources)
        raise _host_memory_refusal(left_out, bundles, resources)
    if any(worker.held for worker in requests):
        _fit([replace(worker, held={}) for worker in requests], pairs, resources)  # or its refusal
        raise _memory_refusal(left_out, bundles, resources)
    raise _refusal(left_out, bundles, resources)


def _spreads(requests: Sequence[WorkerRequest], resources: Resources) -> Iterator[int]:
    """Over how many GPUs to try spreading replicas, from one each down to one for all."""
    replicas = max((worker.replicas for worker in requests if worker.device != "cpu"), default=1)
    spread = min(replicas, sum(int(node.free_gpus) for node in resources.nodes))
    while spread > 1:
        yield spread
        spread -= max(spread // 8, 1)  # Larger steps for large numbers keep the attempts few.
    yield 1


def _adjacent(
    bundles: Sequence[BundleRequest],
    requests: Sequence[WorkerRequest],
    pairs: Sequence[tuple[str, str]],
) -> list[list[int]]:
    """Each bundle's neighbours. Replicas are paired off, which keeps the list short."""
    replicas = {worker.name: worker.replicas for worker in requests}
    bundle_of = {
        (actor.worker.name, actor.replica): index
        for index, bundle in enumerate(bundles)
        for actor in bundle.actors
    }
    adjacent: list[list[int]] = [[] for _ in bundles]
    for pair in pairs:
        for replica in range(max(replicas[name] for name in pair)):
            one, other = (bundle_of[name, replica % replicas[name]] for name in pair)
            adjacent[one].append(other)
            adjacent[other].append(one)
    return adjacent


def _replicas(
    bundles: Sequence[BundleRequest], nodes: Sequence[Node]
) -> dict[tuple[str, int], Replica]:
    actors_on: Counter[str] = Counter()
    for bundle, node in zip(bundles, nodes, strict=True):
        actors_on[node.id] += len(bundle.actors)
    replicas = {}
    for index, (bundle, node) in enumerate(zip(bundles, nodes, strict=True)):
        for actor in bundle.actors:
            name, cpus = actor.worker.name, actor.worker.cpus
            replicas[name, actor.replica] = Replica(
                address=f"{name}#{actor.replica}" if actor.replica else name,
                node=node.id,
                bundle=index,
                cpus=actor.cpus / WHOLE,
                gpus=actor.gpus / WHOLE,
                threads=max(int(node.cpus / actors_on[node.id] if cpus is None else cpus), 1),
                has_declared_cpus=cpus is not None,
            )
    return replicas


def _refusal(
    left_out: BundleRequest, bundles: Sequence[BundleRequest], resources: Resources
) -> PlacementError:
    worker = left_out.actors[0].worker.name
    field = f"workers.{worker}"
    wanted = ", ".join(f"{label}={value}" for label, value in left_out.selector.items())
    nodes = [node for node in resources.nodes if matches(node, left_out.selector)]
    if wanted and not nodes:
        return PlacementError(
            f"worker '{worker}' asks for a node with {wanted}, but "
            f"{_labels_on_offer(left_out, resources)}",
            field,
        )
    actors = [actor for bundle in bundles for actor in bundle.actors]
    asked = _amount(sum(bundle.cpus for bundle in bundles), sum(bundle.gpus for bundle in bundles))
    on_gpus = sum(-(-bundle.gpus // WHOLE) for bundle in bundles)
    return PlacementError(
        f"no node has room for worker '{worker}', which needs "
        f"{_amount(left_out.cpus, left_out.gpus)}: the pipeline's {len(actors)} actor(s) ask for "
        f"{asked}{f', packed on to {on_gpus} separate GPUs' if on_gpus > 1 else ''}, and the "
        f"cluster has {sum(node.free_cpus for node in nodes):g} of "
        f"{sum(node.cpus for node in nodes):g} CPUs and "
        f"{sum(node.free_gpus for node in nodes):g} of {sum(node.gpus for node in nodes):g} GPUs "
        f"free on {len(nodes)} node(s){f' with {wanted}' if wanted else ''}; "
        "ask for less under `workers`, close other pipelines, or add nodes",
        field,
    )


def _memory_refusal(
    left_out: BundleRequest, bundles: Sequence[BundleRequest], resources: Resources
) -> PlacementError:
    workers = {actor.worker.name: actor.worker for actor in left_out.actors}
    held = [item for worker in workers.values() for item in worker.held.items()]
    module, size = max(held, key=lambda item: item[1], default=("", 0))
    nodes = [node for node in resources.nodes if matches(node, left_out.selector)]
    free = sorted(
        (size for node in nodes if node.free_gpus for size in node.gpu_memory), reverse=True
    )
    copies = f" for {len(left_out.actors)} actors" if len(left_out.actors) > 1 else ""
    others = sum(bundle.gpu_bytes for bundle in bundles) - left_out.gpu_bytes
    return PlacementError(
        f"worker '{next(iter(workers))}' needs {in_bytes(left_out.gpu_bytes)} of one GPU's memory"
        f"{copies}, counting weights and, if the spec trains, gradients and optimizer state (its "
        f"largest module, '{module}', needs {in_bytes(size)})"
        f"{f', and the other workers need {in_bytes(others)}' if others else ''}, but the "
        f"cluster's GPUs have {', '.join(map(in_bytes, free[:8]))} free; use `device: auto`, "
        "`device_map: auto` or a smaller dtype, or free some memory",
        f"workers.{next(iter(workers))}",
    )


def _host_memory_refusal(
    left_out: BundleRequest, bundles: Sequence[BundleRequest], resources: Resources
) -> PlacementError:
    worker = left_out.actors[0].worker.name
    nodes = [node for node in resources.nodes if matches(node, left_out.selector)]
    sizes = sorted((node.memory for node in nodes if node.gpus or not left_out.gpus), reverse=True)
    others = sum(bundle.host_bytes for bundle in bundles) - left_out.host_bytes
    return PlacementError(
        f"worker '{worker}' fits nowhere: it needs {in_bytes(left_out.host_bytes)} of one node's "
        f"memory{f', and the other workers need {in_bytes(others)}' if others else ''}, but the "
        f"nodes that could take it have {', '.join(map(in_bytes, sizes[:8]))}; use "
        "`quantize: int8` or a smaller dtype, or add nodes and use `device_map: auto`",
        f"workers.{worker}",
    )


def _amount(cpus: int, gpus: int) -> str:
    return f"{cpus / WHOLE:g} CPUs" + (f" and {gpus / WHOLE:g} GPUs" if gpus else "")


def _labels_on_offer(bundle: BundleRequest, resources: Resources) -> str:
    for label, value in bundle.selector.items():
        offered = sorted({node.labels[label] for node in resources.nodes if label in node.labels})
        if value not in offered:
            has = f"only {label}={', '.join(offered[:8])}" if offered else f"no label {label}"
            hint = did_you_mean(value, offered) or "; add such a node, or ask for another"
            return f"the cluster has {has}{hint}"
    return "no one node of the cluster has them all; add such a node, or ask for fewer"
