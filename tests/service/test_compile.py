"""A server compiles before it is ready, with its operator's leave, and on nobody's clock."""

import json

import psutil
import pytest

from hetero.errors import NotAllowedError
from hetero.service.settings import Settings
from hetero.service.spec_policy import check_still_allowed, enforce_policy
from hetero.spec import load_spec
from tests import forking
from tests.api.support import assert_error, one_module
from tests.pipeline import compiled
from tests.server import Server, wait_until

DEADLINE = 2


def test_a_clients_spec_needs_the_flag_and_the_operators_does_not():
    plain = one_module("ReLU")
    spec = load_spec(plain | {"modules": [plain["modules"][0] | {"compile": True}]})
    with pytest.raises(NotAllowedError, match="--allow-compile"):
        enforce_policy(spec, Settings())
    for operators in (None, load_spec(plain)):
        with pytest.raises(NotAllowedError, match=r"no longer allowed.*--allow-compile"):
            check_still_allowed(spec, operators, Settings())
    check_still_allowed(spec, spec, Settings())
    check_still_allowed(spec, None, Settings(allow_compile=True))
    enforce_policy(spec, Settings(allow_compile=True))


@pytest.mark.slow
def test_ready_means_compiled_and_compiling_is_no_hang(tmp_path):
    log, file = tmp_path / "log", tmp_path / "spec.json"
    args = {"log": str(log), "seconds": DEADLINE + 2}  # longer than a heartbeat too
    slow = {"type": f"{compiled.__name__}:SlowToCompile", "args": args, "compile": True}
    spec = {
        "name": "one",
        "inputs": {"x": {"shape": [-1, 4]}},
        "modules": [{"name": "y", **slow}, {"name": "cost", "type": "L1Cost"}],
        "outputs": ["y"],
        "loss": {"cost": 1},
        "optimizer": {"type": "SGD", "args": {"lr": 0.1}},
    }
    file.write_text(json.dumps(spec))

    def post(route, rows):
        body = {"inputs": {"x": [[1, 2, 3, 4]] * rows}}
        server.http.post(f"/v1/pipelines/one/{route}", json=body).raise_for_status()

    def worker():
        return server.http.get("/v1/pipelines/one").json()["workers"][0]["pid"]

    def compilations():
        return len(log.read_text().splitlines())

    with Server(file, "--deadline", DEADLINE) as server:
        assert compilations() == 2
        psutil.Process(first := worker()).kill()
        wait_until(lambda: worker() != first and server.http.get("/readyz").is_success, 90)
        assert compilations() == 4
        for rows in (1, 2, 3000):
            post("run", rows)
        assert compilations() == 4
        second = worker()
        post("train", 3)
        assert (compilations(), worker()) == (5, second)
        refused = one_module("ReLU", name="other")
        refused["modules"][0]["compile"] = True
        assert_error(server.http.post("/v1/pipelines", json=refused), 403, "--allow-compile")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_replaced_worker_and_a_restart_use_the_cache(tmp_path):
    cache, file = tmp_path / "cache", tmp_path / "spec.json"
    block = {"name": "y", "type": f"{compiled.__name__}:Block", "compile": True}
    spec = {"name": "one", "inputs": {"x": {"shape": [-1, 4]}}, "modules": [block]}
    file.write_text(json.dumps(spec))
    environment = forking.FRESH | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}

    def seen():
        answer = server.http.post("/v1/pipelines/one/run", json={"inputs": {"x": [[1, 2, 3, 4]]}})
        stored = [*cache.rglob("*.so"), *cache.glob("fxgraph/*/*/*")]
        return answer.json()["outputs"], {path: path.stat().st_mtime_ns for path in stored}

    def worker():
        return server.http.get("/v1/pipelines/one").json()["workers"][0]["pid"]

    with Server(file, env=environment) as server:
        first = seen()
        assert any(path.suffix == ".so" for path in first[1]) and any(cache.glob("fxgraph/*"))
        psutil.Process(lost := worker()).kill()
        wait_until(lambda: worker() != lost and server.http.get("/readyz").is_success, 120)
        assert seen() == first
    with Server(file, env=environment) as server:
        assert seen() == first
