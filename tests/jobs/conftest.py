import shutil

import pytest

from tests.jobs.support import FIXTURE


@pytest.fixture
def saved(tmp_path):
    """A copy of the version 1 checkpoint, with its spec and data beside it."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    return tmp_path / "checkpoint"
