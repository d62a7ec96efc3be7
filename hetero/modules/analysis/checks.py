"""The faults in a spec that show on the meta device. Where in doubt, these stay silent."""

import inspect
from collections.abc import Mapping

from torch import Tensor, nn

from hetero.adapters.types import dtype_name
from hetero.compat import ConvBase, has_forward_pre_hooks
from hetero.errors import ModuleError, SpecError, summarize
from hetero.modules.analysis.probing import Probes
from hetero.modules.builtin import operations as builtin
from hetero.modules.calling import pick
from hetero.modules.construction.arguments import refusing_inputs
from hetero.modules.construction.catalogue import is_foreign, is_pretrained
from hetero.modules.hf.lora import check_adapter_arguments
from hetero.modules.hf.wiring import check_adapters_fit
from hetero.spec import ModuleSpec, PipelineSpec, source_of
from hetero.spec.fields import AUTO

_TAKE_THEIR_WEIGHTS_TYPE = (nn.Linear, ConvBase, nn.RNNBase, nn.RNNCellBase)
_READERS = {
    "string": ("text", "put an hf.Tokenizer in between, or a Hash for ids"),
    "bytes": ("files", "put an hf.Processor in between"),
    "messages": ("conversations", "give it to an hf.Chat first"),
}


def check_wiring(spec: PipelineSpec, modules: Mapping[str, nn.Module], probes: Probes) -> None:
    """Raises for the first fault in running order, since later ones may only follow from it."""
    lists = list_values(spec)
    for module in spec.modules:
        field = f"modules.{module.name}.inputs"
        for reference in module.references:
            _check_pick(reference, field, modules, probes)
            if reference in lists and not _may_take(module, lists[reference]):
                what, fix = _READERS[lists[reference]]
                raise SpecError.at(
                    field, f"{module.type} cannot take '{reference}', which is {what}; {fix}"
                )
            if module.type == "hf.Chat" and reference in spec.inputs:
                _check_is_messages(reference, spec)
        if module.type in ("hf.Model", "hf.Generate"):
            _check_adapters(module)
        if module.name in modules:
            _check_call_fits(module, modules[module.name])
            _check_dtype(module, modules[module.name], probes)
            _check_shapes(module, probes)
    for reference in spec.outputs:
        _check_pick(reference, "outputs", modules, probes)
    for reference in spec.loss:
        _check_pick(reference, "loss", modules, probes)
        _check_scalar(reference, probes)


def list_values(spec: PipelineSpec) -> dict[str, str]:
    """The values that are known to be lists, each with its dtype, such as "string"."""
    lists = {name: declared.dtype for name, declared in spec.inputs.items() if declared.is_list}
    for module in spec.modules:
        if module.type == "hf.Decode":
            lists[module.name] = "string"
        elif module.type == "Identity" and not lists.keys().isdisjoint(module.references[:1]):
            lists[module.name] = lists[module.references[0]]
    return lists


def check_weights_stay_on_one_worker(spec: PipelineSpec, modules: Mapping[str, nn.Module]) -> None:
    """Each actor builds its own modules, so a weight shared across two would silently be two."""
    owners: dict[int, tuple[ModuleSpec, str]] = {}
    for module in (module for module in spec.modules if module.name in modules):
        for key, weight in modules[module.name].named_parameters(module.name):
            owner, owner_key = owners.setdefault(id(weight), (module, key))
            if owner.worker != module.worker and AUTO not in (owner.device, module.device):
                raise SpecError.at(
                    f"modules.{module.name}.worker",
                    f"'{owner_key}' on worker '{owner.worker}' and '{key}' on worker "
                    f"'{module.worker}' are one shared weight; put both modules on one worker",
                )


def check_shards(spec: PipelineSpec) -> None:
    for table in (module for module in spec.modules if module.shards > 1):
        field, rows = f"modules.{table.name}.shards", table.args["num_embeddings"]
        if table.shards > rows:
            raise SpecError.at(
                field, f"{rows} rows cannot fill {table.shards} shards; ask for fewer"
            )
        if "_weight" in table.args:
            raise SpecError.at(field, "shards take no `_weight`; give the spec a `weights` file")


def _may_take(module: ModuleSpec, dtype: str) -> bool:
    if module.type == "Identity" or is_foreign(module.type):
        return True
    if dtype == "messages":
        return module.type == "hf.Chat"
    return module.type == "Hash" or is_pretrained(module.type)


def _check_adapters(module: ModuleSpec) -> None:
    lora, adapter, submodule = map(module.args.get, ("lora", "adapter", "submodule"))
    try:
        check_adapter_arguments(lora, adapter, submodule)
    except SpecError as error:
        raise SpecError.at(f"modules.{module.name}.args", str(error)) from None
    check_adapters_fit(module, lora and lora.get("target_parameters"))


def _check_is_messages(name: str, spec: PipelineSpec) -> None:
    if (dtype := spec.inputs[name].dtype) != "messages":
        raise SpecError.at(
            f"inputs.{name}.dtype", f"hf.Chat takes conversations, not {dtype}; write messages"
        )


def _check_pick(
    reference: str, field: str, modules: Mapping[str, nn.Module], probes: Probes
) -> None:
    source = source_of(reference)
    value = probes.large.values.get(source)
    # How many pieces a Split gives may depend on a free size.
    may_grow = isinstance(modules.get(source), builtin.Split) and not probes.is_fixed(source)
    if value is not None and not may_grow:
        try:
            pick(value, reference)
        except ModuleError as error:
            raise SpecError.at(field, str(error)) from None


def _check_call_fits(spec: ModuleSpec, module: nn.Module) -> None:
    if has_forward_pre_hooks(module) or type(module).__call__ is not nn.Module.__call__:
        return  # Something stands between the call and forward.
    try:
        signature = inspect.signature(module.forward, follow_wrapped=False)
    except ValueError:  # A compiled forward has no signature.
        return
    with refusing_inputs(spec, signature):
        signature.bind(*spec.positional_inputs, **spec.named_inputs)


def _check_dtype(spec: ModuleSpec, module: nn.Module, probes: Probes) -> None:
    """The meta device multiplies matrices of any two types; real devices do not."""
    if is_foreign(spec.type) or not isinstance(module, _TAKE_THEIR_WEIGHTS_TYPE):
        return
    value = probes.small.value(spec.references[0])
    own = next(module.parameters()).dtype
    if not isinstance(value, Tensor) or value.dtype is own:
        return
    if not (spec.cast_in and value.is_floating_point()):
        fix = "drop `cast_in: false`" if value.is_floating_point() else "put a Cast in between"
        raise SpecError.at(
            f"modules.{spec.name}.inputs",
            f"{spec.type} computes in {dtype_name(own)}, so it cannot take "
            f"{_describe(spec.references[0], probes)}; {fix}",
        )


def _check_shapes(spec: ModuleSpec, probes: Probes) -> None:
    error = probes.certain_failure(spec)
    if error is None:
        return
    given = " and ".join(_describe(reference, probes) for reference in spec.references)
    args = ", ".join(f"{key}={value}" for key, value in spec.args.items())
    tuples = [reference for reference in spec.references if probes.shape(reference) is None]
    if tuples:
        cause = f"; pick a tensor from it, such as '{tuples[0]}.0'"
    else:
        cause = (
            f" ({probes.without_made_up_sizes(summarize(error)):.300}); correct its args or inputs"
        )
    raise SpecError.at(
        f"modules.{spec.name}", f"{spec.type}({args:.200}) cannot take {given}{cause}"
    )


def _check_scalar(reference: str, probes: Probes) -> None:
    shape = probes.shape(reference)
    is_tuple = isinstance(probes.small.value(reference), tuple)
    if is_tuple or (shape is not None and set(shape) - {1}):
        raise SpecError.at(
            f"loss.{reference}",
            f"{_describe(reference, probes)} is not a scalar; "
            "name a module that reduces to one number, such as MSELoss or L1Cost",
        )


def _describe(reference: str, probes: Probes) -> str:
    shape = probes.shape(reference)
    if shape is None:
        return f"'{reference}' (a tuple)"
    return (
        f"'{reference}' ({dtype_name(probes.small.value(reference).dtype)} of shape {list(shape)})"
    )
