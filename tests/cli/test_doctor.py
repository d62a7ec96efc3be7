import re
from importlib import import_module, metadata

import pytest
import torch
import typer
from typer.testing import CliRunner

import hetero.kernels
from hetero.errors import ClusterError, KernelError
from hetero.kernels import compiler

command = import_module("hetero.cli.doctor")

pytestmark = pytest.mark.usefixtures("ray_cluster")
without_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="describes a machine with no GPU"
)


def doctor():
    app = typer.Typer()
    app.command()(command.doctor)
    return CliRunner().invoke(app, [], catch_exceptions=False)


def raising(error):
    def fail(*_):
        raise error

    return fail


@without_gpu
def test_a_machine_with_no_gpu_is_healthy_and_is_told_what_it_lacks(monkeypatch):
    monkeypatch.setattr(command.shutil, "which", lambda _: None)
    result = doctor()
    assert result.exit_code == 0, result.output
    for line in (
        rf"ok +torch +{re.escape(metadata.version('torch'))}",
        r"ok +L1 on cpu +matches float64",
        r"note +GPUs +none, as .*install",
        r"ok +L1 kernel +compiles for sm_90; not run",
        r"ok +node .* CPUs and 0 of 0 GPUs free",
    ):
        assert re.search(line, result.output), result.output


@without_gpu
def test_a_gpu_that_torch_cannot_use_is_a_failure(monkeypatch):
    monkeypatch.setattr(command.shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(compiler, "compile_kernel", raising(KernelError("install NVRTC")))
    result = doctor()
    assert result.exit_code == 1
    assert re.search(r"FAIL +GPUs .*install.*\nnote +L1 kernel +install NVRTC", result.output)


def test_each_fault_is_named_and_the_other_checks_still_run(monkeypatch):
    monkeypatch.setattr(metadata, "version", raising(metadata.PackageNotFoundError()))
    monkeypatch.setattr(hetero.kernels, "l1_cost", lambda x: x.double().abs().sum() * 1.001)
    monkeypatch.setattr("hetero.actors.cluster.connect", raising(ClusterError("cannot reach it")))
    result = doctor()
    assert result.exit_code == 1
    for line in (
        r"FAIL +ray +missing; run: pip install ray",
        r"note +cuda-bindings +missing; for the \[cuda\] extra, run: pip install cuda-bindings",
        r"FAIL +L1 on cpu +the L1 kernel gave a ",
        r"FAIL +cluster +cannot reach it",
    ):
        assert re.search(line, result.output), result.output


def test_a_clusters_gpus_are_checked_through_a_pipeline(monkeypatch, capsys):
    spec = command._a_cost_for_each_type_and_gpu(1) | {"fallback": "cpu"}
    monkeypatch.setattr(command, "_a_cost_for_each_type_and_gpu", lambda _: spec)
    command._check_cluster_gpus(command._Report(), 1)
    assert re.search(r"ok +L1 on gpu0 of node \w+ matches float64", capsys.readouterr().out)


@pytest.mark.gpu
def test_every_gpu_is_checked():
    result = doctor()
    assert result.exit_code == 0, result.output
    for index in range(torch.cuda.device_count()):
        assert re.search(rf"ok +L1 on cuda:{index} .*matches float64", result.output)
