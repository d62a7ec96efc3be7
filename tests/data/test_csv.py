import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetero.data import read_data
from hetero.errors import UserError
from hetero.spec import load_spec
from tests.spec.test_fields import DIGITS

CLEAN = "a,b,c\n1.5,-2,1234.25\n0.125,4,6\n"
VALUES = [[1.5, -2, 1234.25], [0.125, 4, 6]]
NAMED = {"x": {"shape": [-1, 3], "columns": "a:c"}}


def read(folder, content, inputs, name="data.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    spec = load_spec({"inputs": inputs, "modules": [{"name": "m", "type": "ReLU", "inputs": []}]})
    values = read_data(path, spec, spec.inputs)
    return {
        key: value if isinstance(value, list) else value.tolist() for key, value in values.items()
    }


def test_digits_are_what_numpy_reads():
    path = DIGITS.with_suffix(".csv")
    expected = np.loadtxt(path, delimiter=",", skiprows=1, dtype=np.float32)[:, :64]
    pixels = read_data(path, load_spec(DIGITS), ["pixels"])["pixels"]
    torch.testing.assert_close(pixels, torch.from_numpy(expected), rtol=0, atol=0)


AS_SAVED = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'a,b,c\n"1,5",-2,"1234,25"\n"0,125",4,6',
    "grouped thousands": "a;b;c\n1,500;-2;1.234,25\n0,125;4;6",
    "spaced thousands": "a;b;c\n1,5;\N{MINUS SIGN}2;1\N{NO-BREAK SPACE}234,25\n1,25E-1;4;6",
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n \n"),
    "title": "Results; spring, 24th week\n\n" + CLEAN,
    "padded title": "Results,,\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "header case": CLEAN.upper(),
    "spaces": CLEAN.replace(",", " , "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "pandas index": ",a,b,c\n0,1.5,-2,1234.25\n1,0.125,4,6\n",
    "joined files": "a,b,c\n1.5,-2,1234.25\na,b,c\n0.125,4,6\n",
}


@pytest.mark.parametrize("inputs", [NAMED, {"x": {}}], ids=["named columns", "all columns"])
@pytest.mark.parametrize("variant", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_clean_values(variant, inputs, tmp_path):
    assert read(tmp_path, AS_SAVED[variant], inputs) == {"x": VALUES}


@pytest.mark.parametrize(
    ("content", "declared", "expected"),
    [
        ("1,2\n3,4\n", {}, [[1, 2], [3, 4]]),
        ("x,y\n1,2\n", {}, [1]),
        ("x,y\n1,2\n", {"shape": [-1, 2]}, [[1, 2]]),
        ("a,b\n1,2\n", {"columns": ["b", "a"]}, [[2, 1]]),
        ("a,A\n1,2\n", {"columns": ["A"]}, [[2]]),
        ("a,b,c,d\n1,2,3,4\n", {"shape": [-1, 2, 2]}, [[[1, 2], [3, 4]]]),
        ("a,b\n1,2\n", {"shape": [2]}, [1, 2]),
        ("x\n1,5\n2\n", {}, [1.5, 2]),
        ("x\n9007199254740993\n2.0\n", {"dtype": "int64"}, [2**53 + 1, 2]),
        ("x\nTRUE\nfalse\n", {"dtype": "bool"}, [True, False]),
        ('n,x\n1,"so, ""good""\nyes"\n', {"dtype": "string"}, ['so, "good"\nyes']),
        ("x\nplain, unquoted\nx\n", {"dtype": "string"}, ["plain, unquoted", "x"]),
    ],
)
def test_columns_fill_the_declared_input(content, declared, expected, tmp_path):
    assert read(tmp_path, content, {"x": declared}) == {"x": expected}


def test_several_inputs_share_a_file(tmp_path):
    inputs = {"x": {"columns": "a:b"}, "user_id": {"dtype": "int64"}}
    values = read(tmp_path, "a,b,note,User ID\n1,2,,7\n", inputs)
    assert values == {"x": [[1, 2]], "user_id": [7]}


@pytest.mark.parametrize(
    ("content", "inputs", "pattern"),
    [
        ("Title\n\na,b,c\n1,2,3\n4,,6", NAMED, "row 5, column 'b': the cell is empty"),
        ('x\n1\n""\n', {"x": {}}, "row 3, column 'x': the cell is empty"),
        ("a,b,c\n1,n/a,3", NAMED, "row 2, column 'b': 'n/a' is not a number"),
        ("a,b,c\n1,1_0,3", NAMED, "'1_0' is not a number"),
        ("a;b;c\n1;2;01.02.2024", NAMED, "column 'c': '01.02.2024' is not a number"),
        ("a;b;c\n1;1.234;3", NAMED, "row 2, column 'b': '1.234' may mean 1234 or 1.234"),
        ('a,b,c\n1,"1,234",3', NAMED, "row 2, column 'b': '1,234' may mean"),
        ("a,b,c\n1,2", NAMED, "row 2, column 'c': the row ends"),
        ("a,b,c\n1,5,2,3", NAMED, "row 2, column 4: the row has 4 cells"),
        ("size\n1,5\n2,5", {"x": {}}, "row 2, column 2"),
        ("1,oops\n3,4", {"x": {}}, "row 1, column '2': 'oops'"),
        ('a,b,c\n1,2,3\n"4,5,6', NAMED, "row 3: not valid CSV"),
        ("a,b,c,A\n1,2,3,4", {"x": {"columns": ["c", "b", "a "]}}, "1 and 4 are both named"),
        ("c,b,a\n1,2,3", NAMED, "'c' comes before 'a'"),
        ("a,b,new,c\n1,2,3,4", NAMED, r"4 column\(s\), but the spec declares the shape \[-1, 3\]"),
        ("lable\n1", {"x": {"columns": "label"}}, "did you mean 'lable'"),
        ("x\n1\n257", {"x": {"dtype": "uint8"}}, "row 3, column 'x': 257 does not fit uint8"),
        ("x\n1.5", {"x": {"dtype": "int64"}}, "row 2, column 'x': 1.5 does not fit int64"),
        ("a,b,c\n", NAMED, "no rows"),
        ("", NAMED, "no row"),
    ],
)
def test_a_fault_names_file_row_and_column(content, inputs, pattern, tmp_path):
    with pytest.raises(UserError, match=rf"data\.csv.*{pattern}"):
        read(tmp_path, content, inputs)


PIECES = st.sampled_from([*'ac,,,;\t\n\n\r".-e 0112', "nan", "a,b,c\n", "\0", "9" * 30])


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.lists(PIECES, max_size=25), st.sampled_from([None, "a:c"]), st.booleans())
def test_any_text_is_read_or_is_a_user_error(tmp_path_factory, pieces, columns, whole):
    inputs = {"x": {"columns": columns, "dtype": "int32" if whole else "float32"}}
    try:
        assert read(tmp_path_factory.getbasetemp(), "".join(pieces), inputs)["x"]
    except UserError as error:
        assert "data.csv" in str(error)
