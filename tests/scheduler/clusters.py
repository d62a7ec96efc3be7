from hetero.scheduler.plan import Node, Resources


def node(name, cpus=8, gpus=0, free_gpus=None, **labels):
    if "accelerator" in labels:
        labels["ray.io/accelerator-type"] = labels.pop("accelerator")
    return Node(name, cpus, gpus, cpus, gpus if free_gpus is None else free_gpus, labels=labels)


def cluster(*nodes):
    """The caller is on the first node."""
    return Resources(nodes, caller_node=nodes[0].id)


LAPTOP = cluster(node("laptop", cpus=2))
