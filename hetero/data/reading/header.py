"""Finds the columns that an input's declaration names."""

import re
from collections import defaultdict
from collections.abc import Sequence

from hetero.errors import InputError, did_you_mean
from hetero.spec import InputSpec


def fold(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


class Header:
    """Finds columns by name.

    In the error for a missing column, `advice` replaces the usual fix; `further_advice` follows it.
    """

    def __init__(
        self, names: Sequence[str], place: str, advice: str = "", further_advice: str = ""
    ) -> None:
        self.names = [name.strip() for name in names]
        self.place = place
        self._advice = advice
        self._further_advice = further_advice
        self._by_folded = defaultdict(list)
        for position, name in enumerate(self.names):
            self._by_folded[fold(name)].append(position)
        if self.names and self.names[0].startswith("#"):  # as numpy.savetxt marks a header
            self._by_folded.setdefault(fold(self.names[0][1:]), [0])

    def followed_by(self, names: Sequence[str]) -> "Header":
        return Header([*self.names, *names], self.place, self._advice, self._further_advice)

    def has(self, name: str) -> bool:
        return fold(name) in self._by_folded

    def named_by(self, name: str, declared: InputSpec) -> list[str]:
        """The column names that an input's declaration spells out."""
        if declared.columns is None:
            return [name]
        if isinstance(declared.columns, list):
            return declared.columns
        return declared.columns.split(":", 1) if self.is_range(declared) else [declared.columns]

    def positions(self, name: str, declared: InputSpec) -> list[int]:
        positions = [self.position(column, name) for column in self.named_by(name, declared)]
        if not self.is_range(declared):
            return positions
        first, last = positions
        if first > last:
            raise InputError(
                f"{self.place}: column '{self.names[last]}' comes before '{self.names[first]}', "
                f"so the range {declared.columns} is empty; swap its ends, or list the columns",
                f"inputs.{name}.columns",
            )
        return [position for position in range(first, last + 1) if self.names[position]]

    def position_to_keep(self, column: str) -> int:
        if not self.has(column):
            hint = did_you_mean(column, self.names) or f"; it has {', '.join(self.names)!r:.200}"
            raise InputError(f"{self.place}: there is no column '{column}' for --keep{hint}")
        return self.position(column, column)

    def is_range(self, declared: InputSpec) -> bool:
        columns = declared.columns
        return isinstance(columns, str) and ":" in columns and not self.has(columns)

    def position(self, column: str, input_name: str) -> int:
        alike = self._by_folded.get(fold(column), [])
        exact = [position for position in alike if self.names[position] == column]
        found = exact or alike
        if len(found) == 1:
            return found[0]
        if found:
            fault = (
                f"columns {found[0] + 1} and {found[1] + 1} are both named '{column}'; rename one"
            )
        else:
            hint = (
                self._advice
                or did_you_mean(column, self.names)
                or f"; set its `columns` to some of {', '.join(self.names)!r:.200}"
                + self._further_advice
            )
            fault = f"there is no column '{column}' for input '{input_name}'{hint}"
        raise InputError(f"{self.place}: {fault}", f"inputs.{input_name}.columns")
