"""Random tables, written as programs write them, come back as saved or are refused."""

import csv
import io
import random

import pytest

from hetero.errors import UserError
from tests.data.test_ambiguous_tables import read

TABLES = 400
TEXTS = ["good", "not bad", "", " ", "  indented", "text", "label", "NA", "7", "1 234", "# tag"]
TEXTS += ["so, text", "a;b", "a|b", 'a 5" nail', '"Fine" I said', '"opens', 'ends"']
ONLY_IN_QUOTES = ["two\nlines", "a\tb", '"whole"', "a,1\nb,0\nc", "a\t1\nb", "a\n\nb"]
NUMBERS = [0, 0, 1, 1, 2, 3, 12, 196, 242, 2020, 2021, -4, 0.5, 10.25]


def with_csv_writer(rows, delimiter, **style):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, **style).writerows(rows)
    return file.getvalue()


def quoting_all(rows, delimiter):
    return with_csv_writer(rows, delimiter, quoting=csv.QUOTE_ALL)


def as_pandas(rows, delimiter):
    header, *data = rows
    indexed = [["", *header], *([index, *row] for index, row in enumerate(data))]
    return with_csv_writer(indexed, delimiter, lineterminator="\n")


def joined(rows, delimiter):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def format_of(chance):
    return chance.choice([("csv", ","), ("csv", ";"), ("tsv", "\t"), ("txt", "\t")])


def is_read(folder, file, expected, settled):
    """Without flags it is right or is refused for want of one. With them it is right."""
    assert read(folder, *file, **settled) == expected, file
    try:
        assert read(folder, *file) == expected, file
    except UserError as error:
        assert " --" in str(error), file
        return False
    return True


@pytest.mark.parametrize("write", [with_csv_writer, quoting_all, as_pandas, joined])
def test_tables_of_texts(write, tmp_path):
    chance = random.Random(0)
    read_unaided = 0
    for _ in range(TABLES):
        suffix, delimiter = format_of(chance)
        names = ["text", *chance.sample(["label", "note"], chance.randint(0, 2))]
        chance.shuffle(names)
        texts = TEXTS + ONLY_IN_QUOTES
        if write is joined:
            texts = [text for text in TEXTS if delimiter not in text or len(names) == 1]
        cells = {"label": [0, 1, 2], "text": texts, "note": texts}
        rows = [[chance.choice(cells[name]) for name in names] for _ in range(chance.randint(0, 5))]
        rows.append([1 if name == "label" else "last" for name in names])
        needed = [name for name in names if name == "text" or chance.random() < 0.5]
        inputs = {name: {"dtype": "int64" if name == "label" else "string"} for name in needed}
        columns = [[row[names.index(name)] for row in rows] for name in needed]
        settled = {
            "header": True,
            "delimiter": "none" if len(names) == 1 and write is not as_pandas else delimiter,
            "quotes": write is not joined,
            "keep_blank_rows": True,
            "keep_repeated_header": True,
        }
        file = suffix, write([names, *rows], delimiter), inputs
        read_unaided += is_read(tmp_path, file, columns if needed[1:] else columns[0], settled)
    assert read_unaided > TABLES * 0.6


@pytest.mark.parametrize("header", ["none", "words", "numbers", "index", "years", "savetxt"])
def test_tables_of_numbers(header, tmp_path):
    chance = random.Random(0)
    read_unaided = 0
    for _ in range(TABLES):
        suffix, delimiter = ("txt", " ") if chance.random() < 0.2 else format_of(chance)
        width = chance.randint(1, 4)
        numbers = [each for each in NUMBERS if header != "years" or each < 2000]
        rows = [chance.choices(numbers, k=width) for _ in range(chance.randint(1, 5))]
        names = {
            "words": [f"p{at}" for at in range(width)],
            "years": range(2019, 2019 + width),
        }.get(header, range(width))
        if header == "index" and delimiter != " ":
            content = as_pandas([names, *rows], delimiter)
        else:
            content = joined(rows if header == "none" else [names, *rows], delimiter)
        file = suffix, "# " * (header == "savetxt") + content, {"x": {}}
        settled = {"header": header != "none", "delimiter": delimiter, "keep_repeated_header": True}
        expected = rows if width > 1 else [row[0] for row in rows]
        read_unaided += is_read(tmp_path, file, expected, settled)
    assert header in ("numbers", "years") or read_unaided > TABLES * 0.7
