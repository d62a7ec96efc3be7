"""The casts that the adapter rule will make, as far as the spec alone can tell."""

from collections.abc import Iterable
from itertools import groupby

from hetero.spec import ModuleSpec, PipelineSpec, source_of
from hetero.spec.fields import FLOATING_DTYPES, canonical_dtype


class Casts:
    def __init__(self, spec: PipelineSpec) -> None:
        self._pipeline_dtype = spec.dtype
        # For each floating value, the type that it is made in and the type that it leaves in.
        self._types: dict[str, tuple[str, str]] = {
            name: (declared.dtype, declared.dtype)
            for name, declared in spec.inputs.items()
            if declared.dtype in FLOATING_DTYPES
        }
        for module in spec.modules:
            if (made := self._made_by(module)) in FLOATING_DTYPES:
                self._types[module.name] = (made, spec.dtype if module.casts_out else made)

    def describe(self, reference: str, consumers: Iterable[ModuleSpec | None]) -> str | None:
        """Like "float64 → float32", or None if nothing is cast. None stands for the caller."""
        types = self._types.get(source_of(reference))
        if types is None:
            return None
        routes = []
        for consumer in consumers:
            taken = [self._own_dtype(consumer)] if consumer and consumer.cast_in else []
            steps = [dtype for dtype, _ in groupby([*types, *taken])]
            if len(steps) > 1:
                routes.append(" → ".join(steps))
        return ", ".join(dict.fromkeys(routes)) or None

    def _own_dtype(self, module: ModuleSpec) -> str:
        return module.dtype or self._pipeline_dtype

    def _made_by(self, module: ModuleSpec) -> str:
        if module.type in ("hf.Tokenizer", "hf.Chat", "hf.Generate", "Hash"):
            return "int64"
        if module.type == "hf.Decode":
            return "string"
        if module.type == "Cast":
            return canonical_dtype(str(next(iter(module.args.values()), "")))
        dtype = self._own_dtype(module)
        if not module.cast_in and module.references:
            _, dtype = self._types.get(source_of(module.references[0]), (dtype, dtype))
        return "float32" if module.type == "L1Cost" and dtype.endswith("float16") else dtype
