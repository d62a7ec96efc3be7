"""`missing`, `classes` and `ragged`, from Python and from every format."""

import gzip
import json
import math
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetero.adapters import ragged
from hetero.data import TableOptions, conform, read_data, to_jsonable
from hetero.data.batches import join_rows, split_rows, take_rows
from hetero.data.reading.dataset import Dataset
from hetero.data.reading.pieces import Limits, Reading
from hetero.errors import InputError, SpecError
from hetero.spec import load_spec

INPUTS = {
    "label": {"classes": ["cat", "dog"], "columns": ["c0"], "shape": [-1]},
    "counts": {"shape": [-1, 2], "columns": "c1:c2", "missing": -1},
    "site": {"dtype": "string", "columns": ["c3"], "missing": "none"},
    "tags": {"dtype": "string", "columns": ["c4"], "ragged": True, "separator": "|"},
    "seen": {"dtype": "int64", "columns": ["c5"], "ragged": True},
}
RECORDS = [
    {"c0": "dog", "c1": 1.5, "c2": None, "c3": "007", "c4": ["a", "b c"], "c5": [2**53 + 1]},
    {"c0": "cat", "c1": None, "c2": 3.0, "c3": None, "c4": [], "c5": [4, 5]},
    {"c0": "cat", "c1": 2.0, "c2": 4.0, "c3": "é", "c4": ["d"], "c5": None},
]
ROWS = ["dog,1.5,,007,a|b c,9007199254740993", "cat,NA,3,,,4|5", "cat,2,4,é,d,"]
EXPECTED = {
    "label": [1, 0, 0],
    "counts": [[1.5, -1], [-1, 3], [2, 4]],
    "site": ["007", "none", "é"],
    "tags": [["a", "b c"], [], ["d"]],
    "seen": [[2**53 + 1], [4, 5], []],
}


def spec_of(inputs, *modules):
    first = {"name": "same", "type": "Identity", "inputs": [next(iter(inputs))]}
    return load_spec({"inputs": inputs, "modules": [first, *modules]})


def conformed(value, **declared):
    return conform("x", spec_of({"x": declared}).inputs["x"], value)


def read(path, inputs=INPUTS, **options):
    return to_jsonable(read_data(path, spec_of(inputs), inputs, TableOptions(**options)))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("has_header", [False, True])
def test_a_table(tmp_path, delimiter, has_header):
    lines = ["c0,c1,c2,c3,c4,c5"] * has_header + ROWS
    (tmp_path / "log.csv").write_text("\r\n".join(lines).replace(",", delimiter))
    assert read(tmp_path / "log.csv", header=None if has_header else False) == EXPECTED


def test_json_lines_and_parquet(tmp_path):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "log.parquet")
    assert read(tmp_path / "log.jsonl") == read(tmp_path / "log.parquet") == EXPECTED


@pytest.mark.parametrize(
    ("text", "separator", "expected"),
    [
        ("a|b\nc|d\n", None, [["a", "b"], ["c", "d"]]),
        ("a  b\n\nc \n", " ", [["a", "b"], [], ["c"]]),
        ("\"['a', 'b']\"\n[]\n", None, [["a", "b"], []]),
        ("\"['a', 'b']\"\n[gone]\n", "|", [["a", "b"], ["[gone]"]]),
    ],
)
def test_a_lone_column_of_lists(tmp_path, text, separator, expected):
    (tmp_path / "tags.csv").write_text(text)
    declared = {"dtype": "string", "ragged": True, "separator": separator, "columns": ["c0"]}
    assert read(tmp_path / "tags.csv", {"tags": declared}, header=False) == {"tags": expected}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("cow,1,2,s,t,1", "row 4, column 'c0': 'cow' is not one of the classes 'cat', 'dog'"),
        (",1,2,s,t,1", "row 4, column 'c0'.*`missing`"),
        ("cat,1,2,s,t,1|x", "row 4, column 'c5': 'x' is not a number"),
        ("cat,1,2,s,t,1 2", "row 4, column 'c5'.*`separator`"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, row, words):
    (tmp_path / "log.csv").write_text("\n".join([*ROWS, row]))
    with pytest.raises(InputError, match=words):
        read(tmp_path / "log.csv", header=False)


def test_without_missing_a_text_is_empty_and_a_number_an_error(tmp_path):
    assert conformed(["a", None, float("nan")], dtype="string") == ["a", "", ""]
    with pytest.raises(InputError, match=r"'x'\[1\].*`missing`"):
        conformed([1, None])
    (tmp_path / "gap.csv").write_text("x,y\n1,2\n,3\n")
    with pytest.raises(InputError, match=r"row 3, column 'x'.*`missing`"):
        read(tmp_path / "gap.csv", {"x": {"columns": ["x"]}})


def test_records_may_leave_out_keys_that_have_a_missing_value(tmp_path):
    records = [{"a": 1, "c": 3}, {"a": 4, "b": 5}, {}]
    (tmp_path / "rows.json").write_text(json.dumps(records))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    for name in ("rows.json", "rows.jsonl"):
        found = read(tmp_path / name, {"x": {"columns": "a:c", "missing": 0}})
        assert found == {"x": [[1, 0, 3], [4, 5, 0], [0, 0, 0]]}


def test_a_file_of_tensors_holds_labels(tmp_path):
    safetensors.torch.save_file({"x": torch.tensor([1, 2])}, tmp_path / "x.safetensors")
    assert read(tmp_path / "x.safetensors", {"x": {"classes": [1, 2, 3]}}) == {"x": [0, 1]}


def test_labels_and_positions():
    pets = {"classes": ["cat", "dog"], "missing": -100}
    assert conformed(["dog", " cat", None, "", 1], **pets).tolist() == [1, 0, -100, -100, 1]
    assert conformed([0, -100, float("nan")], **pets).tolist() == [0, -100, -100]
    assert conformed(torch.tensor([1, -100]), **pets).tolist() == [1, -100]
    assert conformed([5, "1", "5.0"], classes=[1, 5]).tolist() == [1, 0, 1]
    assert conformed([True], classes=["false", "true"]).tolist() == [1]
    assert to_jsonable(conformed([["dog"], []], **pets, ragged=True)) == [[1], []]
    for wrong in (torch.tensor([2]), [2], [{}], "1"):
        with pytest.raises(InputError, match="'cat', 'dog'"):
            conformed(wrong, **pets)


@pytest.mark.parametrize(("loss", "dtype"), [("BCELoss", "float32"), ("NLLLoss", "int64")])
def test_labels_have_the_type_that_their_loss_takes(loss, dtype):
    error = {"name": "error", "type": loss, "inputs": ["same", "y"]}
    assert spec_of({"x": {}, "y": {"classes": ["a"]}}, error).inputs["y"].dtype == dtype


def test_every_form_of_ragged_rows():
    rows = [torch.tensor([1, 2]), torch.tensor([], dtype=torch.int64), torch.tensor([3])]
    padded = torch.tensor([[1, 2], [9, 9], [3, 9]])
    with_gaps = torch.nested.narrow(padded, 1, 0, torch.tensor([2, 0, 1]), layout=torch.jagged)
    whole = torch.nested.nested_tensor(rows, layout=torch.jagged)
    for value in ([[1, 2], [], [3]], [(1, 2), None, rows[2].numpy()], rows, whole, with_gaps):
        found = conformed(value, dtype="int32", ragged=True)
        assert (found.layout, found.dtype) == (torch.jagged, torch.int32)
        assert to_jsonable(found) == [[1, 2], [], [3]]
    for wrong, words in [([1, 2], "not a list"), ([[1], [2, 1.5]], r"\[1\]\[1\]"), (3, "ragged")]:
        with pytest.raises(InputError, match=words):
            conformed(wrong, dtype="int32", ragged=True)
    with pytest.raises(InputError, match="`ragged: true`"):
        conformed(whole, dtype="int64")


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=2, max_size=6), st.randoms())
def test_jagged_rows_are_taken_split_and_joined_as_lists_are(rows, chance):
    batch = {"x": conformed(rows, dtype="int64", ragged=True)}
    chosen, cut = chance.choices(range(len(rows)), k=4), chance.randrange(1, len(rows))
    assert to_jsonable(take_rows(batch, torch.tensor(chosen))["x"]) == [rows[at] for at in chosen]
    parts = split_rows(batch, [cut, len(rows) - cut])
    assert [to_jsonable(part["x"]) for part in parts] == [rows[:cut], rows[cut:]]
    assert to_jsonable(join_rows(parts)["x"]) == rows
    assert ragged.is_jagged(parts[0]["x"])


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({"separator": "|"}, "ragged: true"),
        ({"ragged": True, "shape": [-1, 3]}, "any length"),
        ({"dtype": "bytes", "ragged": True}, "one file a row"),
        ({"classes": ["a", "a"]}, "repeated"),
        ({"classes": ["a"], "missing": "b"}, "not one of the classes"),
        ({"dtype": "int64", "missing": 0.5}, "whole number"),
        ({"missing": "none"}, "not a number"),
        ({"missing": [1]}, "one number or text"),
    ],
)
def test_a_wrong_declaration(declared, words):
    with pytest.raises(SpecError, match=words):
        spec_of({"x": declared})


def test_missing_fills_the_nan_that_stands_for_a_null(tmp_path):
    inputs, path = {"x": {"missing": -1}}, tmp_path / "d.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"x": [1.0, math.nan, None]}), path)
    assert read(path, inputs) == {"x": [1, -1, -1]}
    for value in ([1.0, math.nan], torch.tensor([1.0, math.nan])):
        assert conformed(value, missing=-1).tolist() == [1, -1]


@pytest.mark.parametrize("cell", ["['a' 'b c']", "\"['a', 'b c']\"", '"a, b c"'])
def test_a_list_in_a_cell_has_the_items_that_were_saved(tmp_path, cell):
    (tmp_path / "d.csv").write_text(f"id,x\n1,{cell}\n")
    inputs = {"x": {"dtype": "string", "ragged": True, "separator": ","}}
    assert read(tmp_path / "d.csv", inputs) == {"x": [["a", "b c"]]}


@pytest.mark.parametrize("is_gzipped_whole", [False, True])
def test_decimals_are_read_from_a_parquet_gz_file(tmp_path, is_gzipped_whole):
    path, ids = tmp_path / "d.parquet.gz", [Decimal(2**53 + 1), Decimal(7)]
    table = pyarrow.table({"x": [Decimal("19.50"), Decimal("0.25")], "id": ids})
    pyarrow.parquet.write_table(table, path, compression="gzip")
    if is_gzipped_whole:
        path.write_bytes(gzip.compress(path.read_bytes()))
    assert read(path, {"x": {}, "id": {"dtype": "int64"}}) == {"x": [19.5, 0.25], "id": ids}


def test_a_piece_is_bounded_by_its_decoded_bytes(tmp_path):
    texts = pyarrow.array(["x" * 100_000]).take([0] * 500)
    pyarrow.parquet.write_table(pyarrow.table({"x": texts}), tmp_path / "d.parquet")
    inputs = spec_of({"x": {"dtype": "string"}}).inputs
    dataset = Dataset(
        tmp_path / "d.parquet", Reading(inputs, (), TableOptions(), Limits(500, 10**6))
    )
    assert [piece.count for piece in dataset.pieces()] == [10] * 50
