"""The checkpoint folder, with no Ray."""

import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from hetero.errors import CheckpointError, StorageError
from hetero.storage import checkpoint, manifests, tensor_file
from hetero.storage.checkpoint import Manifest, open_checkpoint, write_checkpoint
from hetero.worker.state.weights import ChunkedStateDict

FILES = ["manifest.json", "optimizer.safetensors", "weights.safetensors"]


def save(folder, step):
    weights = ChunkedStateDict({"fit.weight": torch.full((3, 4000), float(step))})
    state = ChunkedStateDict({"fit.weight/step": torch.tensor(float(step))})
    write_checkpoint(folder, Manifest("line", step, "Adam", {"at": step}), weights, state)


def step_in(folder):
    """Every part must be from the same save."""
    opened = open_checkpoint(folder)
    if opened is None:
        return None
    step = opened.manifest.step
    assert opened.manifest.position == {"at": step}
    for file in (opened.weights, opened.optimizer_state):
        (tensor,) = safetensors.torch.load_file(file.path).values()
        assert (tensor == step).all()
    return step


def states_during(action, folder):
    """What a kill would leave before each line of the saving code: each new state, as a copy."""
    sources = {checkpoint.__file__, manifests.__file__, tensor_file.__file__}
    states = []

    def look(frame, event, _):
        if frame.f_code.co_filename not in sources:
            return None
        state = {path.name: path.read_bytes() for path in folder.iterdir()}
        if state not in states:
            states.append(state)
        return look

    tracer = sys.gettrace()
    sys.settrace(look)
    try:
        action()
    finally:
        sys.settrace(tracer)
    return states


def restore(folder, state):
    shutil.rmtree(folder)
    folder.mkdir()
    for name, content in state.items():
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("old", [None, 1])
def test_a_save_killed_at_any_moment_opens_as_the_old_or_the_new(tmp_path, old):
    if old:
        save(tmp_path, old)
    steps = []
    for state in states_during(lambda: save(tmp_path, 2), tmp_path):
        restore(tmp_path, state)
        steps.append(step_in(tmp_path))
    assert len(steps) >= 10
    assert [step for step, _ in itertools.groupby(steps)] == [old, 2]


def test_so_does_a_save_that_follows_a_killed_one(tmp_path):
    save(tmp_path, 1)
    for first in states_during(lambda: save(tmp_path, 2), tmp_path):
        restore(tmp_path, first)
        survivor = step_in(tmp_path)
        restore(tmp_path, first)
        for second in states_during(lambda: save(tmp_path, 3), tmp_path):
            restore(tmp_path, second)
            assert step_in(tmp_path) in (survivor, 3)
        assert sorted(os.listdir(tmp_path)) == FILES


@pytest.mark.parametrize(("owner", "operation"), [(os, "fsync"), (Path, "replace"), (Path, "open")])
def test_a_full_disk_at_any_operation_is_an_error_that_damages_nothing(tmp_path, owner, operation):
    real = getattr(owner, operation)
    for step in itertools.count(1):
        save(tmp_path, 0)
        calls = itertools.count(1)

        def failing(*arguments, calls=calls, step=step):
            if next(calls) == step:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(owner, operation, failing)
                save(tmp_path, step)
        except StorageError as error:
            assert "No space left" in str(error)
            assert step_in(tmp_path) in (0, step)
        else:
            break
    assert step > 3


def flip_middle_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def take_from_another_save(path):
    save(path.parent.parent / "other", 9)
    shutil.copy(path.parent.parent / "other" / path.name, path)


def replace_with_folder(path):
    path.unlink()
    path.mkdir()


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "not text": lambda path: path.write_bytes(b'{"\xff": 1}'),
    "other JSON": lambda path: path.write_text("[1]"),
    "one bit": flip_middle_bit,
    "a folder": replace_with_folder,
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named(saved, name, damage):
    DAMAGE[damage](saved / name)
    with pytest.raises(CheckpointError, match=f"{saved} is damaged: {name} "):
        open_checkpoint(saved)


@pytest.mark.parametrize("name", FILES)
def test_files_of_two_saves_do_not_mix(saved, name):
    take_from_another_save(saved / name)
    with pytest.raises(CheckpointError, match="does not match"):
        open_checkpoint(saved)


def test_a_later_version_is_not_called_damaged(saved):
    manifest = saved / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(CheckpointError, match=r"version 2.*upgrade hetero"):
        open_checkpoint(saved)


def test_version_1_opens(saved):
    opened = open_checkpoint(saved)
    manifest = opened.manifest
    assert (manifest.pipeline, manifest.step, manifest.optimizer) == ("line", 6, "Adam")
    assert opened.weights.describe()["fit.weight"] == (torch.float32, (1, 2))
    assert "fit.bias/exp_avg_sq" in opened.optimizer_state.describe()
