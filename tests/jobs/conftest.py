import json
import shutil
import signal
import sys
from types import SimpleNamespace

import boto3
import pytest
from moto.server import ThreadedMotoServer

from hetero.cli.main import main
from tests.jobs.support import FIXTURE, SECRET, keys_in
from tests.server import free_port


@pytest.fixture
def saved(tmp_path):
    """A copy of the version 1 checkpoint, with its spec and data beside it."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    return tmp_path / "checkpoint"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """`hetero` in this process and in `tmp_path`. Each call imports the user's files anew."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(line, flags="--in-process"):
        monkeypatch.setattr(sys, "argv", f"hetero {line} {flags}".split())
        with pytest.raises(SystemExit) as ending:
            main()
        for path in tmp_path.glob("*.py"):
            sys.modules.pop(path.stem, None)
        stdout, stderr = capsys.readouterr()
        result = json.loads(stdout) if stdout else None
        return SimpleNamespace(status=ending.value.code, result=result, stderr=stderr)

    return call


@pytest.fixture(scope="session")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch, tmp_path):
    """A client of an S3 on loopback, which has an empty bucket of that name."""
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "made-up-key",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    client = boto3.client("s3")
    client.create_bucket(Bucket="bucket")
    for key in keys_in(client):
        client.delete_object(Bucket="bucket", Key=key)
    return client
