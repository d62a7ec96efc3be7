"""From a raw click log to a served model, beside the same model in plain PyTorch."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import tritonclient.http as triton
from torch import nn
from torch.testing import assert_close
from xxhash import xxh3_64_intdigest

import hetero
from hetero.spec import load_spec
from tests.jobs.support import Training
from tests.server import ROOT, Server

pytestmark = pytest.mark.slow

SPEC, BUCKETS, EPOCHS, BATCH = "examples/clicks.yaml", 1_000_000, 2, 256


def rows_in(path):
    table = [line.split("\t") for line in path.read_text().splitlines()]
    return [
        {
            "label": [float(cells[0])],
            "counts": [float(each) if each else None for each in cells[1:14]],
            "site": cells[14],
            "tags": cells[15].split("|") if cells[15] else [],
        }
        for cells in table
    ]


def columns_of(rows, names=("counts", "site", "tags")):
    return {name: [row[name] for row in rows] for name in names}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.sites = nn.Embedding(BUCKETS, 8, sparse=True)
        self.bags = nn.EmbeddingBag(BUCKETS, 8, sparse=True)
        self.hidden, self.score = nn.Linear(29, 32), nn.Linear(32, 1)

    def forward(self, rows):
        def ids(texts):
            return torch.tensor([xxh3_64_intdigest(e.encode()) % BUCKETS for e in texts]).long()

        counts = torch.tensor([[each or 0.0 for each in row["counts"]] for row in rows]) * 0.1
        offsets = torch.tensor([0, *(len(row["tags"]) for row in rows[:-1])]).cumsum(0)
        bags = self.bags(ids(tag for row in rows for tag in row["tags"]), offsets)
        joined = torch.cat([counts, self.sites(ids(row["site"] for row in rows)), bags], 1)
        return self.score(self.hidden(joined).relu())

    def loss(self, rows):
        labels = torch.tensor([row["label"] for row in rows])
        return nn.functional.binary_cross_entropy_with_logits(self(rows), labels)

    def auc(self, rows):
        scores, clicked = self(rows).detach(), torch.tensor([row["label"] for row in rows]) == 1
        return ((scores[clicked][:, None] - scores[~clicked]).sign() / 2 + 0.5).mean().item()

    def fit(self, rows):
        optimizers = [
            torch.optim.Adagrad([self.sites.weight, self.bags.weight], 0.5),
            torch.optim.Adam([*self.hidden.parameters(), *self.score.parameters()], 0.003),
        ]
        for chosen in torch.cat([torch.randperm(len(rows)) for _ in range(EPOCHS)]).split(BATCH):
            self.zero_grad()
            self.loss([rows[at] for at in chosen.tolist()]).backward()
            for optimizer in optimizers:
                optimizer.step()
        return self


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    for seed, (name, rows) in enumerate([("log.tsv", 40_000), ("held.tsv", 4000)]):
        arguments = [folder / name, "--rows", str(rows), "--seed", str(seed)]
        subprocess.run([sys.executable, ROOT / "examples/make_clicks.py", *arguments], check=True)
    data = ["--data", folder / "log.tsv", "--validation", folder / "held.tsv", "--no-header"]
    flags = ["--epochs", EPOCHS, "--batch-size", BATCH, "--data-memory", 8]
    with Training(SPEC, *data, *flags, "--checkpoint", folder / "saved") as training:
        summary = training.summary()
    assert "streamed" in training.log
    best = Plain()
    best.load_state_dict(safetensors.torch.load_file(summary["best"]["weights"]))
    return folder, summary, best


def test_it_reaches_plain_torchs_auc(run):
    folder, summary, best = run
    held = rows_in(folder / "held.tsv")
    assert summary["best"]["auc"] == pytest.approx(best.auc(held), abs=1e-5)
    torch.manual_seed(0)
    assert summary["validation"]["auc"] > Plain().fit(rows_in(folder / "log.tsv")).auc(held) - 0.015
    assert summary["validation"]["auc"] > 0.7
    epochs = list(map(json.loads, (folder / "saved/validation.jsonl").read_text().splitlines()))
    assert epochs[-1]["results"] == summary["validation"]
    assert min(each["results"]["loss"] for each in epochs) == summary["best"]["loss"]
    assert "auc" in (folder / "saved/curves.svg").read_text()


@pytest.mark.long
def test_evaluate_gives_plain_torchs_figures(run):
    folder, summary, best = run
    held = rows_in(folder / "held.tsv")
    flags = ["--data", folder / "held.tsv", "--no-header", "--weights", summary["best"]["weights"]]
    with Training(SPEC, *flags, command="evaluate") as evaluation:
        expected = {"loss": best.loss(held).item(), "auc": best.auc(held)}
        assert evaluation.summary() == pytest.approx(expected, abs=1e-5)


@pytest.mark.long
def test_it_is_served_and_what_it_learns_there_outlives_the_server(run, tmp_path):
    folder, summary, best = run
    rows = rows_in(folder / "held.tsv")[:64]
    expected = best(rows).sigmoid().detach()
    spec = load_spec(SPEC, weights=summary["best"]["weights"]).model_dump(mode="json")
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    arguments = [tmp_path / "spec.json", "--state-dir", tmp_path / "state"]
    with Server(*arguments) as server, hetero.Client(server.url, trust_env=False) as client:
        with ThreadPoolExecutor(16) as pool:
            answers = pool.map(lambda row: client.run("clicks", columns_of([row])), rows)
            assert_close(torch.cat([each["chance"] for each in answers]), expected)
        counted = server.http.get("/v2/models/clicks/stats").json()["model_stats"][0]
        assert counted["execution_count"] < counted["inference_count"]

        arrays = {
            ("counts", "FP32"): np.nan_to_num(np.array(columns_of(rows)["counts"], np.float32)),
            ("site", "BYTES"): np.array(columns_of(rows)["site"], object),
            ("tags", "BYTES"): np.array(["|".join(row["tags"]) for row in rows], object),
        }
        inputs = [
            triton.InferInput(name, array.shape, kind).set_data_from_numpy(array)
            for (name, kind), array in arrays.items()
        ]
        with triton.InferenceServerClient(server.url.removeprefix("http://")) as other:
            assert_close(torch.tensor(other.infer("clicks", inputs).as_numpy("chance")), expected)

        client.train("clicks", columns_of(rows, list(rows[0])), micro_batches=2)
        trained = client.run("clicks", columns_of(rows))
    next(each for each in spec["modules"] if each["name"] == "bags")["shards"] = 1
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    with Server(*arguments) as server, hetero.Client(server.url, trust_env=False) as client:
        assert_close(client.run("clicks", columns_of(rows)), trained)
        assert not torch.equal(trained["chance"], expected)
