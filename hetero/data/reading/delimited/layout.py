"""Finds a table's header and its first row of data, or says which flag would tell."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hetero.data.reading.delimited import heuristics
from hetero.data.reading.delimited.delimiters import check_commas, choose_delimiter
from hetero.data.reading.delimited.numbers import is_number
from hetero.data.reading.delimited.rows import Dialect, Row, Sample, TableText, has_width
from hetero.data.reading.header import Header
from hetero.errors import InputError
from hetero.spec import InputSpec

_NO_HEADER_ADVICE = ", or pass --no-header to name the columns c0, c1 and so on"


@dataclass(frozen=True)
class Layout:
    """The data starts below the row `after`. With `takes_all`, the only input has every column."""

    dialect: Dialect
    header: Header
    header_row: Row | None
    after: Row | None
    first_rows: Sequence[Row]
    takes_all: bool

    @property
    def width(self) -> int:
        return len(self.header.names)


@dataclass(frozen=True)
class _Candidate:
    """A row of a sample, which may be the header."""

    sample: Sample
    index: int

    @property
    def row(self) -> Row:
        return self.sample.rows[self.index]

    @property
    def above(self) -> list[Row]:
        return self.sample.rows[: self.index]

    @property
    def below(self) -> list[Row]:
        return self.sample.rows[self.index + 1 :]

    @property
    def names(self) -> list[str]:
        names = self.row.cells[: self.row.width]
        is_marked = self.sample.dialect.delimiter == " " and names[0] == "#"
        return names[1:] if is_marked and names[1:] else names


def find_layout(table: TableText, inputs: Mapping[str, InputSpec], keeps_cells: bool) -> Layout:
    layout = _LayoutSearch(table, inputs).layout()
    if table.options.delimiter is not None:
        return layout
    # Spaces at the start of a text are its own, unless the header too is written `a, b`.
    delimiter = layout.dialect.delimiter
    header_text = table.text_of(layout.header_row) if layout.header_row else ""
    is_padded = layout.width > 1 and header_text.count(f"{delimiter} ") >= layout.width - 1
    has_texts = keeps_cells or any(declared.dtype == "string" for declared in inputs.values())
    skips_spaces = is_padded or (layout.dialect.skips_spaces and not has_texts)
    return replace(layout, dialect=replace(layout.dialect, skips_spaces=skips_spaces))


class _LayoutSearch:
    def __init__(self, table: TableText, inputs: Mapping[str, InputSpec]) -> None:
        self._table = table
        self._inputs = inputs
        self._samples = table.samples()
        self._only_texts = all(declared.dtype == "string" for declared in inputs.values())
        (self._first_name, first), *others = inputs.items()
        self._is_alone = not (others or first.columns)
        self._takes_all = self._is_alone and not self._only_texts
        self._shape = first.shape
        self._is_wide = first.shape is not None and any(size != 1 for size in first.shape[1:])

    def layout(self) -> Layout:
        said = self._table.options.header
        if said is not False and not (self._takes_all and self._is_wide):
            candidates = self._rows_with_most_names()
            if candidates:
                return self._headed_by(self._choose(candidates), takes_all=False)
        sample = choose_delimiter(self._table, self._samples, self._inputs)
        if said is None:
            return self._unnamed(sample)
        if said:
            return self._headed_by(_Candidate(sample, 0), self._takes_all)
        return self._without_header(sample)

    def _rows_with_most_names(self) -> list[_Candidate]:
        """The rows with the most expected column names: top down, and the widest split first."""
        scored = []
        for sample in self._samples:
            for index, row in enumerate(sample.rows[: 1 if self._table.options.header else None]):
                # A row that no delimiter divides is the same in every sample.
                if len(row.cells) > 1 or sample is self._samples[0]:
                    candidate = _Candidate(sample, index)
                    header = Header(candidate.names, self._table.place)
                    scored.append((sum(map(header.has, self._expected(header))), candidate))
        most = max((score for score, _ in scored), default=0)
        best = [candidate for score, candidate in scored if score == most > 0]
        return sorted(best, key=lambda candidate: (candidate.row.start, -candidate.row.width))

    def _expected(self, header: Header) -> list[str]:
        return [column for item in self._inputs.items() for column in header.named_by(*item)]

    def _choose(self, candidates: Sequence[_Candidate]) -> _Candidate:
        if self._table.options.header:
            return candidates[0]
        if self._only_texts:
            # Any later row may be a text that happens to hold a column's name.
            chosen, *later = candidates
            for rival in later:
                if _may_head_the_table(rival, chosen):
                    raise self._ambiguous_title(rival, chosen.row)
        else:
            chosen = max(candidates, key=lambda candidate: candidate.row.width)
        self._check_is_header(chosen)
        return chosen

    def _check_is_header(self, chosen: _Candidate) -> None:
        row, width = chosen.row, chosen.row.width
        numeric = heuristics.number_columns(chosen.below, width)
        is_like_data = heuristics.is_like_data(row, width, numeric) and any(
            map(is_number, row.cells)
        )
        for above in chosen.above:
            is_remark = numeric and heuristics.is_comment(above)
            if (
                heuristics.is_like_data(above, width, () if is_like_data else numeric)
                and not is_remark
            ):
                raise self._ambiguous_title(chosen, above)
        if is_like_data and not self._numbers_are_names(chosen):
            raise self._ambiguous_header(row)

    def _numbers_are_names(self, chosen: _Candidate) -> bool:
        """Whether a row with the expected names is the header, though it has numbers in it."""
        row, names = chosen.row, chosen.names
        if heuristics.is_comment(row) or heuristics.is_pandas_header_with_index(row, chosen.below):
            return True
        expected = self._expected(Header(names, self._table.place))
        numbers = [name for name in names if is_number(name)]
        if set(expected) <= {str(position) for position in range(len(names) + 1)}:
            # The spec may be counting the columns of a file that has no header.
            if "0" in expected:  # Those are counted from 1.
                return heuristics.counts_from_zero(numbers)
            counts = heuristics.counts_from_zero(names) or heuristics.counts_from_zero(
                ["0", *names]
            )
            return counts and heuristics.are_all_fractions(chosen.below)
        is_series = heuristics.are_years(numbers) or (
            numbers[1:] and heuristics.counts_from_zero(numbers)
        )
        return bool(is_series) or not self._only_texts or any(map(is_number, expected))

    def _unnamed(self, sample: Sample) -> Layout:
        """Where no name is expected, the data starts at the first row with a number in it."""
        rows = sample.rows
        numbered = (
            index
            for index, row in enumerate(rows)
            if any(map(is_number, row.cells)) and not heuristics.is_comment(row)
        )
        start = next(numbered, None)
        if start is None:
            return self._headed_by(_Candidate(sample, 0), self._takes_all)
        first = _Candidate(sample, start)
        for above in first.above:
            if heuristics.is_like_malformed_numbers(above):
                raise self._ambiguous_header(above)
        if heuristics.is_pandas_header_with_index(first.row, first.below):
            return self._headed_by(first, self._takes_all)
        width = max(first.row.width, rows[-1].width)
        if start and not _is_title(_Candidate(sample, start - 1), width):
            return self._headed_by_words(_Candidate(sample, start - 1))
        if first.above and not self._takes_all and len(first.above[-1].cells) >= width:
            raise self._ambiguous_title(first, first.above[-1], then="")
        if heuristics.is_like_numbered_names(first.row, first.below):
            raise self._ambiguous_header(first.row)
        self._check_commas(sample, rows[start:], width)
        names = [str(position + 1) for position in range(width)]
        advice = "; the file has no header, so add one" + _NO_HEADER_ADVICE
        header = Header(names, self._table.place, advice)
        after = first.above[-1] if start else None
        return Layout(sample.dialect, header, None, after, rows[start:], self._takes_all)

    def _headed_by_words(self, chosen: _Candidate) -> Layout:
        """Only its place marks this row as the header, so a like row above it is ambiguous."""
        if self._takes_all and chosen.above:
            above = chosen.above[-1]
            is_alike = above.width == chosen.row.width and above.stop == chosen.row.start
            is_prose = re.search(r"^#|\S +\S", self._table.text_of(above))
            if is_alike and not is_prose:
                raise self._ambiguous_title(chosen, above)
        return self._headed_by(chosen, self._takes_all)

    def _headed_by(self, chosen: _Candidate, takes_all: bool) -> Layout:
        place = f"{self._table.place}, row {chosen.row.number}"
        header = Header(chosen.names, place, further_advice=_NO_HEADER_ADVICE)
        dialect = chosen.sample.dialect
        return Layout(dialect, header, chosen.row, chosen.row, chosen.below, takes_all)

    def _without_header(self, sample: Sample) -> Layout:
        rows = sample.rows
        if self._takes_all:
            width = max(rows[0].width, rows[-1].width)
            self._check_commas(sample, rows, width)
        else:
            width = max(rows[0].width, min(len(row.cells) for row in rows))
        header = Header([f"c{position}" for position in range(width)], self._table.place)
        takes_all = self._is_alone and (self._is_wide or not header.has(self._first_name))
        return Layout(sample.dialect, header, None, None, rows, takes_all)

    def _check_commas(self, sample: Sample, rows: Sequence[Row], width: int) -> None:
        if self._takes_all and (self._shape is None or -1 in self._shape[1:]):
            check_commas(self._table, sample, rows, width)

    def _ambiguous_header(self, row: Row) -> InputError:
        skip = self._skip_to(row)
        return self._table.error(
            row,
            f"{self._table.text_of(row)!r:.60} may be the header or a row of data; "
            f"pass {skip}--header if it names the columns, or {skip}--no-header if it is data",
        )

    def _ambiguous_title(
        self, chosen: _Candidate, above: Row, then: str = " --header"
    ) -> InputError:
        return self._table.error(
            above,
            f"{self._table.text_of(above)!r:.60} may be a title above a table that starts at row "
            f"{chosen.row.number}, or part of the table; pass --skip-lines {chosen.row.start}"
            f"{then} if it is a title, --header if the first row names the columns, or "
            "--no-header if no row does",
        )

    def _skip_to(self, row: Row) -> str:
        return f"--skip-lines {row.start} " if row.start > self._table.first_line else ""


def _is_title(candidate: _Candidate, width: int) -> bool:
    # One name above pairs of numbers may as well head one column with decimal commas.
    count = len(candidate.names)
    return (count == 1 and width > 2) or (heuristics.is_comment(candidate.row) and count != width)


def _may_head_the_table(rival: _Candidate, first: _Candidate) -> bool:
    """Whether the first row with the expected names may be a title above this one."""
    width = rival.row.width
    if 2 * sum(has_width(row.cells, width) for row in rival.below) <= len(rival.below):
        return False
    if width != first.row.width:
        return width > first.row.width
    is_next = rival.sample is first.sample and rival.index == first.index + 1
    return (
        is_next
        and rival.names != first.names
        and width > 1
        and heuristics.names_a_number_column(
            rival.row.cells, heuristics.number_columns(rival.below, width)
        )
    )
