"""The CSV file of losses beside a checkpoint: one row for each step, however often it was run."""

import contextlib
import csv
import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hetero.data.writing import write_atomically
from hetero.errors import CheckpointError, explaining_os_errors
from hetero.jobs.curves import Smoothed

LOSS_HISTORY = "history.csv"
_TERM_PREFIX = "loss."  # a module may be named `step`, but no name has a dot


class LossHistory:
    """Rows after `step` are dropped: they were trained after the last save, and will be again."""

    def __init__(self, folder: Path, terms: Iterable[str], step: int) -> None:
        self.path = folder / LOSS_HISTORY
        self._losses = ["loss", *(_TERM_PREFIX + term for term in terms)]
        self._columns = ["step", "epoch", "rows", *self._losses, "grad_norm"]
        self.curve = Smoothed()
        self.skipped_steps = 0  # whose gradients overflowed, under float16 autocast
        self.idle_epochs: set[int] = set()  # with no other steps
        self._epoch = 0
        self._rows = 0
        self._sums = dict.fromkeys(self._losses, 0.0)
        try:
            self._earlier = [row for row in self._read() if int(row["step"]) <= step]
            for row in self._earlier:
                self._count(row)
        except (ValueError, TypeError, KeyError, csv.Error) as error:
            raise CheckpointError(
                f"{self.path} is not a loss history that hetero can continue ({error}); "
                "move it away, and a new one is begun"
            ) from None

    @contextlib.contextmanager
    def appending(self) -> Iterator[None]:
        """The file is left as it was until this is entered."""
        earlier_columns = self._earlier[0] if self._earlier else ()
        self._columns = list(dict.fromkeys([*earlier_columns, *self._columns]))
        header = {column: column for column in self._columns}
        write_atomically(self.path, self._format([header, *self._earlier]))
        self._earlier = []
        with self.path.open("ab", buffering=0) as self._file:
            yield

    def append(self, epoch: int, rows: int, result: Mapping[str, Any]) -> None:
        terms = {_TERM_PREFIX + term: value for term, value in result["terms"].items()}
        row = {**result, **terms, "epoch": epoch, "rows": rows}
        self._count(row)
        unwritten = self._format([row])
        with explaining_os_errors(f"write {self.path}"):
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def flush_to_disk(self) -> None:
        """Call it before a save, so that no checkpoint is ahead of its history."""
        with explaining_os_errors(f"write {self.path}"):
            os.fsync(self._file.fileno())

    def epoch_means(self) -> tuple[float | None, dict[str, float]]:
        """The loss and its terms over the latest epoch so far, each step weighed by its rows."""
        if not self._rows:
            return None, {}
        loss, *terms = ((name, total / self._rows) for name, total in self._sums.items())
        return loss[1], {name.removeprefix(_TERM_PREFIX): mean for name, mean in terms}

    def _count(self, row: Mapping[str, Any]) -> None:
        epoch, rows = int(row["epoch"]), int(row["rows"])
        if epoch != self._epoch:
            self._epoch, self._rows, self._sums = epoch, 0, dict.fromkeys(self._losses, 0.0)
            self.idle_epochs.add(epoch)
        if math.isinf(float(row.get("grad_norm") or 0)):
            self.skipped_steps += 1
        else:
            self.idle_epochs.discard(epoch)
        self.curve.add(int(row["step"]), float(row["loss"]))
        self._rows += rows
        for name in self._losses:
            self._sums[name] += rows * float(row.get(name) or 0)

    def _read(self) -> Iterable[dict[str, str]]:
        with explaining_os_errors(f"read {self.path}"):
            text = self.path.read_text("utf-8-sig") if self.path.exists() else ""
        whole_lines, _, _cut_short_by_a_kill = text.rpartition("\n")
        return csv.DictReader(io.StringIO(whole_lines))

    def _format(self, rows: Iterable[Mapping[str, Any]]) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, extrasaction="ignore", lineterminator="\n")
        writer.writerows(rows)
        return text.getvalue().encode()
