"""A table is read as it was saved, or refused with the flags that say how to read it."""

# ruff: noqa: E501

import io
import json

import numpy as np
import pytest

from hetero.data import TableOptions, read_data
from hetero.errors import UserError
from hetero.spec import load_spec

ALL = {"x": {}}
TEXT = {"text": {"dtype": "string"}}
LABEL = {"label": {"dtype": "int64"}}
BOTH = TEXT | LABEL
PAIR = {"q": {"dtype": "string"}, "a": {"dtype": "string"}}
FIRST_TEXT = {"text": {"dtype": "string", "columns": "c0"}}

FLAGS = {
    "--header": {"header": True},
    "--no-header": {"header": False},
    "--skip-lines 1 --header": {"skip_lines": 1, "header": True},
    "--skip-lines 2 --header": {"skip_lines": 2, "header": True},
    "--quotes": {"quotes": True},
    "--no-quotes": {"quotes": False},
    "--delimiter ','": {"delimiter": ","},
    "--delimiter ';'": {"delimiter": ";"},
    "--delimiter none": {"delimiter": "none"},
    "--delimiter space": {"delimiter": "space"},
    "--decimal ','": {"decimal": ","},
    "--decimal '.'": {"decimal": "."},
    "--keep-blank-rows": {"keep_blank_rows": True},
    "--skip-blank-rows": {"keep_blank_rows": False},
    "--keep-repeated-header": {"keep_repeated_header": True},
    "--skip-repeated-header": {"keep_repeated_header": False},
}


def read(folder, suffix, content, inputs, **options):
    """The values of the inputs, in their order; of the only input, its value."""
    path = folder / f"data.{suffix}"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    spec = load_spec({"inputs": inputs, "modules": [{"name": "m", "type": "ReLU", "inputs": []}]})
    values = read_data(path, spec, spec.inputs, TableOptions(**options)).values()
    lists = [value if isinstance(value, list) else value.tolist() for value in values]
    return lists if len(lists) > 1 else lists[0]


# fmt: off
UNAMBIGUOUS = {
    "pandas' numbers and index": ("csv", ",0,1\n0,.5,2\n1,3,4\n", ALL, [[0.5, 2], [3, 4]]),
    "pandas' series and index": ("csv", ",0\n0,5\n1,7\n", ALL, [5, 7]),
    "numbers that the spec names": ("csv", "0,1,2\n5,6,7\n", {"x": {"columns": "0:1"}}, [[5, 6]]),
    "years that the spec names": (
        "csv", "town,2021,2022\nUlm,5,6\n", {"x": {"columns": ["2022"]}}, [[6]]),
    "a text beside years": ("csv", "text,2021,2022\nUlm,5,6\n", TEXT, ["Ulm"]),
    "columns by number": ("csv", "7,8\n5,6\n", {"x": {"columns": ["2"]}}, [[8], [6]]),
    "savetxt": ("csv", "# a,b\n1,2\n", {"x": {"columns": "a:b"}}, [[1, 2]]),
    "savetxt with years": ("csv", "# run 7\n# 2021,2022\n1,2\n", ALL, [[1, 2]]),
    "savetxt with a remark": ("csv", "# my data\n1,2\n", ALL, [[1, 2]]),
    "a name that starts with #": ("csv", "# of cats,b\n1,2\n", {"x": {"columns": "# of cats"}}, [1]),
    "names that start with digits": ("csv", "400nm,410nm\n1,2\n", ALL, [[1, 2]]),
    "counting from one": ("csv", "1,2,3\n4,5,6\n", ALL, [[1, 2, 3], [4, 5, 6]]),
    "years throughout": ("csv", "1990,1995\n1991,2001\n", ALL, [[1990, 1995], [1991, 2001]]),
    "colours": ("csv", "255,128,100\n200,100,150\n", ALL, [[255, 128, 100], [200, 100, 150]]),
    "a declared width": ("csv", "12,345\n67,890\n", {"x": {"shape": [-1, 2]}}, [[12, 345], [67, 890]]),
    "spaced thousands": ("csv", "x\n12 345\n7\n", ALL, [12345, 7]),
    "a title with a comma": ("csv", "Reviews, May\ntext,label\nhi,1\n", TEXT, ["hi"]),
    "a title that is a name": ("csv", "Label\nid,label\n7,1\n", LABEL, [1]),
    "a name in a text": ("csv", "text\nfirst\nsome, text\nlast\n", TEXT, ["first", "some, text", "last"]),
    "a name as a text": ("csv", "text,label\ntext,1\nlabel,0\n", BOTH, [["text", "label"], [1, 0]]),
    "joined files of texts": ("csv", "text,n\na,1\n\ufefftext,n\nb,2\n", TEXT, ["a", "b"]),
    "empty texts": ("csv", "text,label\n,1\n ,0\n", BOTH, [["", " "], [1, 0]]),
    "an empty text alone": ("csv", 'text\n""\nb\n \n""\n\n', TEXT, ["", "b", " ", ""]),
    "Excel's blank rows at the end": ("csv", "text,label\na,1\n,\n,\n", TEXT, ["a"]),
    "CR CR LF": ("csv", "text\r\r\na\r\r\nb\r\r\n", TEXT, ["a", "b"]),
    "leading spaces": ("csv", "label,text\n1,  a\n0, b \n", TEXT, ["  a", " b "]),
    "a padded header": ("csv", 'label, text\n1, a\n0, "b, c"\n', TEXT, ["a", "b, c"]),
    "a long text": ("csv", f"text,label\n{'a' * 200_000},1\n", TEXT, ["a" * 200_000]),
    "a quote that starts a text": ("tsv", 'text\tlabel\n"So" I said\t1\n"b"\t0\n', TEXT, ['"So" I said', '"b"']),
    "a quote that nothing ends": ("txt", 'text\n"So\nb\n', TEXT, ['"So', "b"]),
    "pandas' TSV": (
        "tsv", 'text\tlabel\n"a\nb"\t1\n"c\td"\t0\n"""e"""\t1\n', TEXT, ["a\nb", "c\td", '"e"']),
    "Excel's TSV": ("tsv", 'text\tlabel\n"a, b"\t1\nc\t0\n', TEXT, ["a, b", "c"]),
    "R's TSV": ("tsv", '"text"\t"label"\n"a"\t1\n"b"\t0\n', TEXT, ["a", "b"]),
    "lines with commas in a cell": ("csv", 'id,text\n1,"Hi\nwell, bye"\n', TEXT, ["Hi\nwell, bye"]),
    "lines in a single column": ("csv", 'text\n"a\nb"\n"c, d"\ne\n', TEXT, ["a\nb", "c, d", "e"]),
}

# By case: the file and the inputs, then what each flag that the refusal names makes of them.
AMBIGUOUS = {
    "pandas' numbers": ("csv", "0,1\n.5,2\n", ALL, {"--header": [[0.5, 2]], "--no-header": [[0, 1], [0.5, 2]]}),
    "a column named 0": ("csv", "0\n4\n", ALL, {"--header": [4], "--no-header": [0, 4]}),
    "years": ("csv", "2022,2021\n3,4\n", ALL, {"--header": [[3, 4]], "--no-header": [[2022, 2021], [3, 4]]}),
    "steps": ("csv", "10,20,30\n.5,.5,.5\n", ALL, {"--header": [[0.5] * 3]}),
    "years and an index": ("csv", ",2021,2022\n0,3,4\n", ALL, {"--header": [[3, 4]]}),
    "missing values first": ("csv", "NA,NA\n3,4\n", ALL, {"--header": [[3, 4]]}),
    "a typo first": ("csv", "1O.5\n3\n", ALL, {"--header": [3]}),
    "two rows of words": ("csv", "a,b\nkg,m\n3,4\n", ALL, {"--skip-lines 1 --header": [[3, 4]]}),
    "data that holds a column's number": ("tsv", "6\t7\n2\t9\n8\t3\n", {"x": {"columns": "2"}}, {}),
    "a first row that holds it": ("csv", "2,1\n8,3\n", {"x": {"columns": "2"}}, {"--header": [8]}),
    "data that holds a name": ("csv", "hi,1\ntext,0\nbye,1\n", TEXT, {"--skip-lines 1 --header": ["bye"]}),
    "a first row that holds a name": ("csv", "text,0\nbye,1\n", TEXT, {"--header": ["bye"]}),
    "lines above a name": ("txt", "a\nb\ntext\nc\n", TEXT, {"--skip-lines 2 --header": ["c"], "--no-header": ["a", "b", "text", "c"]}),
    "data above the header": ("csv", "5,1\nid,label\n6,0\n", LABEL, {"--skip-lines 1 --header": [0]}),
    "a title or a header": ("csv", "Text\nid,text\n7,b\n", TEXT, {"--skip-lines 1 --header": ["b"], "--header": ["id,text", "7,b"]}),
    "the header again": ("csv", "q,a\nq,a\nb,c\n", PAIR, {
        "--keep-repeated-header": [["q", "b"], ["a", "c"]], "--skip-repeated-header": [["b"], ["c"]]}),
    "numbered names again": ("csv", "0,1\n5,6\n0,1\n", {"x": {"columns": "0:1"}}, {
        "--keep-repeated-header": [[5, 6], [0, 1]], "--skip-repeated-header": [[5, 6]]}),
    "an empty line among texts": ("txt", "text\na\n\nb\n", TEXT, {
        "--keep-blank-rows": ["a", "", "b"], "--skip-blank-rows": ["a", "b"]}),
    "only delimiters": ("csv", "q,a\nb,c\n,\n", PAIR, {
        "--keep-blank-rows": [["b", ""], ["c", ""]], "--skip-blank-rows": [["b"], ["c"]]}),
    "only delimiters among numbers": ("csv", "a,b\n1,2\n,\n3,4\n", ALL, {"--skip-blank-rows": [[1, 2], [3, 4]]}),
    "stray quotes in a TSV": ("tsv", 'text\tlabel\n"a\t1\nb\t0\nc"\t1\n', LABEL, {"--no-quotes": [1, 0, 1], "--quotes": [1]}),
    "stray quotes in a CSV": ("csv", 'label,text\n1,"a\n0,b"\n', TEXT, {"--no-quotes": ['"a', 'b"'], "--quotes": ["a\n0,b"]}),
    "stray quotes among true ones": ("csv", 'text,label\n"a, b",1\n"c,1\nd,0\ne",1\n', LABEL, {"--quotes": [1, 1]}),
    "stray quotes in two columns": ("tsv", 'q\ta\n"b\tc\nd\te"\n', PAIR, {"--no-quotes": [['"b', "d"], ["c", 'e"']]}),
    "stray quotes in one column": ("txt", 'text\n"a\nb"\n', TEXT, {"--no-quotes": ['"a', 'b"'], "--quotes": ["a\nb"]}),
    "a quoted sentence": ("tsv", 'text\tlabel\n"a"\t1\nb\t0\n', TEXT, {"--no-quotes": ['"a"', "b"], "--quotes": ["a", "b"]}),
    "a broken quote in a CSV": ("csv", 'text,label\n"So" I said,1\n', TEXT, {"--no-quotes": ['"So" I said']}),
    "a quoted TSV cut short": ("tsv", 'label\ttext\n1\t"a ""b"""\n0\t"c', LABEL, {"--no-quotes": [1, 0]}),
    "pairs or thousands": ("txt", "12 345\n6 789\n", ALL, {
        "--delimiter space": [[12, 345], [6, 789]], "--delimiter none": [12345, 6789]}),
    "savetxt's spaces": ("txt", "# a b\n1.5e0  2\n3 4 \n", {"x": {"shape": [-1, 2]}}, {"--delimiter space": [[1.5, 2], [3, 4]]}),
    "ids in a cell": ("csv", "x,b\n101 202,1\n", ALL, {"--delimiter ','": [101202]}),
    "a comma in pairs or thousands": ("csv", "12,345\n6,789\n", ALL, {"--delimiter ','": [[12, 345], [6, 789]]}),
    "a short row or decimal commas": ("csv", "1,5\n2,5\n3\n", ALL, {"--delimiter none": [1.5, 2.5, 3]}),
    "a decimal mark": ("csv", "x\n1,250\n", ALL, {"--decimal '.'": [1250], "--decimal ','": [1.25]}),
    "a tab in a text": ("txt", "text\na\t\n", TEXT, {"--delimiter none": ["a\t"]}),
}

WITHOUT_HEADER = {
    "a range": ("tsv", "a\t1\t2\nb\t3\t4\n", {"x": {"columns": "c1:c2"}}, [[1, 2], [3, 4]]),
    "an input named as a column": ("csv", "0,1\n2,3\n", {"c1": {}}, [1, 3]),
    "decimal commas": ("csv", "1,5;2,5\n3,5;4\n", ALL, [[1.5, 2.5], [3.5, 4]]),
    "rows like names": ("csv", "c0,c1\nc0,c1\n,\n", FIRST_TEXT, ["c0", "c0", ""]),
    "an empty last cell": ("csv", "1,\n2,b\n", {"text": {"dtype": "string", "columns": "c1"}}, ["", "b"]),
    "lines": ("txt", "\nWell, yes\n\n No, sir\n", TEXT, ["", "Well, yes", "", " No, sir"]),
    "lines in a .csv": ("csv", "Well, yes\nNo\n", FIRST_TEXT, ["Well, yes", "No"]),
}
# fmt: on


@pytest.mark.parametrize("case", UNAMBIGUOUS)
def test_a_clear_file_needs_no_flag(case, tmp_path):
    *file, expected = UNAMBIGUOUS[case]
    assert read(tmp_path, *file) == expected


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_an_ambiguous_table_names_the_flags_that_resolve_it(case, tmp_path):
    *file, by_flag = AMBIGUOUS[case]
    with pytest.raises(UserError, match=r"data\.\w+, row \d.* --") as refusal:
        read(tmp_path, *file)
    for flag, expected in by_flag.items():
        assert flag in str(refusal.value)
        assert read(tmp_path, *file, **FLAGS[flag]) == expected


@pytest.mark.parametrize("case", WITHOUT_HEADER)
def test_with_no_header_every_row_is_data(case, tmp_path):
    *file, expected = WITHOUT_HEADER[case]
    assert read(tmp_path, *file, header=False) == expected


@pytest.mark.parametrize(
    ("suffix", "content", "inputs", "options", "pattern"),
    [
        ("csv", "a,b\n1,2\n", ALL, {"header": False}, "row 1, column 'c0': 'a' is not a number"),
        ("csv", "1,2\n,\n3,4\n", ALL, {"header": False}, "row 2, column 'c0': the cell is empty"),
        ("csv", "Well, yes\nNo, sir\n", FIRST_TEXT, {"header": False}, "--delimiter none"),
        ("csv", "a,1\nb\n", FIRST_TEXT, {"header": False}, "row 2, column 'c1': the row ends"),
        ("csv", "a,1\nb,0\n", TEXT, {"header": False}, "gets 2 columns"),
        ("csv", "a;1,5\n", {"x": {"columns": "c1"}}, {"header": False}, "--delimiter ';'"),
        ("csv", "5,6\n", {"x": {"columns": "c1"}}, {}, "no column 'c1'.*--no-header"),
        ("csv", "a,,c\n1,2,3\n", ALL, {}, "row 2: column 2 holds a value but has no name"),
        ("csv", "text,label\na,\n", BOTH, {}, "row 2, column 'label': the cell is empty"),
        ("csv", "1\n", ALL, {"delimiter": "::"}, "--delimiter: '::'"),
        ("csv", "1\n", ALL, {"decimal": "dot"}, "--decimal: 'dot'"),
        ("csv", "1\n", ALL, {"skip_lines": -1}, "--skip-lines: -1"),
        ("json", "[1]", ALL, {"header": False}, "are for .csv"),
        ("json", '{"inputs": {"x": [1]}, "x": [2]}', ALL, {}, "both under"),
        ("jsonl", '{"x": 1}', {"x": {"columns": ["x", "y"]}}, {}, "no column 'y'"),
    ],
)
def test_a_refusal_names_its_cause(suffix, content, inputs, options, pattern, tmp_path):
    with pytest.raises(UserError, match=pattern):
        read(tmp_path, suffix, content, inputs, **options)


def test_a_delimiter_is_exact_unless_a_space_follows_it(tmp_path):
    file = "csv", "label, text\n1, a\n", TEXT
    assert read(tmp_path, *file, delimiter=",") == [" a"]
    assert read(tmp_path, *file, delimiter=", ") == ["a"]


def test_one_input_shows_the_decimal_mark_of_another(tmp_path):
    assert read(tmp_path, "tsv", "a\tb\n1.250\t0,5\n", {"a": {}, "b": {}}) == [[1250], [0.5]]


def test_a_key_with_the_inputs_name_hides_no_column(tmp_path):
    inputs = {"x": {"columns": ["x", "y"]}}
    assert read(tmp_path, "jsonl", '{"x": 1, "y": 2}', inputs) == [[1, 2]]
    assert read(tmp_path, "jsonl", '{"x": [1, 2]}', inputs) == [[1, 2]]


def test_an_unused_key_named_inputs_hides_no_input(tmp_path):
    assert read(tmp_path, "json", json.dumps({"inputs": [1], "x": [2]}), ALL) == [2]


def test_arrays_saved_one_after_another_are_refused(tmp_path):
    file = io.BytesIO()
    np.save(file, [1])
    np.save(file, [2])
    with pytest.raises(UserError, match="several arrays"):
        read(tmp_path, "npy", file.getvalue(), ALL)
