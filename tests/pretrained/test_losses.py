"""A model's own loss over batches and micro-batches, beside transformers on all the data."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hetero.errors import SpecError
from tests.pretrained.support import TEXTS, WORDS, hf, ids_of, running, save

IDS = torch.randint(4, len(WORDS), (5, 9), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(9) < torch.tensor([[0], [7], [9], [8], [3]]), -100)
SPANS = {"start_positions": torch.tensor([1, 50, 2, 3, 50]), "end_positions": IDS[:, 0] % 11}
STILL = ["attention_probs_dropout_prob", "hidden_dropout_prob", "dropout_rate"]
SGD = {"type": "SGD", "args": {"lr": 1.0}}


def batches_of(data, size):
    count = len(next(iter(data.values())))
    return [{key: data[key][at : at + size] for key in data} for at in range(0, count, size)]


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("LlamaForCausalLM", {"labels": LABELS}),
        ("BertForMaskedLM", {"labels": LABELS}),
        ("T5ForConditionalGeneration", {"labels": LABELS.flip(1)}),
        ("BertForTokenClassification", {"labels": LABELS.where(LABELS < 0, LABELS % 2)}),
        ("BertForSequenceClassification", {"labels": torch.tensor([1, -100, -100, 0, 1])}),
        ("BertForQuestionAnswering", SPANS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_loss_and_its_gradient_are_those_of_the_whole(tmp_path, kind, targets):
    model = save(tmp_path, kind, **dict.fromkeys(STILL, 0.0))
    data = {"input_ids": IDS, **targets}
    loss = model(**data).loss
    loss.backward()
    module = hf("model", "Model", tmp_path, {key: key for key in data})
    inputs = {key: {"dtype": "int64"} for key in data}
    with running(module, inputs=inputs, loss="model.loss", optimizer=SGD) as pipeline:
        for size in 1, 2, 5:
            found = pipeline.evaluate(batches_of(data, size))["loss"]
            assert found == pytest.approx(loss.item(), rel=1e-5)
        step = pipeline.train_step(data, micro_batches=5)
        trained = pipeline.state_dict()
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-5) and "note" not in step
    for name, weight in model.named_parameters():
        assert_close(trained[f"model.model.{name}"], weight - weight.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_as_their_own_labels_count_no_padding(tmp_path, side):
    model = save(tmp_path, "LlamaForCausalLM", {"padding_side": side})
    counted = [ids for ids in map(ids_of, TEXTS) if ids.shape[1] > 1]
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in counted)
    expected = pytest.approx(total / sum(ids.shape[1] - 1 for ids in counted), rel=1e-5)
    inputs = {key: f"tokens.{key}" for key in ("input_ids", "attention_mask")}
    module = hf("model", "Model", tmp_path, inputs | {"labels": "tokens.input_ids"})
    modules = hf("tokens", "Tokenizer", tmp_path), module
    with running(*modules, loss="model.loss", optimizer=SGD) as pipeline:
        for size in 1, 2, 5:
            assert pipeline.evaluate(batches_of({"text": TEXTS}, size))["loss"] == expected
        step = pipeline.train_step({"text": TEXTS}, micro_batches=2)
    assert step["loss"] == expected and "note" not in step


class MeanOverRows(nn.Module):
    def forward(self, labels):
        return labels.clamp(min=0).float().mean()


class MeanOverTokens(nn.Module):
    def forward(self, labels):
        return labels[labels >= 0].float().mean()


class Sum(nn.Module):
    def forward(self, labels):
        return labels.clamp(min=0).float().sum()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("kind", "reduction", "is_right"),
    [
        (MeanOverRows, None, True),
        (Sum, "sum", True),
        (Sum, None, False),
        (MeanOverTokens, None, False),
        (MeanOverTokens, "mean", False),
    ],
)
def test_a_users_loss_is_that_of_the_whole_or_refused(kind, reduction, is_right, size):
    data = {"labels": LABELS[[0, 1, 3, 4]]}
    module = {"name": "error", "type": f"{__name__}:{kind.__name__}", "reduction": reduction}
    expected = pytest.approx(kind()(**data).item())
    with running(module, inputs={"labels": {"dtype": "int64"}}, loss="error") as pipeline:
        assert pipeline.evaluate([data])["loss"] == expected
        if is_right:
            assert pipeline.evaluate(batches_of(data, size))["loss"] == expected
        else:
            with pytest.raises(SpecError, match="changes with the batch size"):
                pipeline.evaluate(batches_of(data, size))


def test_a_mean_over_elements_counts_those_of_each_batch():
    batches = [{"x": torch.randn(2, width), "y": torch.randn(2, width)} for width in (1, 9)]
    errors = torch.cat([(batch["x"] - batch["y"]).flatten() for batch in batches])
    module = {"name": "error", "type": "MSELoss", "inputs": ["x", "y"]}
    with running(module, inputs={"x": {}, "y": {}}, loss="error") as pipeline:
        assert pipeline.evaluate(batches)["loss"] == pytest.approx(errors.square().mean().item())


def test_a_loss_that_counts_a_tokenizers_padding_is_refused(tmp_path):
    save(tmp_path, "BertModel")
    modules = hf("tokens", "Tokenizer", tmp_path), hf("model", "Model", tmp_path)
    size = {"name": "size", "type": "L1Cost", "inputs": "model.last_hidden_state"}
    with (
        running(*modules, size, loss="size") as pipeline,
        pytest.raises(SpecError, match="changes with the batch size"),
    ):
        pipeline.evaluate(batches_of({"text": TEXTS}, 2))
