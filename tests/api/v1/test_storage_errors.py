"""A write that fails is told by its own cause, and not always as a full disk."""

import contextlib
import resource
import shutil
import sqlite3

import psutil
import pytest

from hetero.errors import CheckpointError, StorageError
from hetero.service.state import Record, StateFolder
from tests.api.support import assert_error
from tests.service.test_state_folder import first_run, opened, spec_of, start

WEIGHTS = "/v1/pipelines/digits/weights"


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [(resource.RLIMIT_NOFILE, 10, "open files"), (resource.RLIMIT_FSIZE, 1000, "size of a file")],
)
def test_an_upload_that_meets_a_limit_of_the_process_names_it(rest_server, limit, value, words):
    weights = rest_server.http.get(WEIGHTS).content  # its connection stays open
    process = psutil.Process(rest_server.process.pid)
    before = process.rlimit(limit)
    process.rlimit(limit, (value, before[1]))
    try:
        response = rest_server.http.put(WEIGHTS, content=weights)
    finally:
        process.rlimit(limit, before)
    assert_error(response, 503 if limit == resource.RLIMIT_NOFILE else 507, words)
    assert "space" not in response.text
    assert rest_server.http.put(WEIGHTS, content=weights).status_code == 204


def test_a_folder_that_has_gone(tmp_path):
    with opened(tmp_path) as folder:
        shutil.rmtree(tmp_path / "snapshots")
        with pytest.raises(StorageError, match="see that the folder is there"):
            start(folder, Record(spec_of()))


def test_a_database_that_another_program_holds_or_has_changed(tmp_path):
    first_run(tmp_path, spec_of())
    with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite3")) as other:
        other.execute("DROP TABLE pipelines")
        with pytest.raises(StorageError, match="close the other program"):
            StateFolder(tmp_path)
    with pytest.raises(CheckpointError, match=r"no such table.*restore"):
        StateFolder(tmp_path)
