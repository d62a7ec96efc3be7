"""A table's delimiter, where no column name shows it."""

import re
from collections.abc import Mapping, Sequence

from hetero.data.reading.delimited.numbers import GROUPED, is_number
from hetero.data.reading.delimited.rows import Row, Sample, TableText, has_width
from hetero.data.reading.options import delimiter_flag
from hetero.errors import InputError
from hetero.spec import InputSpec


def choose_delimiter(
    table: TableText, samples: Sequence[Sample], inputs: Mapping[str, InputSpec]
) -> Sample:
    if len(samples) == 1:
        return samples[0]
    if table.options.header is False:
        even = [sample for sample in samples if _divides_every_row(sample)]
        if even and even[0].dialect.delimiter == "\t":
            return even[0]
        if all(_is_first_text(declared) for declared in inputs.values()):
            return _for_texts(table, samples, even, inputs)
        if even:
            best, *others = sorted(even, key=_numbers_in_last_row, reverse=True)
            if others and _numbers_in_last_row(others[0]) == _numbers_in_last_row(best):
                raise _ambiguous_delimiter(table, best, delimiter_flag(others[0].dialect.delimiter))
            return best
    return max(samples, key=lambda each: (*_numbers_in_last_row(each), each.rows[-1].width))


def check_commas(table: TableText, sample: Sample, rows: Sequence[Row], width: int) -> None:
    """Raise if `1,234` could be one number or two. For tables with no header and no set width."""
    if table.given_delimiter:
        return
    texts = [table.text_of(row).strip() for row in rows]
    if width == 1:
        ambiguous = [at for at, text in enumerate(texts) if "," in text and '"' not in text]
    else:
        may_group = sample.dialect.delimiter == "," and all(map(GROUPED["."].fullmatch, texts))
        # Three columns such as `255,128,100` are common; millions without quotes are not.
        ambiguous = [0] if may_group and (width == 2 or ",0" in "".join(texts)) else []
    if ambiguous:
        raise table.error(
            rows[ambiguous[0]],
            f"{texts[ambiguous[0]]!r:.60} may be one number or several; "
            "pass --delimiter none for one, or --delimiter ',' for several",
        )


def _numbers_in_last_row(sample: Sample) -> tuple[bool, int]:
    """The last row is data, whatever the first ones are."""
    last = sample.rows[-1]
    numbers = sum(map(is_number, last.cells))
    return numbers == last.width > 1, numbers


def _divides_every_row(sample: Sample) -> bool:
    width = min(len(row.cells) for row in sample.rows)
    return width > 1 and all(has_width(row.cells, width) for row in sample.rows)


def _is_first_text(declared: InputSpec) -> bool:
    return declared.dtype == "string" and declared.columns in (None, "c0", ["c0"], "c0:c0")


def _for_texts(
    table: TableText,
    samples: Sequence[Sample],
    even: Sequence[Sample],
    inputs: Mapping[str, InputSpec],
) -> Sample:
    """The delimiter for an input of texts, whose commas may be only punctuation."""
    whole_lines = samples[0]
    if table.suffix != ".csv":
        if even and any(declared.columns for declared in inputs.values()):
            raise _ambiguous_delimiter(table, even[0], "--delimiter none")
        return whole_lines
    commas = [sample for sample in samples if sample.dialect.delimiter == ","]
    divided = [sample for sample in even or commas if not _is_punctuation(table, sample)]
    if len(divided) > 1:
        raise _ambiguous_delimiter(table, divided[0], delimiter_flag(divided[1].dialect.delimiter))
    if even and not divided:
        raise _ambiguous_delimiter(table, even[0], "--delimiter none")
    return divided[0] if divided else whole_lines


def _is_punctuation(table: TableText, sample: Sample) -> bool:
    """Whether a space follows the delimiter in each row that it divides."""
    tight = re.compile(f"{re.escape(sample.dialect.delimiter)}(?! )")
    return not any(len(row.cells) > 1 and tight.search(table.text_of(row)) for row in sample.rows)


def _ambiguous_delimiter(table: TableText, sample: Sample, other_flag: str) -> InputError:
    delimiter = sample.dialect.delimiter
    return table.error(
        sample.rows[0],
        f"{delimiter!r} may divide the cells or be part of one; "
        f"pass {delimiter_flag(delimiter)} if it divides them, or else {other_flag}",
    )
