"""A `bytes` input of a table names one file a row."""

import pytest

from hetero.data import read_data
from hetero.errors import InputError
from hetero.spec import PipelineSpec


def read_files(folder, columns):
    for name in "abcd":
        (folder / name).write_text(name.upper())
    (folder / "table.csv").write_text("x,y\na,b\nc,d\n")
    spec = PipelineSpec.model_validate(
        {
            "inputs": {"file": {"dtype": "bytes", "columns": columns}},
            "modules": [{"name": "same", "type": "Identity", "device": "cpu", "inputs": ["file"]}],
        }
    )
    return read_data(folder / "table.csv", spec, ["file"])["file"]


def test_one_column_gives_each_row_its_file(tmp_path):
    assert read_files(tmp_path, ["y"]) == [b"B", b"D"]


def test_several_columns_are_refused(tmp_path):
    with pytest.raises(InputError, match="input 'file' holds one text a row, but gets 2 columns"):
        read_files(tmp_path, ["x", "y"])
