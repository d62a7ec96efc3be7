"""What holds for every size that a -1 may take.

The spec is traced twice, with small and with large sizes in place of each -1. A dimension that
differs between the two is free. A module that fails for both is only known to be wrong if no
other size of a free dimension could suit it.
"""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from hetero.adapters import tensors_in
from hetero.compat import BatchNormBase
from hetero.kernels import L1Cost
from hetero.modules.analysis.families import BROADCASTING_LOSSES, ELEMENTWISE, is_reducing
from hetero.modules.analysis.tracing import made_up_shapes, trace_quietly
from hetero.modules.builtin import operations as builtin
from hetero.spec import ModuleSpec, PipelineSpec

# The rows, and any other free size. They have many divisors, so that most views go through.
_SMALL = 264, 96
_LARGE = 5040, 2016

_BROADCASTING = (builtin.Add, builtin.Mul, *BROADCASTING_LOSSES)
_ROW_BY_ROW_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss, nn.BCEWithLogitsLoss)
_ANY_SIZE = (
    *ELEMENTWISE,
    nn.Embedding,
    nn.Softmax,
    nn.LogSoftmax,
    nn.Flatten,
    builtin.Permute,
    L1Cost,
)

Shape = tuple[int, ...]


class Probes:
    def __init__(self, spec: PipelineSpec, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self.small = trace_quietly(spec, modules, made_up_shapes(spec, *_SMALL))
        self.large = trace_quietly(spec, modules, made_up_shapes(spec, *_LARGE))

    def shape(self, reference: str) -> Shape | None:
        """With -1 for each free dimension. None if it is no tensor, or cannot be told."""
        small, large = self.small.value(reference), self.large.value(reference)
        if not (isinstance(small, Tensor) and isinstance(large, Tensor)):
            return None
        return tuple(a if a == b else -1 for a, b in zip(small.shape, large.shape, strict=True))

    def sizes(self, reference: str) -> list[list[Shape]]:
        """For each of the two traces, the shapes of all the tensors in a value."""
        return [
            [tuple(tensor.shape) for tensor in tensors_in(trace.value(reference))]
            for trace in (self.small, self.large)
        ]

    def is_fixed(self, reference: str) -> bool:
        small, large = self.sizes(reference)
        return bool(small) and small == large

    def certain_failure(self, spec: ModuleSpec) -> Exception | None:
        """The error that this module would raise for any inputs of the declared shapes."""
        error = self.small.failures.get(spec.name)
        if error is None or spec.name not in self.large.failures or _is_limit_of_meta(error):
            return None
        return error if self._no_size_would_do(spec, self._modules[spec.name]) else None

    @staticmethod
    def without_made_up_sizes(message: str) -> str:
        """Torch's message, with N for the number of rows that the user never wrote."""
        return re.sub(rf"(?<!\d){_SMALL[0]}(?!\d)", "N", message)

    def _no_size_would_do(self, spec: ModuleSpec, module: nn.Module) -> bool:
        if all(map(self.is_fixed, spec.references)):
            return True
        shapes = [shape for shape in map(self.shape, spec.references) if shape is not None]
        if len(shapes) < len(spec.references):
            # It was handed a tuple, which no size mends if it takes one tensor.
            takes_one = is_reducing(module) or _sized_dimensions(module, 1) is not None
            return takes_one and len(spec.references) == 1
        free = [{dim for dim, size in enumerate(shape) if size == -1} for shape in shapes]
        if len(shapes) == 1:
            sized = _sized_dimensions(module, len(shapes[0]))
            return sized is not None and free[0].isdisjoint(sized)
        # With these, if any sizes work, then 1 in every free dimension does.
        if (
            isinstance(module, _BROADCASTING)
            or (isinstance(module, builtin.Concat) and all(dims == free[0] for dims in free))
            or (isinstance(module, _ROW_BY_ROW_LOSSES) and free == [{0}, {0}])
        ):
            return self._fails_for_ones(spec, module, shapes)
        return False

    def _fails_for_ones(self, spec: ModuleSpec, module: nn.Module, shapes: Sequence[Shape]) -> bool:
        values: list[Any] = [
            self.small.value(reference).new_empty([abs(size) for size in shape])
            for reference, shape in zip(spec.references, shapes, strict=True)
        ]
        try:
            with warnings.catch_warnings(action="ignore"):
                self.small.call(spec, module, values)
        except Exception as error:
            return not _is_limit_of_meta(error)
        return False


def _is_limit_of_meta(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or "meta" in str(error).lower()


def _sized_dimensions(module: nn.Module, rank: int) -> range | None:
    """The dimensions of its one input whose sizes matter to a module, or None if not known."""
    if isinstance(module, _ANY_SIZE):
        return range(0)
    if isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase | nn.TransformerEncoderLayer):
        return range(rank - 1, rank)
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return range(rank - len(module.normalized_shape), rank)
    if isinstance(module, BatchNormBase | nn.GroupNorm):
        return range(1, 2)
    if spatial := re.fullmatch(r"(?:Conv|ConvTranspose|\w+Pool)(\d)d", type(module).__name__):
        return range(rank - int(spatial[1]) - 1, rank)
    return None
