"""One loop of training meets every kind of interruption, and is then held against a calm one."""

import contextlib
import json
import os
import pty
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
import safetensors.torch
import torch

from benchmarks.faulting.rig import end_all
from hetero.errors import ConflictError
from hetero.storage.checkpoint import open_checkpoint
from hetero.storage.folder_lock import locked_folder
from tests import forking
from tests.jobs.support import Training, history_of
from tests.server import PATIENCE, is_running, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SPEC = """
name: noisy
fallback: cpu
inputs: {x: {shape: [-1, 5]}, y: {shape: [-1, 2]}}
modules:
  - {name: first, type: Linear, args: {in_features: 5, out_features: 16}, inputs: [x]}
  - {name: norm, type: BatchNorm1d, args: {num_features: 16}}
  - {name: dropout, type: Dropout, args: {p: 0.2}, device: cuda}
  - {name: second, type: Linear, args: {in_features: 16, out_features: 2}}
  - {name: error, type: MSELoss, inputs: [second, y]}
loss: {error: 1}
optimizer: {type: Adam, args: {lr: 0.01}, allow_inexact_micro_batches: true}
"""
BATCHES_PER_EPOCH = 7
ENDLESS = 1_000_000


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    home = tmp_path_factory.mktemp("inputs")
    (home / "spec.yaml").write_text(SPEC)
    x = torch.randn(54, 5, generator=torch.Generator().manual_seed(0))
    safetensors.torch.save_file({"x": x, "y": x[:, :2] * 2}, home / "data.safetensors")

    def start(folder, epochs, *flags, **keywords):
        common = [home / "spec.yaml", "--data", home / "data.safetensors", "--batch-size", 8]
        common += ["--micro-batches", 2, "--checkpoint", folder, "--epochs", epochs]
        return Training(*common, *flags, **keywords)

    return start


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("disturbed")


@pytest.fixture(scope="module")
def killed_while_saving(train, folder):
    with train(folder, ENDLESS, "--checkpoint-every", 3) as run:
        run.await_steps(folder, 10)
        workers, family = run.workers(), run.descendants()
        _freeze_within_a_save(run.process, folder)
        run.process.kill()
    yield SimpleNamespace(workers=workers, step=open_checkpoint(folder).manifest.step)
    end_all(family)  # Ray's agents take a minute to notice that they are alone


@pytest.fixture(scope="module")
def lost_worker_then_ctrl_c(train, folder, killed_while_saving):
    with train(folder, ENDLESS, "--checkpoint-every", ENDLESS) as run:
        run.await_steps(folder, killed_while_saving.step + 5)
        with pytest.raises(ConflictError), locked_folder(folder, "run"):
            pass
        run.workers()[0].kill()
        run.await_steps(folder, len(history_of(folder)) + 5)
        family = run.descendants()
        os.killpg(run.process.pid, signal.SIGINT)  # as a terminal does
        summary = run.summary(status=130)
    saved = open_checkpoint(folder).manifest.step
    return SimpleNamespace(log=run.log, summary=summary, family=family, step=saved)


@pytest.fixture(scope="module")
def terminated(train, folder, lost_worker_then_ctrl_c):
    with train(folder, ENDLESS, "--checkpoint-every", ENDLESS) as run:
        run.await_steps(folder, lost_worker_then_ctrl_c.step + 2)
        family = run.descendants()
        run.process.terminate()
        summary = run.summary(status=143)
    saved = open_checkpoint(folder).manifest.step
    return SimpleNamespace(log=run.log, summary=summary, family=family, step=saved)


@pytest.fixture(scope="module")
def completed_on_a_terminal(train, folder, terminated):
    epochs = terminated.summary["epochs"] + 2
    screen, terminal = pty.openpty()
    shown = b""
    with train(folder, epochs, stderr=terminal, env={"TERM": "xterm", "COLUMNS": "100"}) as run:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how a terminal tells that its last writer has gone
            while piece := os.read(screen, 1 << 16):
                shown += piece
        os.close(screen)
        return SimpleNamespace(epochs=epochs, summary=run.summary(), shown=shown.decode())


@pytest.fixture(scope="module")
def calm(train, tmp_path_factory, completed_on_a_terminal):
    folder = tmp_path_factory.mktemp("calm")
    flags = "--trace", folder / "trace.json"
    # Forks share one seed of Python's hashes, on which the bits must not depend.
    with train(folder, completed_on_a_terminal.epochs, *flags, env=forking.FRESH) as run:
        return SimpleNamespace(folder=folder, summary=run.summary(), log=run.log)


def _freeze_within_a_save(process, folder):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        if any(folder.glob("*.next")):
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            if any(folder.glob("*.next")):
                return
            process.send_signal(signal.SIGCONT)
        time.sleep(0.001)
    pytest.fail("no save was seen")


def test_a_kill_within_a_save_leaves_a_checkpoint_and_no_worker(killed_while_saving):
    assert killed_while_saving.step >= 9
    assert killed_while_saving.step % 3 == 0
    assert len(killed_while_saving.workers) == 2
    wait_until(lambda: not any(map(is_running, killed_while_saving.workers)))


def test_a_run_says_where_it_resumes(killed_while_saving, lost_worker_then_ctrl_c):
    assert f"resuming from step {killed_while_saving.step}," in lost_worker_then_ctrl_c.log


@pytest.mark.parametrize("name", ["lost_worker_then_ctrl_c", "terminated"])
def test_a_signal_saves_the_last_step_and_leaves_no_process(request, name):
    run = request.getfixturevalue(name)
    assert run.summary["finished"] is False
    assert run.summary["step"] == run.step
    assert run.summary["new_steps"] > 0
    assert "run the same command to resume" in run.log
    assert "SIGTERM received" not in run.log
    wait_until(lambda: not any(map(is_running, run.family)))


def test_a_terminal_shows_a_bar(completed_on_a_terminal):
    epochs, shown = completed_on_a_terminal.epochs, completed_on_a_terminal.shown
    assert "━" in shown
    assert "100%" in shown
    assert f"epoch {epochs}/{epochs}" in shown


def test_a_log_has_plain_lines(calm):
    epochs = calm.summary["epochs"]
    assert f"epoch {epochs}/{epochs}  step {epochs * BATCHES_PER_EPOCH}  loss " in calm.log
    assert "\x1b" not in calm.log


@pytest.mark.parametrize(
    "name", ["weights.safetensors", "optimizer.safetensors", "manifest.json", "history.csv"]
)
def test_the_end_has_the_bits_of_a_calm_run(folder, calm, name):
    assert (folder / name).read_bytes() == (calm.folder / name).read_bytes()


def test_the_history_has_each_step_once(folder, completed_on_a_terminal, calm):
    history = history_of(folder)
    steps = completed_on_a_terminal.epochs * BATCHES_PER_EPOCH
    assert [int(row["step"]) for row in history] == list(range(1, steps + 1))
    assert float(history[0]["loss"]) > completed_on_a_terminal.summary["loss"]
    assert completed_on_a_terminal.summary["loss"] == calm.summary["loss"]


def test_the_trace_shows_both_stages_in_both_directions(calm):
    events = json.loads((calm.folder / "trace.json").read_text())["traceEvents"]
    expected = {f"stage {index} {way}" for index in (0, 1) for way in ("forward", "backward")}
    assert expected <= {event["name"] for event in events}
