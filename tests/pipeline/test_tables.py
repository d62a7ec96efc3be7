"""A recommender on real workers: ragged features, shards, snapshots by rows, and evaluation."""

import os
import signal

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import ModuleError, StorageError
from hetero.modules.builtin.hashing import Hash
from hetero.pipeline.state import snapshots
from hetero.storage.history import History
from hetero.storage.row_changes import IncrementWriter, read_changes

ROWS = 50_000


def spec_of(shards):
    table = {"num_embeddings": ROWS, "embedding_dim": 4, "sparse": True}
    adagrad = {"type": "Adagrad", "args": {"lr": 0.1, "initial_accumulator_value": 0.5}}
    sparse_adam = {"type": "SparseAdam", "args": {"lr": 0.02}}
    cosine = {"type": "CosineAnnealingLR", "args": {"T_max": 30}, "warmup_steps": 2}
    return {
        "fallback": "cpu",
        "inputs": {
            "user": {"dtype": "int64", "shape": [-1]},
            "tags": {"dtype": "string", "ragged": True},
            "prices": {"ragged": True},
            "label": {"shape": [-1, 1], "classes": ["pass", "click"]},
        },
        "modules": [
            {"name": "users", "type": "Embedding", "args": table, "inputs": "user"}
            | {"optimizer": sparse_adam, "shards": shards},
            {"name": "tag_ids", "type": "Hash", "args": {"buckets": ROWS}, "inputs": "tags"},
            {"name": "bags", "type": "EmbeddingBag", "args": table}
            | {"optimizer": adagrad, "shards": shards},
            {"name": "joined", "type": "Concat", "args": {"dim": 1}, "device": "cuda"}
            | {"inputs": ["users", "bags"]},
            {"name": "score", "type": "Linear", "args": {"in_features": 8, "out_features": 1}},
            {"name": "error", "type": "BCEWithLogitsLoss", "inputs": ["score", "label"]},
            {"name": "bent", "type": "Tanh", "inputs": "prices", "device": "cuda"},
            {"name": "weighted", "type": "EmbeddingBag", "args": table | {"mode": "sum"}}
            | {"inputs": {"input": "tag_ids", "per_sample_weights": "prices"}}
            | {"frozen": True, "shards": shards},
        ],
        "outputs": ["score", "bags", "bent", "weighted", "error"],
        "loss": "error",
        "optimizer": {"type": "Adam", "args": {"lr": 0.01}, "schedule": cosine},
        "metrics": {"auc": {"type": "BinaryAUROC", "inputs": ["score", "label"]}},
    }


def batch(seed, rows=24):
    chance = torch.Generator().manual_seed(seed)
    users, lengths = torch.randint(40, (2, rows), generator=chance)
    return {
        "user": users * 1250,
        "tags": [[f"t{(n + at) % 9 + seed}" for at in range(n % 4)] for n in lengths.tolist()],
        "label": [["pass", "click"][each % 2] for each in users.tolist()],
    }


class Plain(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.users = nn.Embedding(ROWS, 4, sparse=True)
        self.bags = nn.EmbeddingBag(ROWS, 4, sparse=True)
        self.score = nn.Linear(8, 1)
        self.weighted = nn.Embedding(ROWS, 4).requires_grad_(False)
        self.load_state_dict(weights)
        self.optimizers = [
            torch.optim.SparseAdam(self.users.parameters(), 0.02),
            torch.optim.Adagrad(self.bags.parameters(), 0.1, initial_accumulator_value=0.5),
            torch.optim.Adam(self.score.parameters(), 0.01),
        ]

    def forward(self, rows):
        ids = Hash(ROWS)([tag for tags in rows["tags"] for tag in tags])
        offsets = torch.tensor([0, *map(len, rows["tags"][:-1])]).cumsum(0)
        scores = self.score(torch.cat([self.users(rows["user"]), self.bags(ids, offsets)], 1))
        labels = torch.tensor([[float(each == "click")] for each in rows["label"]])
        return scores, labels, nn.functional.binary_cross_entropy_with_logits(scores, labels)

    def train_step(self, rows, step):
        cosine = (1 + torch.tensor(torch.pi * (step - 2) / 30).cos().item()) / 2
        self.zero_grad()
        (loss := self(rows)[2]).backward()
        for optimizer in self.optimizers:
            factor = (step + 1) / 2 if step < 2 else cosine
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
            optimizer.step()
        return loss.item()


@pytest.fixture(scope="module")
def history():
    history = History()
    yield history
    history.close()


@pytest.fixture(scope="module")
def pipelines(ray_cluster, history):
    with (
        hetero.Pipeline(spec_of(1)) as whole,
        hetero.Pipeline(spec_of(2), history=history) as split,
    ):
        yield whole, split


def assert_same_bits(pipelines, folder):
    saved = []
    for number, pipeline in enumerate(pipelines):
        pipeline.save_checkpoint(folder / str(number))
        files = sorted((folder / str(number)).glob("*.safetensors"))
        saved.append(list(map(safetensors.torch.load_file, files)))
    assert_close(*saved, rtol=0, atol=0)


def test_training_is_plain_torchs_with_any_number_of_shards(pipelines, tmp_path):
    plain = Plain(pipelines[0].state_dict())
    for step in range(5):
        loss = plain.train_step(batch(step), step)
        for pipeline in pipelines:
            assert pipeline.train_step(batch(step))["loss"] == pytest.approx(loss, rel=1e-5)
    assert_same_bits(pipelines, tmp_path)
    plain.train_step(batch(5), 5)
    for pipeline in pipelines:
        assert "note" not in pipeline.train_step(batch(5), micro_batches=5)
        assert_close(pipeline.state_dict(), plain.state_dict())
    for number, pipeline in enumerate(reversed(pipelines)):
        pipeline.load_checkpoint(tmp_path / str(number))
        pipeline.train_step(batch(6))
    assert_same_bits(pipelines, tmp_path)


def test_gradients_of_tables_and_of_a_ragged_input(pipelines):
    split, rows = pipelines[1], batch(1)
    plain = Plain(split.state_dict())
    plain(rows)[2].backward()
    prices = [torch.rand(len(tags), requires_grad=True) for tags in rows["tags"]]
    outputs = split(**rows, prices=prices)
    (outputs["error"] + outputs["bent"].values().sum()).backward()
    assert_close([e.grad for e in prices], [1 - e.detach().tanh() ** 2 for e in prices])
    expected = {
        name: each.grad.to_dense() for name, each in plain.named_parameters() if each.requires_grad
    }
    pairs = zip(prices, map(Hash(ROWS), rows["tags"]), strict=True)
    assert_close(outputs["weighted"], torch.stack([by @ plain.weighted(ids) for by, ids in pairs]))
    found = split.gradients()
    assert found.pop("weighted.weight") is None
    assert_close({name: each.to_dense() for name, each in found.items()}, expected)
    split.zero_grad()


def test_an_empty_list_gives_zeros(pipelines):
    for pipeline in pipelines:
        bags = pipeline.submit({"tags": [[], []]}, outputs=["bags"]).result()["bags"]
        assert torch.equal(bags, torch.zeros(2, 4))


@pytest.mark.parametrize("id", [ROWS, -1])
def test_an_id_out_of_range_is_named_and_changes_nothing(pipelines, tmp_path, id):
    rows = batch(0)
    rows["user"][17] = id
    for pipeline in pipelines:
        before = pipeline.digest_of_weights()
        with pytest.raises(
            ModuleError, match=f"{id} .* row 17 of input 'user'.* {ROWS - 1}"
        ) as bad:
            pipeline.train_step(rows, micro_batches=3)
        assert (bad.value.field, pipeline.digest_of_weights()) == ("modules.users", before)


def test_evaluation_is_over_all_rows_whatever_the_batches(pipelines):
    batches = [batch(1, 30), batch(2, 1), batch(3, 7)]
    scores, labels, _ = zip(*map(Plain(pipelines[1].state_dict()), batches), strict=True)
    scores, labels = torch.cat(scores).detach(), torch.cat(labels)
    pairs = scores[labels == 1][:, None] - scores[labels == 0]
    loss = nn.functional.binary_cross_entropy_with_logits(scores, labels)
    expected = {"loss": loss.item(), "auc": (pairs.sign() / 2 + 0.5).mean().item()}
    assert pipelines[1].evaluate(batches) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_snapshots_hold_changed_rows_and_outlast_a_full_disk_and_a_kill(
    pipelines, history, monkeypatch, tmp_path
):
    whole, split = pipelines

    def train(steps):
        for _ in range(steps):
            rows = batch(split.step)
            assert split.train_step(rows)["step"] == whole.train_step(rows)["step"]

    def no_room(*_):
        raise StorageError("no room")

    monkeypatch.setattr(snapshots, "JOURNAL_BYTES_BY_ROWS", 1500)
    train(30)
    changes = read_changes(history.snapshot())
    assert len(list(history.entries())) < 15 and changes.step > 15
    assert sum(each.bytes for each in changes.files.values()) < ROWS * 4
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(IncrementWriter, "write_block", no_room)
        for _ in range(20):
            split.train_step(batch(split.step))
    monkeypatch.undo()
    while whole.step < split.step:
        whole.train_step(batch(whole.step))
    monkeypatch.setattr(snapshots, "JOURNAL_BYTES_BY_ROWS", 1500)
    train(10)
    os.kill(next(e["pid"] for e in split.workers() if e["name"] == "cpu/1"), signal.SIGKILL)
    train(10)
    assert split.statistics().restarts == 1
    assert_same_bits(pipelines, tmp_path)
