"""Compiles a module's `forward` in place, so that its class, hooks and weights' names all stay."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from hetero.adapters import map_tensors, tensors_in
from hetero.compat import version_of
from hetero.errors import ModuleError, SpecError, summarize
from hetero.modules.hf import Generate, Model
from hetero.spec import ModuleSpec
from hetero.worker.compiling import compat
from hetero.worker.compiling.lookups import INDEXING, guard_lookups
from hetero.worker.context import WorkerContext
from hetero.worker.rehearsal import NOT_COMPILED
from hetero.worker.state.dry_run import dry_run, undoing
from hetero.worker.state.weights import is_users

logger = logging.getLogger(__name__)

MOST_COMPILATIONS = 32  # of one forward
_MOST_FREEZINGS = 3  # weights that change more often stay inputs of their graph
_CUDA_GRAPHS = "triton.cudagraphs"


@dataclass(frozen=True)
class Compiler:
    """For one module of a spec, on one worker. `is_trained`: by the spec's optimizer."""

    spec: ModuleSpec
    context: WorkerContext
    is_trained: bool

    def compile(
        self,
        root: nn.Module,
        is_here: Callable[[nn.Module], bool] = lambda module: True,
        fetch: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """The largest submodules that lie wholly here. `fetch` gives an argument its data."""
        if not (self.context.is_on_gpu or compat.has_cpp_compiler()):
            raise SpecError.at(
                f"modules.{self.spec.name}.compile",
                f"module '{self.spec.name}' needs a C++ compiler, and worker '{self.context.name}' "
                "finds none; install g++ there or name one in CXX, or remove `compile`",
            )
        if not self.context.is_in_process:
            _watch_once(self.context.tell_of_compiling)
        for module in filter(is_here, root.modules()):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                # No compiled graph gives a sparse gradient.
                vars(module)["forward"] = torch.compiler.disable(module.forward)
        for module in dict.fromkeys(_outermost(root, is_here)):
            _Forward(self, module, fetch).install()

    def refusal(self, cause: str, cure: str = "") -> ModuleError:
        name = self.spec.name
        return ModuleError(
            f"module '{name}' ({self.spec.type}) {NOT_COMPILED}: {cause}; "
            f"{cure}{', or ' if cure else ''}remove its `compile`",
            name,
        )


_watch_once = functools.cache(compat.watch_compiler)


def _outermost(module: nn.Module, is_here: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """An `hf.Model` looks at its inputs' values, and then calls the model that computes."""
    has_forward = getattr(module.forward, "__func__", None) is not nn.Module.forward
    if has_forward and not isinstance(module, Model) and all(map(is_here, module.modules())):
        yield module
        return
    for child in module.children():
        yield from _outermost(child, is_here)
    model: Any = module.model if isinstance(module, Generate) else None
    if model and model.config.is_encoder_decoder and all(map(is_here, model.modules())):
        yield model.get_encoder()  # which `generate` calls by itself


def _call(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


class _Graphs:
    """All that has been compiled of one forward, in one way. It is torch.compile's back end."""

    def __init__(self, compiler: Compiler, freezes: bool) -> None:
        mode = compiler.spec.compile
        self._settings = compat.compiler_settings(freezes)
        self.built = self.runs = self.compilations = 0
        self._is_on_gpu = compiler.context.is_on_gpu
        self._options = compat.options_of_mode(mode if isinstance(mode, str) else "default")
        # dynamo keeps graphs on the code object, and the sizes that it has seen by the code's name.
        self.code = _call.__code__.replace(co_name=f"call_{id(self)}")
        self._compiled = torch.compile(FunctionType(self.code, globals()), backend=self._build)

    def call(self, *arguments: Any) -> Any:
        tracing, shapes, lowering = self._settings
        with tracing, shapes, lowering:
            return self._compiled(*arguments)

    def _build(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if self.compilations >= MOST_COMPILATIONS:
            raise RuntimeError("too many compilations")
        guard_lookups(graph)
        # A replay would overwrite what an earlier micro-batch has saved for its backward.
        may_replay = self._is_on_gpu and not torch.is_grad_enabled()
        replays = may_replay and self._options.get(_CUDA_GRAPHS, False)
        options = self._options | {_CUDA_GRAPHS: replays, "fallback_random": True}
        compiled = compat.compile_graph(graph, inputs, options, () if self._is_on_gpu else INDEXING)
        self.built += 1

        def run(*values: Any) -> Any:
            self.runs += 1
            if not replays:
                return compiled(*values)
            compat.begin_cuda_graph()
            return map_tensors(Tensor.clone, compiled(*values), strict=False)

        return run


class _Forward:
    """On a CPU, inference folds the weights into its graphs, if no code of the user's has them."""

    def __init__(
        self, compiler: Compiler, module: nn.Module, fetch: Callable[[Tensor], Tensor] | None
    ) -> None:
        self._compiler = compiler
        self._module = module
        self._fetch = fetch
        self._eager = module.forward
        self._graphs = self._new_graphs(freezes=False)
        self._frozen: _Graphs | None = None
        self._weights = [*module.parameters(), *module.buffers()]
        self._versions: list[int] = []
        will_change = compiler.is_trained or any(map(is_users, module.modules()))
        may_freeze = self._weights and not (will_change or compiler.context.is_on_gpu)
        self._freezings_left = _MOST_FREEZINGS if may_freeze else -1
        self._has_warned = False

    def install(self) -> None:
        @functools.wraps(self._eager, updated=())  # transformers reads the signature
        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or undoing.get() is not None:
                return self._eager(*args, **kwargs)
            return self._run(args, kwargs)

        vars(self._module)["forward"] = forward

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._fetch is not None:
            args, kwargs = map_tensors(self._fetch, (args, kwargs), strict=False)
        tensors = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_nested]
        if tensors and not any(map(Tensor.numel, tensors)):  # there is nothing to compute
            return self._eager(*args, **kwargs)
        for tensor in tensors:  # a picture's size is taken for fixed, until a second one comes
            compat.mark_dynamic(tensor, list(range(tensor.ndim if tensor.ndim < 4 else 1)))
        graphs = self._choose_graphs()
        built, runs = graphs.built, graphs.runs
        try:
            result = graphs.call(self._eager, args, kwargs)
        except compat.CompilerError as error:
            refusal = self._refusal(graphs, error)
        except Exception as error:
            compat.keep_compiling_after(error)
            raise
        else:
            if graphs.runs == runs:
                self._note_no_graph(graphs)
            return result
        finally:
            graphs.compilations += graphs.built > built
        with dry_run([self._module], self._compiler.context.device, quiet=False):
            self._eager(*args, **kwargs)  # if the input is at fault, this says how
        raise refusal

    def _new_graphs(self, freezes: bool) -> _Graphs:
        graphs = _Graphs(self._compiler, freezes)
        weakref.finalize(self, compat.forget_graphs, graphs.code).atexit = False
        return graphs

    def _choose_graphs(self) -> _Graphs:
        if self._freezings_left < 0 or torch.is_grad_enabled() or self._module.training:
            return self._graphs
        versions = [self._compiler.context.optimizer_steps, *map(version_of, self._weights)]
        if versions != self._versions:
            if self._frozen is not None:
                compat.forget_graphs(self._frozen.code)
            self._versions, self._freezings_left = versions, self._freezings_left - 1
            self._frozen = self._new_graphs(True) if self._freezings_left >= 0 else None
        return self._frozen or self._graphs

    def _refusal(self, graphs: _Graphs, error: Exception) -> ModuleError:
        if graphs.compilations >= MOST_COMPILATIONS:
            return self._compiler.refusal(
                f"it has been compiled {MOST_COMPILATIONS} times, and this call needs another",
                "keep values that change in tensors (TORCH_LOGS=recompiles names them)",
            )
        return self._compiler.refusal(
            f"torch's compiler raised {summarize(error):.400}",
            "put that code under torch.compiler.disable",
        )

    def _note_no_graph(self, graphs: _Graphs) -> None:
        spec = self._compiler.spec
        if not (graphs.runs or spec.device_map):
            raise self._compiler.refusal("torch finds no arithmetic in it that it can trace")
        if (graphs.runs or self._weights) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "module '%s': a call of its %s ran uncompiled, as torch could trace none of it",
                *(spec.name, type(self._module).__name__),
            )
