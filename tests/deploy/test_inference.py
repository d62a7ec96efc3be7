"""What ray-job.yaml and inference.yaml run, with an S3 on loopback."""

import pytest
import torch
from safetensors.torch import load

from hetero.spec import load_spec
from tests.actors.support import DIGITS, DIGITS_DATA
from tests.api.support import assert_error
from tests.jobs.conftest import bucket, command, endpoint  # noqa: F401
from tests.jobs.support import contents
from tests.server import Server


@pytest.mark.slow
def test_a_trained_model_is_served_from_the_store_and_cannot_be_changed(bucket, command):  # noqa: F811
    line = f"train {DIGITS} --data {DIGITS_DATA} --batch-size 1024 --checkpoint s3://bucket/digits"
    weights = command(line).result["weights"]
    trained, spec = contents(bucket, "digits/weights.safetensors"), load_spec(DIGITS)
    path, body = f"/v1/pipelines/{spec.name}", {"inputs": {"pixels": [[0.5] * 64]}}
    fields = spec.model_dump(mode="json", exclude_defaults=True)
    with Server(DIGITS, "--weights", weights, "--read-only", "--in-process") as server:
        http = server.http
        assert http.get("/readyz?any=true").status_code == 200
        for response in (
            http.post(f"{path}/train", json=body),
            http.put(f"{path}/weights", content=trained),
            http.put(path, json=fields),
            http.post("/v1/pipelines", json=fields | {"name": "other"}),
            http.delete(path),
        ):
            assert_error(response, 403, "--read-only")
        assert http.post(f"{path}/run", json=body).status_code == 200
        served = load(http.get(f"{path}/weights").content)
    torch.testing.assert_close(served, load(trained), rtol=0, atol=0)
