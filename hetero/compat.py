"""The private names of torch that hetero uses.

Any release of torch may change these, and so pyproject.toml bounds its version. To raise the bound,
run the tests against the new release, above all tests/test_compat.py and tests/split. `nn.Module`'s
own `_parameters`, `_buffers`, `_modules` and `_apply` are used where they are needed.
"""

import logging
from collections.abc import Callable
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Modules.

BatchNormBase = nn.modules.batchnorm._BatchNorm
ConvBase = nn.modules.conv._ConvNd
DropoutBase = nn.modules.dropout._DropoutNd
IncompatibleKeys = nn.modules.module._IncompatibleKeys  # what `load_state_dict` returns
LossBase = nn.modules.loss._Loss
NormBase = nn.modules.batchnorm._NormBase  # of the batch norms and the instance norms


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
call_hooks_of = attrgetter(*_CALL_HOOKS)
"""A module's tables of the hooks that a call of it runs."""


def has_global_hooks() -> bool:
    return any(_global_hooks(nn.modules.module))


_global_hooks = attrgetter(*[f"_global{table}" for table in _CALL_HOOKS])


def caches_parametrizations() -> bool:
    """Within `parametrize.cached()`."""
    return bool(nn.utils.parametrize._cache_enabled)


# Tensors.


def storage_id(tensor: Tensor) -> int:
    """The same for all views of one storage, as long as that lives."""
    return tensor.untyped_storage()._cdata


def count_storage_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def version_of(tensor: Tensor) -> int:
    """Rises with each change in place. Tensors made in inference mode do not count them."""
    with as_plain_tensors():
        return 0 if tensor.is_inference() else tensor._version


def hooks_of(tensor: Tensor) -> Any:
    """The table that `register_hook` fills, or None if it never has."""
    return tensor._backward_hooks


def accumulation_hooks_of(tensor: Tensor) -> Any:
    """Likewise, for `register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks


def mark_uncoalesced(sparse: Tensor) -> Tensor:
    return sparse._coalesced_(False)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse COO tensor, which need not be coalesced."""
    return tensor._indices(), tensor._values()


def ragged_dim(jagged: Any) -> int:
    """The dimension in which a jagged tensor's rows differ in size."""
    return jagged._ragged_idx


def silence_jagged_warning() -> None:
    """In every process that makes a jagged tensor, torch warns of a call that it makes itself."""
    logging.getLogger("torch.fx._symbolic_trace").addFilter(
        lambda record: record.funcName != "is_fx_tracing_warning"
    )


# Tensor subclasses.

as_plain_tensors = torch._C.DisableTorchFunctionSubclass
"""A context in which no subclass's `__torch_function__` is called."""
undispatched = torch._C._DisableTorchDispatch
"""Likewise for `__torch_dispatch__`."""
no_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass
can_take_data_of = torch._has_compatible_shallow_copy_type
DATA_PROPERTY: Any = vars(torch._C.TensorBase)["data"]
_library = torch.library.Library("aten", "IMPL")


def before_set_as_data(prepare: Callable[[Tensor], None]) -> None:
    """`other.data = tensor` runs one operator, which never gets as far as `__torch_dispatch__`.

    From now on, `prepare` sees the tensor first, if either is of a subclass that has that method.
    """

    def check(target: Tensor, source: Tensor) -> bool:
        prepare(source)
        operator = torch.ops.aten._has_compatible_shallow_copy_type.default
        return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, target, source)

    _library.impl("_has_compatible_shallow_copy_type", check, "PythonTLSSnapshot")


# Autograd.

outside_transforms = torch._C._DisableFuncTorch
"""A context in which no `torch.func` transform wraps new tensors."""
will_execute = torch._C._will_engine_execute_node
"""Whether the backward that is under way goes through a node."""
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def after_backward(callback: Callable[[], None]) -> None:
    """At the end of the one that is under way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def age_rank(node: Any) -> int:
    """A node that a thread made later has a higher one."""
    return node._sequence_nr()


def transform_of(tensor: Tensor) -> str | None:
    """What keeps a part of this tensor beside its values, in the words of its user."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "a torch.func transform"
    if torch._C._functorch.is_legacy_batchedtensor(tensor):
        return "is_grads_batched=True or vectorize=True"
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        return "forward-mode differentiation"
    return None


# Settings.

get_fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter

# Process groups.


def gloo_options(host: str, timeout: timedelta) -> Any:
    """For a group that listens at this address alone, whatever the host's name stands for."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(host, lazy_init=False)], timeout
    return options


# Operators.

int8_weight_mm = torch._weight_int8pack_mm
int_mm = torch._int_mm


def is_int_mm_fast() -> bool:
    """On the CPU. Without oneDNN and AVX-512's VNNI instructions, it is three plain loops."""
    return bool(torch.backends.mkldnn.enabled) and torch.cpu._is_vnni_supported()


def is_bfloat16_fast() -> bool:
    """On the CPU, for products of matrices. Without these instructions oneDNN emulates it."""
    return bool(torch.backends.mkldnn.enabled) and torch.cpu._is_avx512_bf16_supported()


below_autograd = torch._C._AutoDispatchBelowAutograd
"""A context in which an operator goes straight to its device's kernel."""


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that it changes in place, with lists of them flattened."""
    return [
        leaf
        for place, argument in enumerate(schema_of(operator).arguments)
        if argument.is_write
        for leaf in tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name))
    ]


class DispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` that does not import torch's compiler, which takes a second or two."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
