"""`--checkpoint` as a URL, in an S3 on loopback."""

import contextlib
import itertools
import json
import shutil
import signal
import threading
from pathlib import Path

import pytest
from moto.s3.models import S3Backend

from hetero.data.stores import Url, locate
from hetero.errors import ConflictError
from hetero.storage.stored_folder import StoredFolder, stored_folder
from tests.jobs.support import FIXTURE, Training, contents, keys_in
from tests.server import PATIENCE

URL = "s3://bucket/run"
SPEC = """
inputs: {x: {shape: [-1, 1], columns: [x]}}
modules: [{name: y, type: Linear, args: {in_features: 1, out_features: 2}}, {name: c, type: L1Cost}]
loss: c
optimizer: {type: Adam, args: {lr: 0.1}}
"""
TRAIN = "train s.yaml --data d.csv --validation d.csv --batch-size 2"
COMPARED = ("weights.safetensors", "best.safetensors", "history.csv", "validation.jsonl")


class Killed(BaseException):
    pass


@pytest.fixture
def files(command, bucket):
    Path("s.yaml").write_text(SPEC)
    Path("d.csv").write_text("x\n1\n2\n3\n4")


def assert_as_if_local(command, bucket, epochs):
    command(f"{TRAIN} --epochs {epochs} --checkpoint local")
    for name in COMPARED:
        assert contents(bucket, f"run/{name}") == Path("local", name).read_bytes(), name


def save(folder, text):
    for name in "ab":
        (folder.local / name).write_text(text)
    folder.upload()


def state(url=URL):
    with stored_folder(locate(url), "ab") as folder:
        return [(folder.local / name).read_text() for name in "ab"]


def test_training_resumes_from_the_store_alone(command, bucket, files):
    command(f"{TRAIN} --epochs 2 --checkpoint {URL}")
    done = command(f"{TRAIN} --epochs 4 --checkpoint {URL}/ --weights {URL}/weights.safetensors")
    assert f"resuming from step 4, saved in {URL}" in done.stderr
    assert done.result["weights"] == f"{URL}/weights.safetensors"
    assert done.result["best"]["weights"] == f"{URL}/best.safetensors"
    assert_as_if_local(command, bucket, 4)
    assert len([key for key in keys_in(bucket) if key.endswith("complete.json")]) == 1
    refused = command(f"{TRAIN} --epochs 5 --checkpoint {URL} --batch-size 3")
    assert f"the checkpoint in {URL} was trained with --batch-size 2" in refused.stderr


@pytest.mark.parametrize("prefix", ["run", "run/saves/000000000001-0"])
def test_a_folder_that_was_copied_in_and_a_save_of_version_1_open(command, bucket, prefix):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    names = [path.name for path in Path("checkpoint").iterdir()]
    for name in names:
        bucket.upload_file(f"checkpoint/{name}", "bucket", f"{prefix}/{name}")
    if "saves" in prefix:
        listed = json.dumps({"version": 1, "files": names})
        bucket.put_object(Bucket="bucket", Key=f"{prefix}/complete.json", Body=listed)
    manifest = json.loads(Path("checkpoint/manifest.json").read_text())
    size = manifest["position"]["order"]["batch_size"]
    line = f"train spec.yaml --data data.csv --batch-size {size} --epochs 9 --checkpoint {URL}"
    result = command(line).result
    assert result["step"] - result["new_steps"] == manifest["step"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--checkpoint s3://absent/run", "no bucket 'absent'"),
        ("--checkpoint s3://bucket/d/d.csv", "is a file"),
        ("--checkpoint s3://bucket/d/run --data s3://bucket/d", "lies in the data folder"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused(command, bucket, files, flags, cause):
    bucket.upload_file("d.csv", "bucket", "d/d.csv")
    done = command(f"{TRAIN} {flags}")
    assert done.status == 2 and cause in done.stderr


def test_a_save_that_ends_before_any_one_write_leaves_a_whole_state(bucket, monkeypatch):
    def counted(write):
        def write_or_die(*arguments):
            if next(writes) == last:
                raise Killed
            write(*arguments)

        return write_or_die

    found = []
    for last in range(7):
        with stored_folder(locate(f"{URL}{last}"), "ab") as folder:
            save(folder, "old")
            with monkeypatch.context() as patch, contextlib.suppress(Killed):
                writes = itertools.count()
                patch.setattr(Url, "upload", counted(Url.upload))
                patch.setattr(Url, "copy_to", counted(Url.copy_to))
                save(folder, "newer")
        found.append(state(f"{URL}{last}"))
        with stored_folder(locate(f"{URL}{last}"), "ab") as folder:
            folder.tidy()
        assert [contents(bucket, f"run{last}/{name}").decode() for name in "ab"] == found[-1]
    assert found == [["old"] * 2] * 3 + [["newer"] * 2] * 4


def test_of_two_writers_the_first_to_save_goes_on(bucket):
    with stored_folder(locate(URL), "ab") as first, stored_folder(locate(URL), "ab") as second:
        save(first, "first")
        with pytest.raises(ConflictError, match="in use by another training run"):
            save(second, "second")
        save(first, "first again")
    assert state() == ["first again"] * 2


def test_two_saves_at_the_same_moment_leave_one_of_them_whole(bucket, monkeypatch):
    check = StoredFolder._check_is_latest
    with stored_folder(locate(URL), "ab") as first, stored_folder(locate(URL), "ab") as second:

        def check_and_be_overtaken(folder):
            check(folder)
            monkeypatch.setattr(StoredFolder, "_check_is_latest", check)
            save(second, "second")
            save(second, "second again")

        monkeypatch.setattr(StoredFolder, "_check_is_latest", check_and_be_overtaken)
        with pytest.raises(ConflictError):
            save(first, "first")
    assert state() == ["second again"] * 2 and contents(bucket, "run/a") == b"second again"


@pytest.mark.slow
def test_a_kill_during_an_upload_leaves_the_last_checkpoint(command, bucket, files, monkeypatch):
    command(f"{TRAIN} --epochs 1 --checkpoint {URL}")
    is_uploading, is_killed, put = threading.Event(), threading.Event(), S3Backend.put_object

    def put_until_killed(backend, bucket_name, key_name, *arguments, **keywords):
        if key_name.endswith("optimizer.safetensors") and not is_killed.is_set():
            is_uploading.set()
            is_killed.wait(PATIENCE)
        return put(backend, bucket_name, key_name, *arguments, **keywords)

    monkeypatch.setattr(S3Backend, "put_object", put_until_killed)
    arguments = [Path(word).absolute() if "." in word else word for word in TRAIN.split()[1:]]
    with Training(*arguments, "--epochs", "3", "--checkpoint", URL, "--in-process") as training:
        assert is_uploading.wait(PATIENCE), training.log
        training.process.send_signal(signal.SIGKILL)
    is_killed.set()
    done = command(f"{TRAIN} --epochs 3 --checkpoint {URL}")
    assert "resuming from step 2" in done.stderr
    assert_as_if_local(command, bucket, 3)
