"""Clips and pictures of different sizes in one batch, beside transformers on each alone."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from typer.testing import CliRunner

import hetero
from hetero.cli.main import app
from hetero.errors import ModuleError
from hetero.spec import parse_spec
from tests.pretrained.support import clip, hf, running, spec_of, transformers

FILES = {"file": {"dtype": "bytes"}}
CLIPS = [clip(0.2), clip(0.5, 0.1), clip(0.2, 0.7), clip(0.3)]


def save_wav2vec2(folder, head, has_mask=False):
    """With no tokenizer. Gives a function from a clip's samples to the model's result."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"conv_dim": [8, 8], "conv_stride": [20, 16], "conv_kernel": [20, 16]}
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(**sizes, num_hidden_layers=1, initializer_range=0.3)
    model = getattr(transformers, f"Wav2Vec2{head}")(config).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=has_mask)
    model.save_pretrained(folder)
    extractor.save_pretrained(folder)
    return lambda samples, **more: model(
        **extractor(samples, sampling_rate=16000, return_tensors="pt"), **more
    )


def modules_of(folder):
    return hf("features", "Processor", folder), hf("model", "Model", folder)


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForCTC"])
def test_each_clip_gets_its_answer_alone(tmp_path, head, has_mask):
    alone = save_wav2vec2(tmp_path, head, has_mask)
    with running(*modules_of(tmp_path), inputs=FILES) as pipeline, torch.no_grad():
        found = pipeline(file=[file for _, file in CLIPS])["model"]["logits"]
    assert_close(list(found.unbind()), [alone(samples).logits[0] for samples, _ in CLIPS])


def test_a_sound_classifier_by_its_name_takes_clips_up_to_a_limit(tmp_path):
    alone = save_wav2vec2(tmp_path, "ForSequenceClassification")
    spec = parse_spec(CliRunner().invoke(app, ["init", str(tmp_path)]).stdout.encode())
    with hetero.Pipeline(spec, in_process=True) as pipeline, torch.no_grad():
        found = pipeline(file=[CLIPS[0][1]])["labels"]["score"]
        assert_close(found.flatten(), alone(CLIPS[0][0]).logits.softmax(1).amax(1))
        with pytest.raises(ModuleError, match=r"lasts 121\.0 s, .* is 120 s"):
            pipeline(file=[clip(121)[1]])


def test_a_clips_frames_are_pooled_without_padding(tmp_path):
    alone = save_wav2vec2(tmp_path, "Model")
    pool = {"name": "vector", "type": "hf.Pool"}
    with running(*modules_of(tmp_path), pool, inputs=FILES) as pipeline, torch.no_grad():
        found = pipeline(file=[file for _, file in CLIPS])["vector"]
    assert_close(found, torch.cat([alone(each).last_hidden_state.mean(1) for each, _ in CLIPS]))


def test_uneven_clips_have_the_mean_of_their_losses(tmp_path):
    alone, labels = save_wav2vec2(tmp_path, "ForSequenceClassification"), torch.tensor([0, 1, 1, 0])
    inputs = {"input_values": "features.input_values", "labels": "label"}
    modules = hf("features", "Processor", tmp_path, "file"), hf("model", "Model", tmp_path, inputs)
    fields = {"inputs": FILES | {"label": {"dtype": "int64"}}, "loss": "model.loss"}
    batch = {"file": [file for _, file in CLIPS], "label": labels}
    losses = [alone(CLIPS[row][0], labels=labels[row, None]).loss.item() for row in range(4)]
    with running(*modules, **fields, optimizer="Adam") as pipeline:
        assert pipeline.evaluate([batch])["loss"] == pytest.approx(np.mean(losses))
        before = pipeline.state_dict()["model.model.classifier.weight"].clone()
        pipeline.train_step(batch)
        assert not torch.equal(pipeline.state_dict()["model.model.classifier.weight"], before)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForCTC"])
def test_a_job_whose_first_clips_are_alike_gives_each_its_answer(tmp_path, head, suffix):
    alone, clips = save_wav2vec2(tmp_path / "model", head), [CLIPS[0]] * 4 + CLIPS + [CLIPS[1]]
    (tmp_path / "clips").mkdir()
    for number, (_, file) in enumerate(clips):
        (tmp_path / f"clips/{number}.wav").write_bytes(file)
    spec = spec_of(*modules_of(tmp_path / "model"), inputs=FILES, outputs="model.logits")
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    output = tmp_path / f"out.{suffix}"
    command = ["run", tmp_path / "spec.json", "--data", tmp_path / "clips", "--output", output]
    command += ["--batch-size", 4, "--in-process"]
    CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
    if suffix == "parquet":
        rows = pytest.importorskip("pyarrow.parquet").read_table(output).to_pylist()
    else:
        rows = map(json.loads, output.read_text().splitlines())
    found = [torch.tensor(row["model.logits"]) for row in rows]
    assert_close(found, [alone(samples).logits[0] for samples, _ in clips], atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_clip_that_its_processor_would_cut_is_refused(tmp_path):
    transformers.ASTFeatureExtractor(max_length=100).save_pretrained(tmp_path)
    with running(hf("features", "Processor", tmp_path), inputs=FILES) as pipeline:
        assert pipeline(file=[clip(1)[1]])["features"]["input_values"].shape == (1, 100, 128)
        with pytest.raises(ModuleError, match=r"lasts 1\.5 s"):
            pipeline(file=[clip(1.5)[1]])


def test_each_picture_gets_its_answer_alone_if_its_processor_keeps_its_shape(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained(tmp_path)
    settings = {"image_processor_type": "ConvNextImageProcessor", "do_resize": False}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    files, expected = [], []
    for size in (20, 30), (40, 24), (20, 30):
        picture = Image.effect_noise(size, 60).convert("RGB")
        picture.save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
        expected.append(model(**processor(picture, return_tensors="pt")).logits)
    with running(*modules_of(tmp_path), inputs=FILES) as pipeline, torch.no_grad():
        assert_close(pipeline(file=files)["model"]["logits"], torch.cat(expected))


def test_uneven_clips_cross_between_workers(tmp_path, ray_cluster):
    alone = save_wav2vec2(tmp_path, "ForCTC")
    features, model = modules_of(tmp_path)
    spec = spec_of(features, model | {"device": "cuda"}, inputs=FILES, fallback="cpu")
    with hetero.Pipeline(spec) as pipeline:
        found = pipeline.submit({"file": [file for _, file in CLIPS]}).result()["model"]["logits"]
    assert_close(list(found.unbind()), [alone(samples).logits[0] for samples, _ in CLIPS])
