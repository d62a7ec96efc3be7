"""`hf.Layer`: a module of a sentence-transformers model that follows its pooling."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from hetero.errors import SpecError, suggest
from hetero.modules.hf.loading import find_file, read_json

LAYERS = ("Dense", "LayerNorm", "Normalize")

_VECTORS = "sentence_embedding"


class Layer(nn.Module):
    """`path` is the module's folder, as the model's modules.json names it.

    Its weights have the names that they were saved under.
    """

    def __init__(self, name: str, path: str, revision: str | None = None) -> None:
        super().__init__()
        kinds = dict(listed_modules(name, revision) or ())
        paths = [own for own, kind in kinds.items() if kind in LAYERS]
        if path not in paths:
            hint = suggest(str(path), paths) if paths else "; it has none"
            raise SpecError(f"{path!r:.60} is not one of the model's further layers{hint}")
        self.kind = kinds[path]
        config = layer_config(name, revision, path, self.kind)
        if self.kind == "Dense":
            sizes = config["in_features"], config["out_features"]
            self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
            activation = torch_module(config.get("activation_function", "torch.nn.Tanh"))
            self.activation_function = getattr(nn, activation)()
            self.residual: nn.Module | None = None
            if config.get("use_residual"):
                is_square = sizes[0] == sizes[1]
                self.residual = nn.Identity() if is_square else nn.Linear(*sizes, bias=False)
        elif self.kind == "LayerNorm":
            self.norm = nn.LayerNorm(config["dimension"])
        if self.kind != "Normalize":
            self.load_state_dict(load_file(weights_of_layer(name, revision, path)))

    def forward(self, vectors: Tensor) -> Tensor:
        if self.kind == "Normalize":
            return nn.functional.normalize(vectors, dim=-1)
        if self.kind == "LayerNorm":
            return self.norm(vectors)
        result = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


def listed_modules(name: str, revision: str | None) -> list[tuple[str, str]] | None:
    """Each one's folder and class, in order. Only a foreign class keeps its full name."""
    entries = read_json(name, revision, "modules.json", list)
    if entries is None:
        return None
    modules = []
    for entry in entries:
        path, kind = PurePosixPath(entry["path"]), str(entry["type"])
        if path.is_absolute() or ".." in path.parts:
            raise SpecError(f"its modules.json names {entry['path']!r:.60}, outside the model")
        is_own = kind.startswith("sentence_transformers.")
        modules.append((entry["path"], kind.rpartition(".")[2] if is_own else kind))
    return modules


def layer_config(name: str, revision: str | None, path: str, kind: str) -> Mapping[str, Any]:
    config = read_json(name, revision, f"{path}/config.json") or {}
    for key in ("module_input_name", "module_output_name"):
        if (config.get(key) or _VECTORS) != _VECTORS:
            raise SpecError(
                f"its {kind} module '{path}' works on {config[key]!r:.60}, and hetero reproduces "
                "only one that works on the pooled vectors; write a module of your own for it"
            )
    return config


def weights_of_layer(name: str, revision: str | None, path: str) -> str:
    if (file := find_file(name, revision, f"{path}/model.safetensors")) is None:
        raise SpecError(
            f"its module '{path}' has no model.safetensors, and hetero unpickles nothing; load "
            "the model in sentence-transformers, and save it again"
        )
    return file


def torch_module(path: str) -> str:
    """The name in torch.nn of a class that a model's file names in full. Nothing is imported."""
    name = str(path).rpartition(".")[2]
    is_simple = name == "Identity" or name in nn.modules.activation.__all__
    if not (str(path).startswith("torch.nn.") and is_simple):
        raise SpecError(
            f"its activation {path!r:.100} is not one of torch.nn's, and a model's code is never "
            "run; write a module of your own for it"
        )
    return name
