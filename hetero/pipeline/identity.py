"""What "the same work" means, for jobs, checkpoints, the state folder and replaced workers.

An identity is a set of digests, each under a kind such as `loss`, or a kind and a name such as
`code:encoder`. Two identities are compared where both have an entry. So a spec without a loss may
load any checkpoint of its modules, and stored data that has no identity opens under any.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from hetero.errors import OtherModelError
from hetero.modules import is_foreign, is_pretrained
from hetero.modules.construction.sources import digest_of_code
from hetero.modules.training.optimizers import describe_optimizers
from hetero.spec import PipelineSpec, source_of
from hetero.storage.packing import pack
from hetero.storage.state_dicts import TensorInfo

Identity = dict[str, str]

VERSION = "1"

PRETRAINED = ("pretrained", "base", "adapter")
"""The files that `hf.*` modules are built from."""
MODEL = ("module", "input", "dtype", "loss", "optimizer", "shapes", *PRETRAINED)
"""If any of these differs, the weights are another model's."""
CODE = ("code", "built", "arithmetic")
"""If these differ, the weights still fit, but what was computed cannot be computed again."""
START = ("seed", "start")
"""Where training began."""

_NAMES = {
    "module": "the type, args or inputs of module '{}'",
    "input": "input '{}'",
    "columns": "the columns of input '{}'",
    "dtype": "the spec's dtype",
    "loss": "the loss",
    "optimizer": "the optimizer's class",
    "outputs": "the spec's outputs",
    "shapes": "the names or shapes of the weights of module '{}'",
    "pretrained": "the pretrained files of module '{}'",
    "base": "the pretrained weights under the adapters of module '{}'",
    "adapter": "the adapter that module '{}' begins with",
    "code": "the code of module '{}'",
    "built": "the buffers or attributes that module '{}' is built with",
    "arithmetic": "the autocast or quantize of module '{}'",
    "initial": "the weights that module '{}' is built with",
    "seed": "the seed",
    "start": "the initial weights",
    "weights": "the weights",
    "data": "the data",
    "partitions": "the names of the data's folders",
}
_OF_A_MODULE = {"type", "args", "inputs", "dtype", "cast_in", "cast_out"}
# Of a revision, its commit counts.
_WITHOUT_EFFECT = {"revision", "gradient_checkpointing", "max_seconds"}
_OF_AN_INPUT = {"dtype", "ragged", "missing", "classes"}


def identity_of_spec(spec: PipelineSpec) -> Identity:
    """What it computes. Where that runs, and how fast it learns, are no part of it."""
    fields: dict[str, Any] = {"dtype": spec.dtype, "outputs": spec.outputs, "seed": spec.seed}
    if spec.loss:
        fields["loss"] = spec.loss
    if spec.optimizer:
        fields["optimizer"] = describe_optimizers(spec)
    for name, declared in spec.inputs.items():
        fields[f"input:{name}"] = {key: getattr(declared, key) for key in _OF_AN_INPUT}
        fields[f"columns:{name}"] = declared.columns, declared.separator, declared.shape
    for module in spec.modules:
        own = fields[f"module:{module.name}"] = {k: getattr(module, k) for k in _OF_A_MODULE}
        if module.function:  # only then, so that the digests of types stay as they were stored
            own["function"] = module.function
        if is_pretrained(module.type):
            own["args"] = {k: v for k, v in module.args.items() if k not in _WITHOUT_EFFECT}
        if any(arithmetic := (spec.autocast_of(module), module.quantize)):
            fields[f"arithmetic:{module.name}"] = arithmetic
    return {"version": VERSION} | {key: digest(value) for key, value in fields.items()}


def identity_of_code(spec: PipelineSpec, among: Collection[str] | None = None) -> Identity:
    """As this process finds it."""
    own = [
        module
        for module in spec.modules
        if is_foreign(module.type) and (among is None or module.name in among)
    ]
    by_type = {kind: digest_of_code(kind) for kind in {module.type for module in own}}
    return {f"code:{module.name}": found for module in own if (found := by_type[module.type])}


def bases_in(identity: Mapping[str, str]) -> Identity:
    """A file of adapters holds these among its metadata, since it is nothing without its bases."""
    return {key: value for key, value in identity.items() if key.startswith("base:")}


def check_same_bases(saved: Mapping[str, str], own: Mapping[str, str], origin: object) -> None:
    for key, base in bases_in(own).items():
        if saved.get(key, base) != base:
            raise OtherModelError(
                f"{origin} holds adapters of another base than module '{key.partition(':')[2]}' "
                "has; give it the `name` and the `revision` that they were trained on"
            )


def identity_of_shapes(weights: Mapping[str, TensorInfo]) -> Identity:
    shapes: dict[str, dict[str, Any]] = {}
    for name, (_, shape) in weights.items():
        shapes.setdefault(source_of(name), {})[name] = shape
    return {f"shapes:{name}": digest(own) for name, own in shapes.items()}


def differences(
    old: Mapping[str, str], new: Mapping[str, str], kinds: Iterable[str], among: Collection[str]
) -> str | None:
    """In words: those of these kinds, for the modules and inputs `among`. None if there is none."""
    found, old, new = [], _with_plain_arithmetic(old), _with_plain_arithmetic(new)
    for kind in kinds:
        for key in sorted(old.keys() & new.keys()):
            own_kind, _, name = key.partition(":")
            if own_kind == kind and old[key] != new[key] and (not name or name in among):
                found.append(_NAMES[kind].format(name))
    return ", and ".join(found[:2]) or None


def _with_plain_arithmetic(identity: Mapping[str, str]) -> Identity:
    """A module that has no entry for it uses neither `autocast` nor `quantize`."""
    names = [key.removeprefix("module:") for key in identity if key.startswith("module:")]
    return {f"arithmetic:{name}": "" for name in names} | dict(identity)


def differences_of_models(
    old: Mapping[str, str], new: Mapping[str, str], spec: PipelineSpec, kinds: Iterable[str]
) -> str | None:
    """In all that leads to a weight or to the loss of `spec`, which is that of the `new`."""
    holders = [
        {k.partition(":")[2] for k in identity if k.startswith("shapes:")}
        for identity in (old, new)
    ]
    among = spec.needed([*spec.loss, *holders[0], *holders[1]])
    if "shapes" in kinds and all(holders):
        old, new = (
            {f"shapes:{name}": "" for name in among} | dict(identity) for identity in (old, new)
        )
    return differences(old, new, kinds, among)


def pinned(spec: PipelineSpec, identity: Mapping[str, str], always: bool = False) -> PipelineSpec:
    """With each hub name at the commit that it had. Unless `always`, a `revision` stands."""
    own, modules = identity_of_spec(spec), []
    for module in spec.modules:
        kind, _, commit = identity.get(f"pretrained:{module.name}", "").partition(" ")
        key = f"module:{module.name}"
        is_open = always or module.args.get("revision") is None
        if kind == "commit" and is_open and identity.get(key) == own[key]:
            module = module.model_copy(update={"args": module.args | {"revision": commit}})
        modules.append(module)
    return spec.model_copy(update={"modules": modules})


def digest(value: Any) -> str:
    """A spec that was made in Python may hold any object."""
    return hashlib.sha256(json.dumps(_plain(value), sort_keys=True).encode()).hexdigest()[:32]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)  # a client's JSON may write 1.0 as 1
    if value is None or isinstance(value, str | int | float):
        return value
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return [name, hashlib.sha256(pack(value, ()).data).hexdigest()]
