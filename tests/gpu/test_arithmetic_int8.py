"""8-bit weights in a GPU worker, against plain torch on the same card. It also runs on the CPU."""

import pytest
import torch
from torch.testing import assert_close

import hetero
from tests.gpu.models import CLASSES, WORDS, classifier


@pytest.fixture(scope="module")
def both(ray_cluster, device, tmp_path_factory):
    """The pipeline, and the plain model with its dequantized weights."""
    model = classifier(tmp_path_factory.mktemp("model"))
    held = {"quantize": "int8", "device": device, "worker": "far"}
    spec = {
        "inputs": {"ids": {"dtype": "int64", "shape": [-1, -1]}},
        "modules": [{"name": "model", **model.entry, **held, "inputs": {"input_ids": "ids"}}],
        "outputs": ["model.logits"],
    }
    with hetero.Pipeline(spec) as pipeline:
        given = {model.prefix + k: v * 1.5 for k, v in model.plain.state_dict().items()}
        pipeline.load_state_dict(given)
        weights = pipeline.state_dict()
        assert any(not torch.equal(weights[name], given[name]) for name in given)
        assert_close(weights, given, rtol=0, atol=0.002)
        model.plain.load_state_dict({k.removeprefix(model.prefix): v for k, v in weights.items()})
        yield pipeline, model.plain.to(device)


@pytest.mark.parametrize("shape", [(1, 1), (16, 24)])
def test_answers_and_the_gradients_of_what_stays_in_floats(both, device, shape):
    pipeline, plain = both
    ids, weighing = torch.randint(WORDS, shape), torch.randn(shape[0], CLASSES)
    pipeline.zero_grad()
    plain.zero_grad()
    found, expected = pipeline(ids)["model.logits"], plain(ids.to(device))["logits"].cpu()
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
    for logits in (found, expected):
        (logits * weighing).sum().backward()
    gradients = {k: v for k, v in pipeline.gradients().items() if v is not None}
    assert gradients
    for name, gradient in gradients.items():
        weight = plain.get_parameter(name.removeprefix("model.").removeprefix("model."))
        assert_close(gradient.cpu(), weight.grad.cpu(), rtol=1e-3, atol=1e-3)


def test_what_it_saves_loads_to_the_bit(both, tmp_path):
    pipeline, _ = both
    digest = pipeline.digest_of_weights()
    pipeline.save_checkpoint(tmp_path)
    pipeline.load_checkpoint(tmp_path)
    assert pipeline.digest_of_weights() == digest
