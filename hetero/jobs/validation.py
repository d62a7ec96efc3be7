"""Evaluating after each epoch: the results so far, and the weights that did best."""

import json
import math
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path
from typing import Any

from hetero.data import dump_json
from hetero.data.stores import Location
from hetero.data.writing import write_atomically
from hetero.errors import CheckpointError, HeteroError, explaining_os_errors
from hetero.jobs.training_data import TrainingData
from hetero.pipeline.pipeline import Pipeline

VALIDATION_HISTORY = "validation.jsonl"
BEST_WEIGHTS = "best.safetensors"
_VERSION = 1


class Validation:
    """Results after `step` are dropped: they came after the last save, and will come again."""

    def __init__(self, data: TrainingData, batch_size: int, folder: Path, step: int) -> None:
        self._data = data
        self._batch_size = batch_size
        self._path = folder / VALIDATION_HISTORY
        self._best_weights = folder / BEST_WEIGHTS
        try:
            self._lines = [line for line in self._read() if line["step"] <= step]
            if any(line["version"] != _VERSION for line in self._lines):
                raise ValueError("a later hetero wrote it")
            self.curves()
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CheckpointError(
                f"{self._path} is not a history that hetero can continue ({error}); move it "
                "away, and a new one is begun"
            ) from None

    @property
    def latest(self) -> dict[str, Any] | None:
        return self._own[-1]["results"] if self._own else None

    def since_best(self, idle_epochs: Collection[int]) -> int:
        """How many validations have brought no improvement, though the weights were updated."""
        losses = list(map(_loss_of, self._own))
        later = self._own[losses.index(min(losses)) + 1 :] if losses else []
        return sum(line["epoch"] not in idle_epochs for line in later)

    def has_seen(self, step: int) -> bool:
        return any(line["step"] == step for line in self._own)

    def run(self, pipeline: Pipeline, epoch: int) -> bool:
        """True if the weights are the best so far, by the loss."""
        try:
            results = pipeline.evaluate(self._data.runs_of(self._batch_size))
        except HeteroError as error:
            raise error.reworded(f"validating epoch {epoch}: {error}") from None
        line = {"version": _VERSION, "epoch": epoch, "step": pipeline.step}
        line |= {"data": self._data.digest[:16], "results": results}  # type: ignore[dict-item]
        is_best = not self._own or _loss_of(line) < min(map(_loss_of, self._own))
        if is_best:
            pipeline.save_weights(self._best_weights)
        self._lines.append(line)
        write_atomically(self._path, b"".join(dump_json(each) + b"\n" for each in self._lines))
        return is_best

    def summary(self, folder: Location) -> dict[str, Any]:
        best = min(self._own, key=_loss_of, default=None)
        if best is not None:
            best = {
                "epoch": best["epoch"],
                **best["results"],
                "weights": str(folder / BEST_WEIGHTS),
            }
        return {"validation": self.latest, "best": best}

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Each result that is one number, by step."""
        curves: dict[str, list[tuple[float, float]]] = {}
        for line in self._own:
            for name, value in line["results"].items():
                if isinstance(value, int | float):
                    curves.setdefault(name, []).append((line["step"], value))
        return curves

    @property
    def _own(self) -> list[dict[str, Any]]:
        """Those since the data last changed. Earlier ones cannot be compared with them."""
        own = takewhile(lambda line: line["data"] == self._data.digest[:16], self._lines[::-1])
        return list(own)[::-1]

    def _read(self) -> list[dict[str, Any]]:
        with explaining_os_errors(f"read {self._path}"):
            text = self._path.read_bytes() if self._path.exists() else b""
        return list(map(json.loads, text.splitlines()))


def _loss_of(line: dict[str, Any]) -> float:
    loss = float(line["results"]["loss"])
    return math.inf if math.isnan(loss) else loss
