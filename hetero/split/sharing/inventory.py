"""The modules and weights that one worker holds, listed alike there and in the caller."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from hetero.split.sharing.pickling import SharedObjects
from hetero.worker.state.weights import Weights

Paths = tuple[str, ...]
"""The modules that one call runs: a single one, or the consecutive blocks of a loop."""


class Callee:
    """The modules that one call runs, with all their descendants as they were when they moved."""

    def __init__(
        self, paths: Paths, modules: dict[str, nn.Module], parameters: Iterable[nn.Parameter]
    ) -> None:
        self.paths = paths
        self.modules = modules
        self.parameters = list({id(weight): weight for weight in parameters}.values())
        self.label = f"module '{paths[0]}'" if paths[0] else "the remote module"
        self._buffer_tables = [module._buffers for module in modules.values()]

    def has_buffers(self) -> bool:
        return any(self._buffer_tables)


class Inventory:
    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.roots = roots
        self.modules = {
            path: module
            for prefix, root in roots.items()
            for path, module in root.named_modules(prefix=prefix)
        }
        self.paths = {id(module): path for path, module in reversed(self.modules.items())}
        self.parameters = Weights(roots).parameters()
        self.buffers = Weights(roots).buffers()
        self.weights: dict[str, Tensor] = {**self.parameters, **self.buffers}
        self.shared = SharedObjects([*self.modules.values(), *self.weights.values()])
        self._callees: dict[Paths, Callee] = {}
        for path, module in self.modules.items():
            family = {self.paths[id(member)]: member for member in module.modules()}
            self._callees[path,] = Callee((path,), family, module.parameters())

    def callee(self, paths: Paths) -> Callee:
        if paths not in self._callees:
            blocks = [self._callees[path,] for path in paths]
            modules = dict(item for block in blocks for item in block.modules.items())
            parameters = (weight for block in blocks for weight in block.parameters)
            self._callees[paths] = Callee(paths, modules, parameters)
        return self._callees[paths]
