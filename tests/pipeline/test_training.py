"""`train_step` against a plain loop in one process."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import hetero
from hetero.errors import ConflictError, InputError, ModuleError, SpecError
from hetero.worker.state.weights import Weights
from tests.pipeline.modules import Moody, own
from tests.pipeline.oracle import Oracle
from tests.pipeline.random_dags import WIDTH, random_graph, spec_of


def random_training_spec(**optimizer):
    """Each graph's values go into means and sums, some of them added up by a module."""
    graphs = [random_graph(seed, [None]) for seed in range(100, 112)]
    spec = spec_of(graphs, loss={}, optimizer=optimizer)
    for number, (inputs, _, outputs) in enumerate(graphs):
        mean, total = f"mean{number}", f"sum{number}"
        spec["modules"] += [
            {"name": mean, "type": "MSELoss", "inputs": [outputs[0], inputs[0]]},
            {"name": total, "type": "L1Cost", "inputs": [outputs[-1]], "device": "cuda"},
            {
                "name": f"small{number}",
                "type": "Scale",
                "inputs": [total],
                "args": {"factor": 0.02},
            },
            {"name": f"both{number}", "type": "Add", "inputs": [mean, f"small{number}"]},
        ]
        spec["loss"] |= {f"both{number}": 0.5} if number % 2 else {mean: 1.0, total: 0.01}
    next(module for module in spec["modules"] if module["type"] == "Linear")["frozen"] = True
    return spec


def train_both(pipeline, spec, batches):
    oracle = Oracle(spec, pipeline.state_dict()).train()
    optimizer, first_step = oracle.optimizer(), pipeline.step
    for number, (batch, micro_batches) in enumerate(batches, 1):
        optimizer.zero_grad()
        loss = oracle.loss(batch)
        loss.backward()
        result = pipeline.train_step(batch, micro_batches)
        if "clip_norm" in spec["optimizer"]:
            norm = torch.nn.utils.clip_grad_norm_(
                oracle.parameters(), spec["optimizer"]["clip_norm"]
            )
            assert result["grad_norm"] == pytest.approx(norm.item())
            assert norm > spec["optimizer"]["clip_norm"]
        optimizer.step()
        assert (result["loss"], result["step"]) == (pytest.approx(loss.item()), first_step + number)
    assert_close(pipeline.state_dict(), oracle.state_dict(), rtol=1e-9, atol=1e-9)


def random_batches(spec):
    generator = torch.Generator().manual_seed(0)
    for step in range(20):
        rows = (10, 3, 23)[step % 3]
        shape = (rows, WIDTH)
        batch = {name: torch.randn(shape, generator=generator).double() for name in spec["inputs"]}
        yield batch, 1 + step % 7


@pytest.mark.long
def test_random_dags_with_clipping_over_the_ray_link(ray_cluster):
    spec = random_training_spec(type="AdamW", args={"lr": 0.01}, clip_norm=0.5)
    with hetero.Pipeline(spec, link="ray") as pipeline:
        train_both(pipeline, spec, random_batches(spec))


@pytest.mark.slow
def test_random_dags_updating_during_backward(ray_cluster):
    args = {"lr": 0.01, "momentum": 0.9}
    spec = random_training_spec(type="SGD", args=args, update_during_backward=True)
    with hetero.Pipeline(spec) as pipeline:
        train_both(pipeline, spec, random_batches(spec))
        before, (batch, _) = pipeline.state_dict(), next(random_batches(spec))
        batch[next(iter(batch))][-1] = torch.nan
        with pytest.raises(ModuleError, match="not finite"):
            pipeline.train_step(batch, 2)
        assert_close(pipeline.state_dict(), before, rtol=0, atol=0)


CLASSIFIER = {
    "name": "classifier",
    "dtype": "float64",
    "fallback": "cpu",
    "inputs": {
        "ids": {"dtype": "int64"},
        "label": {"dtype": "int64"},
        "order": {"dtype": "float64"},
    },
    "modules": [
        {"name": "table", "type": "Embedding", "inputs": ["ids"]}
        | {"args": {"num_embeddings": 50, "embedding_dim": 6, "sparse": True}},
        {"name": "hidden", "type": "Linear", "inputs": ["table"], "device": "cuda"}
        | {"args": {"in_features": 6, "out_features": 3}},
        {"name": "logits", "type": own("Obey"), "inputs": ["hidden", "order"]},
        {"name": "entropy", "type": "CrossEntropyLoss", "inputs": ["logits", "label"]}
        | {"args": {"weight": [1.0, 2.0, 5.0]}},
    ],
    "outputs": ["logits"],
    "loss": {"entropy": 1.0},
    "optimizer": {"type": "SGD", "args": {"lr": 0.1, "momentum": 0.5}},
    "workers": {"cuda": {"replicas": 2}},
}


def labelled(seed, rows=10):
    generator = torch.Generator().manual_seed(seed)
    label = torch.randint(3, (rows,), generator=generator)
    label[:3] = -100  # ignored: with four micro-batches, the whole of the first
    ids = torch.randint(50, (rows,), generator=generator)
    return {"ids": ids, "label": label, "order": torch.zeros(rows).double()}


@pytest.fixture(scope="module")
def classifier(ray_cluster):
    with hetero.Pipeline(CLASSIFIER) as pipeline:
        train_both(pipeline, CLASSIFIER, [(labelled(step), 1 + step % 7) for step in range(20)])
        yield pipeline


def test_replicas_stay_identical(classifier):
    first, second = classifier.driver.call_each(["cuda", "cuda#1"], Weights.parameters)
    assert_close(first, second, rtol=0, atol=0)


def test_replicas_share_requests_and_each_backward_finds_its_forward(classifier):
    oracle = Oracle(CLASSIFIER, classifier.state_dict())
    before = classifier.statistics().links
    batches = [labelled(seed) for seed in range(9)]
    for outputs in [classifier(**batch) for batch in batches]:
        outputs["logits"].square().sum().backward()
    after = classifier.statistics().links
    assert all(after["cpu", to].messages > before["cpu", to].messages for to in ("cuda", "cuda#1"))
    sum(oracle(batch)["logits"].square().sum() for batch in batches).backward()
    for name, gradient in classifier.gradients().items():
        assert_close(gradient.to_dense(), oracle.get_parameter(name).grad.to_dense())


def test_a_busy_replica_is_passed_over(classifier, monkeypatch):
    dispatcher, routes, batch = classifier.driver.dispatcher, [], labelled(0)
    choose = dispatcher._least_loaded
    # With the same turn each time, only the load can tell the replicas apart.
    monkeypatch.setattr(
        dispatcher, "_least_loaded", lambda _: routes.append(choose(0)) or routes[-1]
    )
    slow = classifier.submit(batch | {"order": [Moody.DAWDLE]})
    quick = classifier.submit(batch)
    assert routes[0] != routes[1]
    assert_close(slow.result(60), quick.result(60))


def test_a_stage_holds_a_micro_batch_for_each_stage_and_each_replica_that_it_feeds(classifier):
    classifier.train_step(labelled(0, rows=64), micro_batches=32)
    stages = classifier.statistics().stages
    assert (stages[0].most_held, stages[1].most_held) == (2 * 2, 1)


def test_inference_needs_no_label(classifier):
    assert classifier(ids=[1, 2], order=[0.0])["logits"].shape == (2, 3)


def test_a_key_is_applied_once(classifier):
    first = classifier.train_step(labelled(1), key="once")
    assert classifier.train_step(labelled(1), key="once") == first
    assert classifier.step == first["step"]
    with pytest.raises(ConflictError, match="'once'"):
        classifier.train_step(labelled(2), key="once")


def test_a_checkpoint_restores_weights_optimizer_and_step(classifier, tmp_path):
    classifier.save_checkpoint(tmp_path, {"row": 7})
    assert_close(load_file(tmp_path / "weights.safetensors"), classifier.state_dict())

    def continued():
        results = [classifier.train_step(labelled(seed), 3) for seed in range(3)]
        return results, classifier.state_dict()

    first = continued()
    assert classifier.load_checkpoint(tmp_path) == {"row": 7}
    assert_close(continued(), first, rtol=0, atol=0)


def test_unequal_row_counts_are_named(classifier):
    with pytest.raises(InputError, match="'label' has 9 rows but 'ids' has 10"):
        classifier.train_step(labelled(0) | {"label": torch.zeros(9).long()})


NORMED = {
    "name": "normed",
    "inputs": {"x": {"dtype": "float32"}, "order": {"dtype": "float32"}},
    "modules": [
        {"name": "norm", "type": "BatchNorm1d", "args": {"num_features": 4}, "inputs": ["x"]},
        {"name": "drop", "type": "Dropout"},
        {"name": "obeyed", "type": own("Obey"), "inputs": ["drop", "order"], "worker": "second"},
        {"name": "error", "type": "MSELoss", "inputs": ["obeyed", "x"]},
    ],
    "outputs": ["obeyed"],
    "loss": {"error": 1.0},
    "optimizer": {"type": "Adam", "args": {"lr": 0.1}, "allow_inexact_micro_batches": True},
}


@pytest.fixture(scope="module")
def normed(ray_cluster):
    with hetero.Pipeline(NORMED) as pipeline:
        yield pipeline


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (Moody.RAISE, "module 'obeyed'"),
        (Moody.RAISE_IN_BACKWARD, "backward through 'obeyed'"),
        (Moody.OVERFLOW, "the loss is not finite"),
    ],
)
def test_a_failed_step_changes_no_weight_or_buffer(normed, tmp_path, order, message):
    good = {"x": torch.randn(12, 4), "order": torch.zeros(12)}
    normed.save_checkpoint(tmp_path)
    expected = normed.train_step(good, 4), normed.state_dict()
    normed.load_checkpoint(tmp_path)
    before = normed.state_dict()
    with pytest.raises(ModuleError, match=message):
        normed.train_step(good | {"order": torch.tensor([0.0] * 9 + [order] * 3)}, 4)
    assert_close(normed.state_dict(), before, rtol=0, atol=0)
    assert_close((normed.train_step(good, 4), normed.state_dict()), expected, rtol=0, atol=0)
    assert not torch.equal(expected[1]["norm.running_mean"], before["norm.running_mean"])


def test_dropout_differs_from_call_to_call_and_only_in_train_mode(normed):
    inputs = {"x": torch.randn(64, 4), "order": [0.0]}
    first, second = (normed.train()(**inputs)["obeyed"] == 0 for _ in range(2))
    assert first.any() and not torch.equal(first, second)
    assert normed.eval()(**inputs)["obeyed"].all()


def test_losses_that_cannot_be_trained_are_named(ray_cluster):
    spec = {
        "name": "unfit",
        "inputs": {"ids": {"dtype": "int64"}},
        "modules": [
            {"name": "table", "type": "Embedding"}
            | {"args": {"num_embeddings": 5, "embedding_dim": 1, "sparse": True}},
            {"name": "loss", "type": own("Moody")},
        ],
        "loss": {"loss": 1.0},
        "optimizer": {"type": "Adam"},
    }
    with hetero.Pipeline(spec) as pipeline:
        with pytest.raises(ModuleError, match=r"'loss' must be a scalar .* shape \[2, 1\]"):
            pipeline.train_step({"ids": [1, 2]})
        with pytest.raises(SpecError, match="how the loss 'loss' reduces over rows"):
            pipeline.train_step({"ids": [1, 2]}, micro_batches=2)
        with pytest.raises(ModuleError, match=r"'table\.weight' has a sparse gradient"):
            pipeline.train_step({"ids": [1]})
        assert pipeline.step == 0
