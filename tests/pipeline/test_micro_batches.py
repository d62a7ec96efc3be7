"""Whatever the model, a step in micro-batches has the whole batch's gradient."""

import contextlib
import logging

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import InputError
from tests.pipeline import row_graphs
from tests.pipeline.row_graphs import audit_after, own

pytestmark = pytest.mark.usefixtures("ray_cluster")

IDS = {"dtype": "int64"}


def module(name, type, *inputs, **args):
    return {"name": name, "type": type, "inputs": list(inputs), "args": args}


def scores(source="x", width=3):
    return module("scores", "Linear", source, in_features=4, out_features=width)


def pipeline_of(inputs, *modules, **fields):
    spec = {"dtype": "float64", "inputs": inputs, "modules": list(modules)}
    spec |= {"loss": modules[-1]["name"], "optimizer": {"type": "SGD", "args": {"lr": 1}}}
    return hetero.Pipeline(spec | fields)


def step_like_plain_torch(pipeline, plain, loss_of, batch, micro_batches=4):
    """The step's note. `plain` has the pipeline's modules with weights, by name."""
    plain = nn.ModuleDict(plain).double()
    plain.load_state_dict(pipeline.state_dict())
    plain.zero_grad()
    loss = loss_of(plain, **batch)
    loss.backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    result = pipeline.train_step(batch, micro_batches)
    assert result["loss"] == pytest.approx(loss.item())
    assert_close(pipeline.state_dict(), plain.state_dict())
    return result.get("note")


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def test_ignored_targets_that_a_module_computes_keep_the_batch_whole(caplog):
    labels = torch.tensor([[-100, 0], [-100, 1], [2, 0], [1, 1], [0, 2], [2, 2], [1, 0], [0, 1]])
    with pipeline_of(
        {"x": {}, "labels": IDS},
        scores(),
        module("tasks", "Chunk", "labels", chunks=2, dim=1),
        module("first", "Flatten", "tasks.0", start_dim=0),
        module("error", "CrossEntropyLoss", "scores", "first"),
    ) as pipeline:
        for _ in range(2):
            note = step_like_plain_torch(
                pipeline,
                {"scores": nn.Linear(4, 3)},
                lambda m, x, labels: nn.functional.cross_entropy(m.scores(x), labels[:, 0]),
                {"x": randn(8, 4), "labels": labels},
            )
        assert "module 'error' (CrossEntropyLoss)" in note
        assert pipeline.plan.notes == (note,)
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert sum(note in each for each in warnings) == 1


def test_time_offsets_and_batch_statistics_are_not_cut():
    plain = {"lstm": nn.LSTM(4, 4), "bag": nn.EmbeddingBag(9, 4), "norm": nn.BatchNorm1d(4)}

    def loss_of(m, x, ids, offsets):
        return nn.functional.mse_loss(m.lstm(x)[1][0][0], m.norm(m.bag(ids, offsets)))

    with pipeline_of(
        {"x": {}, "ids": IDS, "offsets": IDS},
        module("lstm", "LSTM", "x", input_size=4, hidden_size=4),
        module("last", "Flatten", "lstm.1.0", start_dim=0, end_dim=1),
        module("bag", "EmbeddingBag", "ids", "offsets", num_embeddings=9, embedding_dim=4),
        module("norm", "BatchNorm1d", "bag", num_features=4),
        module("error", "MSELoss", "last", "norm"),
    ) as pipeline:
        even = {"x": randn(4, 4, 4), "ids": torch.arange(4), "offsets": torch.tensor([0, 0, 1, 2])}
        uneven = {"x": randn(7, 2, 4), "ids": torch.arange(5), "offsets": torch.tensor([0, 2])}
        assert "module 'lstm'" in step_like_plain_torch(pipeline, plain, loss_of, even, 2)
        assert "module 'lstm'" in step_like_plain_torch(pipeline, plain, loss_of, uneven, 2)
        assert step_like_plain_torch(pipeline, plain, loss_of, uneven, 1) is None


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("CentredInTraining", "from module 'mixer'"),
        ("Gated", "the gradient of 'mixer.gate' in module 'mixer'"),
        ("MixedInBackward", "the gradient of 'scores.weight'"),
    ],
)
def test_a_users_module_that_mixes_rows_is_found_out(kind, named):
    with pipeline_of(
        {"x": {}, "y": {}},
        scores(),
        module("mixer", own(kind), "scores") | {"worker": "second"},
        module("bent", "Tanh", "mixer"),
        module("error", "MSELoss", "bent", "y"),
    ) as pipeline:
        assert pipeline.plan.notes == ()
        for seed in range(2):
            note = step_like_plain_torch(
                pipeline,
                {"scores": nn.Linear(4, 3), "mixer": getattr(row_graphs, kind)()},
                lambda m, x, y: nn.functional.mse_loss(m.mixer(m.scores(x)).tanh(), y),
                {"x": randn(8, 4, seed=seed), "y": randn(8, 3, seed=seed + 9)},
            )
        assert named in note
        assert pipeline.plan.notes == (note,)


def test_a_mean_that_is_not_over_rows_is_found_out_when_targets_are_first_ignored():
    labels = torch.arange(12) % 3
    with pipeline_of(
        {"x": {}, "labels": IDS},
        scores(),
        module("error", own("MaskedMean"), "scores", "labels") | {"reduction": "mean"},
    ) as pipeline:
        notes = [
            step_like_plain_torch(
                pipeline,
                {"scores": nn.Linear(4, 3)},
                lambda m, x, labels: nn.functional.cross_entropy(m.scores(x), labels),
                {"x": randn(12, 4), "labels": each},
            )
            for each in (labels, labels, labels.index_fill(0, torch.tensor([7]), -100))
        ]
    assert notes[:2] == [None, None]
    assert "module 'error'" in notes[2]


@pytest.mark.parametrize(("noisy_input", "untried_parts"), [("x", 4), ("kept", 1)])
def test_a_trial_lets_noise_pass_and_leaves_no_trace(noisy_input, untried_parts):
    """A module that keeps books takes its batch whole."""
    modules = (
        module("kept", own("Bookkeeper"), "x"),
        module("audit", own("Audit"), "x"),
        module("noisy", own("Noisy"), noisy_input),
        module("error", "MSELoss", "noisy", "x"),
    )
    optimizer = {"type": "SGD", "args": {"lr": 0.1}, "update_during_backward": True}
    untried = optimizer | {"allow_inexact_micro_batches": True}
    with contextlib.ExitStack() as stack:
        pipelines = [
            stack.enter_context(
                pipeline_of({"x": {}}, *modules, outputs=["audit", "kept"], optimizer=each)
            )
            for each in (optimizer, untried)
        ]
        for seed in range(2):
            batch = {"x": randn(8, 3, 4, seed=seed)}
            first = pipelines[0].train_step(batch, 4)
            assert bool(first.pop("note", None)) == (untried_parts == 1)
            assert first == pipelines[1].train_step(batch, untried_parts)
        assert_close(*(each.state_dict() for each in pipelines), rtol=0, atol=0)
        audits = [each.compute({"x": [0.0]}, ["audit"])["audit"] for each in pipelines]
        assert audits[0] == audits[1]
        assert audits[0]["counts"] == audit_after(16 * (noisy_input == "kept"))["counts"]


def test_inputs_that_must_have_the_same_rows_are_refused_before_they_broadcast():
    error = module("error", "MSELoss", "scores", "y")
    with (
        pipeline_of({"x": {}, "y": {}}, scores(), error) as pipeline,
        pytest.raises(InputError, match="'y' has 1 rows but 'x' has 8"),
    ):
        pipeline.train_step({"x": randn(8, 4), "y": randn(1, 3)})
