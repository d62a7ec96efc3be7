"""The private names of torch's compiler that hetero uses. See `hetero.compat`."""

import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import _dynamo, _inductor, fx
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, types
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch._inductor import cpp_builder, exc
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.experimental import _config as shape_config

CompilerError = _dynamo.exc.TorchDynamoException
mark_dynamic = _dynamo.maybe_mark_dynamic
options_of_mode = _inductor.list_mode_options

_NO_LIMIT = 1 << 30  # dynamo counts for all modules together, and at its limit stops compiling


def compiler_settings(freezes: bool) -> tuple[Any, Any, Any]:
    """Contexts for each call of a compiled function, since any may compile. Keep them."""
    return (
        _dynamo.config.patch(
            recompile_limit=_NO_LIMIT,
            accumulated_recompile_limit=_NO_LIMIT,
            suppress_errors=False,
            allow_unspec_int_on_nn_module=True,  # a counter compiles twice, not for each value
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # or such a block runs uncompiled
        ),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        inductor_config.patch(freezing=freezes),
    )


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any], uncompiled: Sequence[Any]
) -> Callable[..., Any]:
    """Its backward is compiled at once, and may run more than once.

    The `uncompiled` operators keep torch's own kernels.
    """
    from torch._inductor.compile_fx import compile_fx

    table = None
    if names := sorted(map(str, uncompiled)):
        options = options | {"post_grad_custom_post_pass": _OwnKernels(names)}
        table = _DecompositionsWithout(names)
    with autograd_config.patch(donated_buffer=False, force_non_lazy_backward_lowering=True):
        compiled: Any = compile_fx(graph, inputs, config_patches=options, decompositions=table)
    return compiled


class _DecompositionsWithout(dict[Any, Any]):
    """inductor's, but for those of the operators with these names."""

    def __init__(self, names: list[str]) -> None:
        from torch._inductor import lowering
        from torch._inductor.decomposition import decompositions

        self._names = names
        for op, decomposition in decompositions.items():
            if str(_packet_of(op)) not in names:
                self[op] = decomposition
            elif op not in lowering.lowerings:  # or it is refused, where the variable CI is set
                lowering.make_fallback(op, lowering.require_contiguous, override_decomp=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """The graph cache pickles it for a key, and is passed over if that fails, as for a dict."""
        return type(self), (self._names,)


class _OwnKernels(CustomGraphPass):
    """Not where one is a part of a larger operator, such as a loss."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __call__(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            origins = node.target, node.meta.get("original_aten", node.target)
            if all(str(_packet_of(origin)) in self._names for origin in origins):
                node.meta["should_fallback"] = True

    def uuid(self) -> Any:
        return self._names


def _packet_of(operator: Any) -> Any:
    return getattr(operator, "overloadpacket", None)


def has_cpp_compiler() -> bool:
    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False


def watch_compiler(tell: Callable[[bool], None]) -> None:
    """`tell` hears True whenever this process begins to compile, and False when it ends."""
    _dynamo.on_compile_start(lambda _: tell(True))
    _dynamo.on_compile_end(lambda _: tell(False))


def forget_graphs(code: CodeType) -> None:
    eval_frame.reset_code(code)


def keep_compiling_after(error: BaseException) -> None:
    """dynamo gives up for good on a function that raises while it is traced."""
    as_usual = types.FrameExecStrategy(types.FrameAction.DEFAULT, types.FrameAction.DEFAULT)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code in convert_frame.input_codes:
            eval_frame.set_code_exec_strategy(frame.f_code, as_usual)


def begin_cuda_graph() -> None:
    """Earlier replays' results may now be overwritten. torch prepares only its importing thread."""
    from torch._inductor.cudagraph_trees import local

    vars(local).setdefault("tree_manager_containers", {})
    vars(local).setdefault("tree_manager_locks", defaultdict(threading.Lock))
    torch.compiler.cudagraph_mark_step_begin()
