import errno
import io
import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch

from hetero.data.results.whole import write_outputs
from hetero.errors import StorageError, UserError
from tests.data.test_csv import NAMED, VALUES, read


def saved(save, *arguments, **named):
    buffer = io.BytesIO()
    save(buffer, *arguments, **named)
    return buffer.getvalue()


def lines(rows):
    return "\r\n\r\n".join(map(json.dumps, rows))


BY_COLUMN = [dict(zip("abc", row, strict=True)) for row in VALUES]
FILES = {
    "named.json": json.dumps({"x": VALUES, "unused": 1}),
    "request.json": json.dumps({"inputs": {"x": VALUES}}).encode("utf-16"),
    "bare.JSON": json.dumps(VALUES),
    "records.json": json.dumps(BY_COLUMN),
    "named.jsonl": lines({"x": row} for row in VALUES),
    "columns.jsonl": lines(BY_COLUMN),
    "bare.ndjson": lines(VALUES),
    "fortran.npy": saved(np.save, np.asfortranarray(VALUES)),
    "named.npz": saved(np.savez_compressed, x=VALUES, unused=[1]),
    "bare.npz": saved(np.savez, VALUES),
    "data.safetensors": safetensors.torch.save({"x": torch.tensor(VALUES)}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_values(name, tmp_path):
    assert read(tmp_path, FILES[name], NAMED, name) == {"x": VALUES}


def test_json_lines_hold_several_inputs(tmp_path):
    inputs = {"text": {"dtype": "string"}, "label": {"dtype": "int64", "shape": [-1, 1]}}
    content = '{"text": "a\u2028b", "label": 1}\n{"label": 0, "text": "c"}\n'
    values = read(tmp_path, content, inputs, "data.jsonl")
    assert values == {"text": ["a\u2028b", "c"], "label": [[1], [0]]}


BAD = {
    "data.xlsx": (b"", "use one of .csv"),
    "cut.json": ('{"x":\n[1,', "line 2, column 4: not valid JSON"),
    "twice.json": ('{"x": 1, "x": 2}', "'x' is repeated"),
    "deep.json": ("[" * 100_000, "deeply nested"),
    "lines.json": (lines(VALUES), r"\.jsonl"),
    "misnamed.json": ('{"X": []}', "did you mean 'X'"),
    "ragged.json": ("[[1, 2, 3], [4]]", "ragged"),
    "cut.jsonl": ("[1, 2, 3]\n\n[4", "line 3"),
    "lacking.jsonl": ('{"x": [1, 2, 3]}\n{}', "line 2: 'x' is missing"),
    "null.jsonl": (lines([BY_COLUMN[0], {"a": 1, "b": None, "c": 3}]), "line 3, key 'b': None"),
    "narrow.npy": (saved(np.save, np.ones((2, 2))), r"shape \[2, 2\]"),
    "objects.npy": (saved(np.save, np.array([{}])), "Python objects"),
    "cut.npy": (FILES["fortran.npy"][:-9], "save it again"),
    "cut.npz": (FILES["named.npz"][:-9], "save it again"),
    "cut.safetensors": (FILES["data.safetensors"][:-9], "save it again"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_cause(name, tmp_path):
    content, pattern = BAD[name]
    with pytest.raises(UserError, match=f"{name}.*{pattern}"):
        read(tmp_path, content, NAMED, name)


def test_one_array_cannot_feed_two_inputs(tmp_path):
    with pytest.raises(UserError, match="inputs are x, y"):
        read(tmp_path, FILES["fortran.npy"], {"x": {}, "y": {}}, "data.npy")


MATRIX = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
OUTPUTS = {"file": MATRIX, "parts": (MATRIX.T, {"cost": torch.tensor(2.5).bfloat16()}, None)}


@pytest.mark.parametrize(
    ("name", "load"), [("out.npz", np.load), ("out.safetensors", safetensors.torch.load_file)]
)
def test_nested_outputs_are_named_like_references(name, load, tmp_path):
    write_outputs(tmp_path / name, OUTPUTS)
    assert {key: value.tolist() for key, value in load(tmp_path / name).items()} == {
        "file": [[1, 2], [3, 4]],
        "parts.0": [[1, 3], [2, 4]],
        "parts.1.cost": 2.5,
    }


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "out.json"
    write_outputs(path, {"cost": torch.tensor(1)})

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(StorageError, match="No space left"):
        write_outputs(path, OUTPUTS)
    assert json.loads(path.read_text()) == {"outputs": {"cost": 1}}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES, errno.EIO, errno.EMFILE])
def test_only_a_full_disk_is_told_to_free_space(number, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(StorageError, match=os.strerror(number)) as caught:
        write_outputs(tmp_path / "out.json", OUTPUTS)
    assert ("free some space" in str(caught.value)) is (number == errno.ENOSPC)
