"""The fine-tuning of examples/shapes.yaml, judged by loading its weights into transformers."""

import json
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

import hetero
from tests.jobs.rows import run_job
from tests.jobs.support import Training
from tests.server import ROOT

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

RESNET, CLASSES = "microsoft/resnet-50", ["circle", "square", "triangle"]


def test_resnet_learns_the_shapes_from_their_folders(tmp_path, monkeypatch):
    train, held, weights = (tmp_path / each for each in ("train", "held", "c/best.safetensors"))
    script = [sys.executable, ROOT / "examples/make_shapes.py"]
    subprocess.run([*script, train], check=True)
    subprocess.run([*script, held, "--each", "10", "--seed", "1"], check=True)
    command = "examples/shapes.yaml --epochs 2 --batch-size 12 --in-process"
    data = "--data", train, "--validation", held
    with Training(*command.split(), *data, "--checkpoint", weights.parent) as run:
        best = run.summary()["best"]

    config = transformers.AutoConfig.from_pretrained(RESNET, num_labels=3)
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.load_state_dict(
        {k.removeprefix("model.model."): v for k, v in load_file(weights).items()}
    )
    paths = sorted(held.glob("*/*.png"))
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    processor = transformers.AutoProcessor.from_pretrained(RESNET)
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt").pixel_values
    with torch.no_grad():  # with no augmentation, as validation must be
        logits = model(functional.interpolate(pixels, 96, mode="bilinear", antialias=True)).logits
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    assert best["accuracy"] == pytest.approx(accuracy) and accuracy > 0.8
    assert best["loss"] == pytest.approx(functional.cross_entropy(logits, labels).item(), abs=1e-4)

    monkeypatch.syspath_prepend(ROOT / "examples")
    with hetero.Pipeline(ROOT / "examples/shapes.yaml", in_process=True) as tuned:
        tuned.load_weights(weights)
        run_job(tuned, held, tmp_path / "out.jsonl", size=16)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [row["best.label"] for row in rows] == [CLASSES[each] for each in logits.argmax(1)]


def test_the_augmentation_varies_pictures_only_in_training(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    module = {"name": "y", "type": "shape_steps:Augment", "args": {"size": 8}}
    pixels = torch.rand(1, 3, 8, 8).repeat(2, 1, 1, 1)
    with hetero.Pipeline({"inputs": {"x": {}}, "modules": [module]}, in_process=True) as pipeline:
        torch.testing.assert_close(pipeline(x=pixels)["y"], pixels)
        assert not torch.allclose(*pipeline.train()(x=pixels)["y"])
