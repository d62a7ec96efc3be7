"""The small types that a spec is made of, each with the spellings that people use for it."""

import contextlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter

from hetero.errors import did_you_mean

AUTO = "auto"
HOST = "host"
"""In a device map: on the CPU, but in the process of the module around it."""

FLOATING_DTYPES = ("float16", "bfloat16", "float32", "float64")
INPUT_DTYPES = (
    *FLOATING_DTYPES,
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bool", "complex64", "complex128", "string", "bytes", "messages"),
)
_DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "double": "float64",
    "fp64": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "str": "string",
}
_NAME = re.compile(r"\w[\w-]{0,99}")
_SIZE = re.compile(r"\d+(\.\d+)?(e\+\d+|\s*([kmgtp]i?)?b)?", re.IGNORECASE)
_DEVICE = re.compile(r"cpu(?::0)?|(?:cuda|gpu)(?::([0-9]{1,6}))?")
_MOST_PATTERNS = 100  # each is tried on every submodule
_FURTHER_CPU = re.compile(r"cpu:[1-9][0-9]{0,2}")


def source_of(reference: str) -> str:
    """The input or module that a reference such as `lstm.1.0` starts from."""
    return reference.partition(".")[0]


def path_of(reference: str) -> list[str]:
    """The positions and keys that a reference picks, after its name."""
    return reference.split(".")[1:]


def canonical_dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def canonical_device(text: str) -> str | None:
    """`cpu`, `cuda` or `cuda:N` with N above 0, or None if the text names no device."""
    match = _DEVICE.fullmatch(text.strip().lower())
    if not match:
        return None
    if match[0].startswith("cpu"):
        return "cpu"
    return f"cuda:{index}" if (index := int(match[1] or 0)) else "cuda"


def canonical_place(text: str) -> str | None:
    """A device map's value: a device, `host`, or `cpu:N`, which is a further CPU worker."""
    place = text.strip().lower()
    return place if place == HOST or _FURTHER_CPU.fullmatch(place) else canonical_device(place)


def device_of_place(place: str) -> str:
    return "cpu" if place == HOST or place.startswith("cpu") else place


def checked_place(text: str) -> str:
    if place := canonical_place(text):
        return place
    hint = did_you_mean(text, ["cpu", "cuda", HOST]) or "; use cpu, cuda, cuda:N or host"
    raise ValueError(f"{text!r:.60} is not a device{hint}")


def _map_or_auto(value: Any) -> Any:
    """By itself, the union would report one fault once for each of its members."""
    if not isinstance(value, str):
        places = _PLACES.validate_python(value)
        if (count := sum("*" in key for key in places)) > _MOST_PATTERNS:
            raise ValueError(f"{count:,} keys have a *; give at most {_MOST_PATTERNS}")
        return places
    if lowered(value) != AUTO:
        raise ValueError(f"expected auto, or a map such as {{encoder: cuda}}, not {value!r:.60}")
    return AUTO


def _device(text: str) -> str:
    if device := canonical_device(text):
        return device
    hint = did_you_mean(text, ["cpu", "cuda"]) or "; use cpu, cuda or cuda:N"
    raise ValueError(f"{text!r:.60} is not a device{hint}")


def _device_or_auto(text: str) -> str:
    if text.strip().lower() == AUTO:
        return AUTO
    if device := canonical_device(text):
        return device
    hint = did_you_mean(text, ["cpu", "cuda", AUTO]) or "; use cpu, cuda, cuda:N or auto"
    raise ValueError(f"{text!r:.60} is not a device{hint}")


def auto_worker(module: str) -> str:
    """It stands for the worker of whichever device is chosen for this module."""
    return f"{AUTO}:{module}"


def is_auto_worker(name: str) -> bool:
    return name.startswith(f"{AUTO}:")


def memory_limits(limits: Any) -> dict[str, int]:
    """Bytes by device, from such as {"cuda": "20GiB", 1: 8e9}."""
    if not isinstance(limits, Mapping):
        raise ValueError(f"expected sizes by device, such as {{cuda: 20GiB}}, not {limits!r:.60}")
    sizes = {}
    for key, size in limits.items():
        if (device := _device(str(_spell_gpu_number(key)))) in sizes:
            raise ValueError(f"{device} is named twice; keep one of the two")
        sizes[device] = _size(size)
    return sizes


def _size(value: Any) -> int:
    if type(value) in (int, float, str) and _SIZE.fullmatch(text := str(value).strip()):
        with contextlib.suppress(ValueError, OverflowError):
            size = int(
                value if type(value) is float else TypeAdapter(ByteSize).validate_python(text)
            )
            if size < 2**63:
                return size
    raise ValueError(f"{value!r:.60} is not a size; write bytes, or such as 512MiB or 20GB")


def _dtype_among(choices: tuple[str, ...], kind: str) -> AfterValidator:
    def check(text: str) -> str:
        if (name := canonical_dtype(text)) in choices:
            return name
        hint = "" if name in INPUT_DTYPES else did_you_mean(name, choices)
        hint = hint or f"; use one of {', '.join(choices)}"
        raise ValueError(f"{text!r:.60} is not {kind}{hint}")

    return AfterValidator(check)


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(f"{text!r:.60} is not a name; use up to 100 letters, digits, '_' and '-'")
    return text


def _worker_name(text: str) -> str:
    """A worker is named like anything else, or after its device."""
    if is_auto_worker(text):
        return auto_worker(_name(text.partition(":")[2]))
    return checked_place(text) if ":" in text else _name(text)


def _type_name(text: str) -> str:
    """`torch.nn.Linear` is `Linear`, and `torch.optim.Adam` is `Adam`."""
    homes = r"(torch\.)?(nn|optim|(optim\.)?lr_scheduler)|torchmetrics(\.\w+)?"
    return re.sub(rf"^({homes})\.(?=\w+$)", "", text.strip())


def _reference(text: str) -> str:
    if not (all(text.split(".")) and text.isprintable()):
        raise ValueError(f"{text!r:.60} is not a reference; write name, name.0 or name.key")
    return text


def _quantity(amount: float) -> float:
    """Ray counts in ten-thousandths, and shares out only a single CPU or GPU."""
    if amount > 1 and not amount.is_integer():
        raise ValueError(f"{amount:g} cannot be reserved; above 1, use a whole number")
    if 0 < amount < 0.0001:
        raise ValueError(f"{amount:g} cannot be reserved; use at least 0.0001")
    return amount


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _spell_torch_object(value: Any) -> Any:
    """A spec written in Python may hold a torch.dtype or a torch.device."""
    return str(value) if type(value).__module__ == "torch" else value


def _spell_gpu_number(value: Any) -> Any:
    return f"cuda:{value}" if type(value) is int else value


def listed(value: Any) -> Any:
    """A lone name stands for a list of one."""
    return [value] if isinstance(value, str) else value


def typed(value: Any) -> Any:
    """A lone name stands for a type with no args."""
    return {"type": value} if isinstance(value, str) else value


def _scalar(value: Any) -> Any:
    if not isinstance(value, int | float | str):
        raise ValueError(f"expected one number or text, not {value!r:.60}")
    return value


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(_name)]
WorkerName = Annotated[str, AfterValidator(_worker_name)]
TypeName = Annotated[str, Field(max_length=500), AfterValidator(_type_name)]
Reference = Annotated[str, AfterValidator(_reference)]
_TorchName = Annotated[str, BeforeValidator(_spell_torch_object)]
Device = Annotated[_TorchName, AfterValidator(_device)]
DeviceOrAuto = Annotated[_TorchName, AfterValidator(_device_or_auto)]
MemoryLimits = Annotated[dict[str, int], BeforeValidator(memory_limits)]
Place = Annotated[_TorchName, AfterValidator(checked_place), BeforeValidator(_spell_gpu_number)]
_PLACES = TypeAdapter(dict[str, Place], config=ConfigDict(coerce_numbers_to_str=True))
DeviceMap = Annotated[dict[str, Place] | Literal["auto"], BeforeValidator(_map_or_auto)]
FloatingDtype = Annotated[_TorchName, _dtype_among(FLOATING_DTYPES, "a floating type")]
InputDtype = Annotated[_TorchName, _dtype_among(INPUT_DTYPES, "a type of input")]
Missing = Annotated[bool | int | float | str, BeforeValidator(_scalar)]
Integer = Annotated[int, BeforeValidator(_not_a_flag)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Quantity = Annotated[
    float, Field(ge=0, le=100_000), BeforeValidator(_not_a_flag), AfterValidator(_quantity)
]
