"""The sections of a spec. Each checks its own fields; `PipelineSpec` checks how they connect."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from hetero.errors import SpecError, did_you_mean
from hetero.spec.fields import (
    HOST,
    DeviceMap,
    DeviceOrAuto,
    FloatingDtype,
    InputDtype,
    Integer,
    Missing,
    Name,
    Number,
    Quantity,
    Reference,
    TypeName,
    WorkerName,
    listed,
    lowered,
    typed,
)

MAX_REPLICAS = 10_000
MAX_SHARDS = 1024

# The tags keep pydantic from reporting one fault once for each member of a union.
LIST_TAG, OTHER_TAG = "<list>", "<other>"
_BY_KIND = Discriminator(lambda value: LIST_TAG if isinstance(value, list | tuple) else OTHER_TAG)
Connections = Annotated[
    Annotated[list[Reference], Tag(LIST_TAG)] | Annotated[dict[str, Reference], Tag(OTHER_TAG)],
    _BY_KIND,
    BeforeValidator(listed),
]
Columns = Annotated[
    Annotated[list[str], Field(min_length=1), Tag(LIST_TAG)] | Annotated[str, Tag(OTHER_TAG)],
    _BY_KIND,
]


class Section(BaseModel):
    """A map of known fields, in which an empty value means the default."""

    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, ser_json_inf_nan="constants"
    )

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, fields: Any) -> Any:
        if fields is None:
            return {}
        if not isinstance(fields, Mapping):
            return fields
        known = cls.model_fields
        for key in fields:
            if key not in known:
                hint = did_you_mean(str(key), known) or f"; the fields are {', '.join(known)}"
                raise UnknownField(str(key), hint)
        return {key: value for key, value in fields.items() if value is not None}


class UnknownField(ValueError):
    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"there is no such field{hint}")
        self.key = key


class InputSpec(Section):
    """One input of the pipeline."""

    dtype: InputDtype = Field(
        "", description="A torch type, string, bytes or messages. Default: the pipeline's."
    )
    shape: list[Annotated[Integer, Field(ge=-1, lt=2**63)]] | None = Field(
        None, max_length=64, description="-1 is any size."
    )
    columns: Columns | None = Field(None, description="CSV columns: a list, or 'first:last'.")
    ragged: bool = Field(False, description="Each row is a list of its own length.")
    separator: str | None = Field(None, min_length=1, description="Between a cell's items.")
    missing: Missing | None = Field(None, description="The value of an empty cell or a null.")
    classes: list[str] | None = Field(
        None, min_length=1, description="Labels, each of which is read as its position."
    )

    @property
    def is_list(self) -> bool:
        """Whether a module gets a list, of texts, files or conversations, rather than a tensor."""
        return self.dtype in ("string", "bytes", "messages")

    @property
    def _item(self) -> str:
        return {"string": "text", "bytes": "file", "messages": "conversation"}[self.dtype]

    @property
    def is_written_as_text(self) -> bool:
        """Whether a table's cell is a text: a string, a path, a label or a row's items."""
        return self.is_list or self.ragged or self.classes is not None

    @model_validator(mode="after")
    def _check_texts_are_a_flat_batch(self) -> "InputSpec":
        is_flat = self.is_list and not self.ragged and self.classes is None
        if is_flat and self.shape is not None and self.shape[1:] not in ([], [1]):
            raise ValueError(
                f"a {self.dtype} input holds one {self._item} a row, not {self.shape}; use [-1]"
            )
        return self

    @model_validator(mode="after")
    def _check_features(self) -> "InputSpec":
        has_features = self.ragged or self.classes or self.missing is not None
        if self.dtype in ("bytes", "messages") and has_features:
            raise ValueError(
                f"a {self.dtype} input holds one {self._item} a row; "
                "drop ragged, classes and missing"
            )
        if self.separator is not None and not self.ragged:
            raise ValueError("a separator divides a row's items; add `ragged: true`, or drop it")
        if self.ragged and self.shape is not None and set(self.shape[:2]) != {-1}:
            raise ValueError(f"a ragged input has rows of any length, not {self.shape}; use [-1]")
        for label, count in Counter(self.classes or ()).most_common(1):
            if count > 1:
                raise ValueError(f"the class {label!r:.60} is repeated; list it once")
        return self


class ModuleOptimizerSpec(Section):
    """A torch.optim class and its keywords."""

    type: TypeName
    args: dict[str, Any] = Field(default_factory=dict)


class _Connected:
    """A section with `inputs`, which it takes either by position or by keyword."""

    if TYPE_CHECKING:  # pydantic would make it each section's first field
        inputs: Connections

    @property
    def references(self) -> tuple[str, ...]:
        return tuple(self.inputs.values() if isinstance(self.inputs, dict) else self.inputs)

    @property
    def positional_inputs(self) -> list[str]:
        return [] if isinstance(self.inputs, dict) else self.inputs

    @property
    def named_inputs(self) -> dict[str, str]:
        return self.inputs if isinstance(self.inputs, dict) else {}


AutocastDtype = Annotated[Literal["bfloat16", "float16"], BeforeValidator(lowered)]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


class ModuleSpec(Section, _Connected):
    """One module. Within a `PipelineSpec`, `inputs`, `device` and `worker` are filled in.

    A `function` is its `type` too.
    """

    name: Name
    type: TypeName = Field(
        default_factory=str, description="A torch.nn class, a built-in or module:Name."
    )
    function: TypeName | None = Field(
        None, description="In place of a type: module:name, a plain function of the inputs."
    )
    args: dict[str, Any] = Field(
        default_factory=dict, description="The constructor's keywords, or the function's."
    )
    inputs: Connections = Field(
        default_factory=list, description="Default: the module before, or the only input."
    )
    device: DeviceOrAuto = Field(
        "", description="cpu, cuda, cuda:N or auto. Default: its first input's."
    )
    worker: WorkerName = Field("", description="The actor that holds it. Default: by device.")
    dtype: FloatingDtype | None = None
    autocast: AutocastDtype | None = Field(
        None, description="Compute under torch.autocast, with the weights in their own type."
    )
    compile: bool | CompileMode = Field(False, description="torch.compile, in one of its modes.")
    quantize: Annotated[Literal["int8"] | None, BeforeValidator(lowered)] = Field(
        None, description="Hold Linear and expert weights that are not trained in 8 bits."
    )
    cast_in: bool = True
    cast_out: bool | None = None
    frozen: bool = False
    reduction: Annotated[Literal["mean", "sum"] | None, BeforeValidator(lowered)] = Field(
        None, description="How a loss reduces over rows, where the module does not say."
    )
    optimizer: Annotated[ModuleOptimizerSpec | None, BeforeValidator(typed)] = Field(
        None, description="For this module's weights, in place of the pipeline's."
    )
    shards: Integer = Field(
        1, ge=1, le=MAX_SHARDS, description="The CPU workers that share a table's rows."
    )
    device_map: DeviceMap | None = Field(
        None, description="Submodules, by name or pattern, each with a device or host. Or auto."
    )
    overlap: bool = Field(
        False,
        description="With a device_map: the model keeps no batch's values outside its forward's "
        "own variables, so batches may overlap.",
    )

    @model_validator(mode="after")
    def _take_function_as_type(self) -> "ModuleSpec":
        field = self.type_field
        if self.function is None:
            if not self.type:
                raise SpecError.at(field, "this field is required; add it, or a function")
        elif ":" not in self.function:
            raise SpecError.at(
                field, f"{self.function!r:.60} has no colon; write package.module:name"
            )
        elif self.type not in ("", self.function):
            raise SpecError.at(field, "this stands in place of a type; drop one of the two")
        self.type = self.function or self.type
        return self

    @model_validator(mode="after")
    def _check_overlap_has_parts(self) -> "ModuleSpec":
        if self.overlap and not self.device_map:
            raise ValueError("overlap is for the parts of a device_map; add one, or drop overlap")
        return self

    @property
    def type_field(self) -> str:
        """Where its `type` was written."""
        return f"modules.{self.name}.{'type' if self.function is None else 'function'}"

    @property
    def places(self) -> dict[str, str]:
        """Its `device_map`, which is empty for as long as it is still to be chosen."""
        return self.device_map if isinstance(self.device_map, dict) else {}

    @property
    def part_workers(self) -> dict[str, str]:
        """By their place in its `device_map`: the workers that hold its parts."""
        return {place: f"{self.name}/{place}" for place in self.places.values() if place != HOST}

    @property
    def is_table(self) -> bool:
        return self.type in ("Embedding", "EmbeddingBag")

    @property
    def casts_out(self) -> bool:
        """A module of the pipeline's type has nothing to undo, so a Cast's result is left alone."""
        if self.cast_out is not None:
            return self.cast_out
        return self.cast_in and self.dtype is not None


class WorkerSpec(Section):
    """What one worker reserves, and where it may run."""

    cpus: Quantity | None = None
    gpus: Quantity | None = None
    replicas: Integer = Field(1, ge=1, le=MAX_REPLICAS)
    accelerator: str | None = Field(None, description="Ray's accelerator type, such as H100.")
    labels: dict[str, str] = Field(default_factory=dict, description="Labels its node must have.")

    @field_validator("labels", mode="before")
    @classmethod
    def _spell_flags(cls, labels: Any) -> Any:
        """Ray's labels are text, but YAML reads `spot: true` as a flag."""
        if not isinstance(labels, Mapping):
            return labels
        return {
            key: str(value).lower() if isinstance(value, bool) else value
            for key, value in labels.items()
        }


class ScheduleSpec(Section):
    """A torch.optim.lr_scheduler class and its keywords. Without one the rate stays constant."""

    type: TypeName | None = None
    args: dict[str, Any] = Field(default_factory=dict)
    warmup_steps: Integer = Field(0, ge=0, description="The rate rises linearly over these first.")


class OptimizerSpec(ModuleOptimizerSpec):
    """A torch.optim class and its keywords, and how all optimizers step."""

    schedule: Annotated[ScheduleSpec | None, BeforeValidator(typed)] = None
    clip_norm: Number | None = Field(None, gt=0)
    update_during_backward: bool = False
    allow_inexact_micro_batches: bool = Field(
        False, description="Cut a batch even where that changes the gradient, as for BatchNorm."
    )

    @model_validator(mode="after")
    def _check_clipping_has_gradients(self) -> "OptimizerSpec":
        if self.update_during_backward and self.clip_norm is not None:
            raise ValueError(
                "clip_norm needs every gradient at once, which update_during_backward does not "
                "keep; drop one of the two"
            )
        return self


class MetricSpec(Section, _Connected):
    """A torchmetrics class, its keywords, and the values that it takes."""

    type: TypeName
    args: dict[str, Any] = Field(default_factory=dict)
    inputs: Connections


class BatchingSpec(Section):
    """Requests may be merged, where that leaves each answer as it would be alone."""

    max_size: Integer = Field(32, ge=1, lt=2**63, description="The most rows in a merged batch.")
    max_wait_ms: Number = Field(2.0, ge=0, le=60_000)
